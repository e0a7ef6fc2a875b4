//! Python's plain data as a `Value`, and back.

use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{
    IntoPyDict, PyBool, PyByteArray, PyBytes, PyDict, PyFloat, PyInt, PyList, PyMapping, PyString,
    PyTuple,
};
use redpoll::{Dict, Key, Value};
use redpoll_tensor::codec::MAX_DEPTH;

use crate::errors::{BadValue, Raise};
use crate::tensors;

const KINDS: &str = "only arrays, tensors, numbers, strings, bytes and None can be kept or sent, \
                     in lists, tuples and dicts";

/// "a list", "an int".
pub(crate) fn kind(object: &Bound<'_, PyAny>) -> String {
    let name = object.get_type().name().map(|name| name.to_string()).unwrap_or_default();
    match name.to_lowercase().starts_with(['a', 'e', 'i', 'o']) {
        _ if object.is_none() => "None".into(),
        true => format!("an {name}"),
        false => format!("a {name}"),
    }
}

type Entry<'py> = (Bound<'py, PyAny>, Bound<'py, PyAny>);

/// The entries of `object`, if it is a mapping.
pub(crate) fn entries<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Vec<Entry<'py>>>> {
    if let Ok(dict) = object.cast_exact::<PyDict>() {
        return Ok(Some(dict.iter().collect()));
    }
    object.cast::<PyMapping>().ok().map(|mapping| mapping.items()?.extract()).transpose()
}

/// The value that `object` is, borrowing its arrays. Errors call it `name`.
pub(crate) fn from_python(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Value> {
    let mut path = Vec::new();
    convert(object, &mut path).map_err(|error| {
        let py = object.py();
        if !error.is_instance_of::<PyTypeError>(py) {
            return error;
        }
        let path = Key::path(&path);
        PyTypeError::new_err(format!("{name}{path} is {}: {KINDS}", error.value(py)))
    })
}

pub(crate) fn dict_from_python(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Dict> {
    match from_python(object, name)? {
        Value::Dict(entries) => Ok(entries),
        other => Err(PyTypeError::new_err(format!("{name} must be a dict, not {}", other.kind()))),
    }
}

/// After an error, `path` leads to the object at fault.
fn convert(object: &Bound<'_, PyAny>, path: &mut Vec<Key>) -> PyResult<Value> {
    // A value is kept or sent inside a few others.
    const DEEPEST: usize = MAX_DEPTH - 8;
    if path.len() > DEEPEST {
        let reason = format!("a value is nested more than {DEEPEST} deep, or holds itself");
        return Err(BadValue::new_err(reason));
    }
    let mut inner = |key: Key, item: &Bound<'_, PyAny>| {
        path.push(key);
        convert(item, path).map(|value| (path.pop().unwrap_or(Key::Int(0)), value))
    };
    Ok(if object.is_none() {
        Value::None
    } else if let Ok(value) = object.cast::<PyBool>() {
        value.is_true().into()
    } else if let Ok(value) = object.cast::<PyString>() {
        value.to_str()?.into()
    } else if let Ok(value) = object.cast::<PyInt>() {
        value.extract().map(Value::Int).or_else(|_| big_int(value))?
    } else if let Ok(value) = object.cast::<PyBytes>() {
        Value::Bytes(value.as_bytes().to_vec().into())
    } else if let Ok(value) = object.cast::<PyByteArray>() {
        Value::Bytes(value.to_vec().into())
    } else if let Some(tensor) = tensors::from_python(object)? {
        // Before floats, since NumPy's float64 is one.
        tensor.into()
    } else if let Ok(value) = object.cast::<PyFloat>() {
        value.value().into()
    } else if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
        let items = (0..).zip(object.try_iter()?);
        let items = items.map(|(place, item)| Ok(inner(Key::Int(place), &item?)?.1));
        let items = items.collect::<PyResult<_>>()?;
        if object.is_instance_of::<PyList>() { Value::List(items) } else { Value::Tuple(items) }
    } else if let Some(entries) = entries(object)? {
        let entries = entries.iter().map(|(name, item)| inner(key(name)?, item));
        Value::Dict(entries.collect::<PyResult<_>>()?)
    } else {
        return Err(PyTypeError::new_err(kind(object)));
    })
}

fn key(object: &Bound<'_, PyAny>) -> PyResult<Key> {
    if let Ok(key) = object.cast::<PyString>() {
        return Ok(key.to_str()?.into());
    }
    let number = object.extract().ok().filter(|_| !object.is_instance_of::<PyBool>());
    number.map(Key::Int).ok_or_else(|| {
        let key = kind(object);
        PyTypeError::new_err(format!(
            "a dict with {key} as a key, not a string or a 64-bit integer"
        ))
    })
}

fn big_int(value: &Bound<'_, PyInt>) -> PyResult<Value> {
    let len = value.call_method0("bit_length")?.extract::<usize>()? / 8 + 1;
    let signed = [("signed", true)].into_py_dict(value.py())?;
    Ok(Value::BigInt(value.call_method("to_bytes", (len, "little"), Some(&signed))?.extract()?))
}

/// `value` as objects that share nothing with it.
pub(crate) fn to_python(py: Python<'_>, value: Value) -> PyResult<Bound<'_, PyAny>> {
    let all = |items: Vec<Value>| {
        items.into_iter().map(|item| to_python(py, item)).collect::<PyResult<Vec<_>>>()
    };
    match value {
        Value::None => Ok(py.None().into_bound(py)),
        Value::Bool(value) => value.into_bound_py_any(py),
        Value::Int(value) => value.into_bound_py_any(py),
        Value::BigInt(bytes) => {
            let signed = [("signed", true)].into_py_dict(py)?;
            py.get_type::<PyInt>().call_method("from_bytes", (bytes, "little"), Some(&signed))
        }
        Value::Float(value) => value.into_bound_py_any(py),
        Value::Str(value) => value.into_bound_py_any(py),
        Value::Bytes(data) => {
            let fill = |bytes: &mut [u8]| data.read_at(0, bytes).map_err(Raise::raise);
            Ok(PyBytes::new_with(py, data.len(), fill)?.into_any())
        }
        Value::Tensor(tensor) => tensors::to_python(py, tensor),
        Value::List(items) => Ok(PyList::new(py, all(items)?)?.into_any()),
        Value::Tuple(items) => Ok(PyTuple::new(py, all(items)?)?.into_any()),
        Value::Dict(entries) => {
            let dict = PyDict::new(py);
            for (key, value) in entries {
                match key {
                    Key::Str(key) => dict.set_item(key, to_python(py, value)?)?,
                    Key::Int(key) => dict.set_item(key, to_python(py, value)?)?,
                }
            }
            Ok(dict.into_any())
        }
        other => Err(BadValue::new_err(format!("{} has no form in Python", other.kind()))),
    }
}

/// Some seconds, or `None` for no end.
pub(crate) fn duration(name: &str, seconds: Option<f64>) -> PyResult<Option<Duration>> {
    let finite = seconds.filter(|seconds| *seconds != f64::INFINITY).map(|seconds| {
        Duration::try_from_secs_f64(seconds).map_err(|_| {
            BadValue::new_err(format!("{name} must be above 0 seconds, not {seconds}"))
        })
    });
    finite.transpose()
}
