//! Python's plain data as a `Value`, and back.

use std::time::Duration;

use pyo3::exceptions::{PyMemoryError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{
    IntoPyDict, PyBool, PyByteArray, PyBytes, PyDict, PyFloat, PyInt, PyList, PyMapping, PyString,
    PyTuple,
};
use redpoll::{Dict, Key, Value};
use redpoll_sys::seconds::{self, BadSeconds};
use redpoll_sys::text;
use redpoll_tensor::Typed;
use redpoll_tensor::codec::{Budget, MAX_DEPTH};

use crate::errors::{BadValue, Raise};
use crate::held_metric;
use crate::python_types::{self, KeptTypes};
use crate::tensors::TensorReader;
use crate::value_writer::ValueWriter;

const KINDS: &str = "only arrays, tensors, numbers, strings, bytes and None can be kept or sent, \
                     in lists, tuples and dicts";
/// Leaves room for the messages and records that wrap a user's value.
const DEEPEST: usize = MAX_DEPTH - 8;

/// "a list", "an int".
pub(crate) fn kind(object: &Bound<'_, PyAny>) -> String {
    let name = object.get_type().name().map(|name| name.to_string()).unwrap_or_default();
    match name.to_lowercase().starts_with(['a', 'e', 'i', 'o']) {
        _ if object.is_none() => "None".into(),
        true => format!("an {name}"),
        false => format!("a {name}"),
    }
}

type MappingItem<'py> = (Bound<'py, PyAny>, Bound<'py, PyAny>);

/// The entries of `object`, if it is a mapping.
pub(crate) fn entries<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Vec<MappingItem<'py>>>> {
    if let Ok(dict) = object.cast_exact::<PyDict>() {
        return Ok(Some(dict.iter().collect()));
    }
    object.cast::<PyMapping>().ok().map(|mapping| mapping.items()?.extract()).transpose()
}

/// The plain value that `object` is, borrowing its arrays. Errors call it `name`.
pub(crate) fn from_python(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Value> {
    keeping(KeptTypes::None, object, name)
}

/// As [`from_python`], and named tuples come back as such.
pub(crate) fn with_named_tuples(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Value> {
    keeping(KeptTypes::NamedTuples, object, name)
}

fn keeping(kept: KeptTypes, object: &Bound<'_, PyAny>, name: &str) -> PyResult<Value> {
    read(object, kept, |path, found| format!("{name}{} is {found}: {KINDS}", Key::path(path)))
}

/// The value of a model, with all of its types.
pub(crate) fn model_from_python(object: &Bound<'_, PyAny>) -> PyResult<Value> {
    read(object, KeptTypes::All, |path, found| {
        let name = path.iter().map(Key::to_string).collect::<Vec<_>>().join(".");
        match path {
            [] if object.hasattr("state_dict").unwrap_or(false) => {
                format!("the model is {found}: give its state_dict()")
            }
            [] => format!("the model is {found}: {KINDS}"),
            _ => format!("tensor {} is {found}: {KINDS}", text::line(&name)),
        }
    })
}

/// Converts `object`. If a part of it can't be converted, `refusal` makes the text of the
/// `TypeError` from that part's path and kind.
fn read(
    object: &Bound<'_, PyAny>,
    kept: KeptTypes,
    refusal: impl FnOnce(&[Key], String) -> String,
) -> PyResult<Value> {
    let (path, budget, tensors) = Default::default();
    let mut reader = ValueReader { kept, path, budget, tensors };
    measure(object, 0, &mut reader.budget)?;
    reader.convert(object, 0).map_err(|error| {
        match error.is_instance_of::<PyTypeError>(object.py()) {
            true => {
                PyTypeError::new_err(refusal(&reader.path, error.value(object.py()).to_string()))
            }
            false => error,
        }
    })
}

pub(crate) fn dict_from_python(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Dict> {
    as_dict(from_python(object, name)?, name)
}

/// As [`dict_from_python`], and the entries keep all of their types.
pub(crate) fn state_from_python(object: &Bound<'_, PyAny>, name: &str) -> PyResult<Dict> {
    as_dict(keeping(KeptTypes::All, object, name)?.into_untyped(), name)
}

fn as_dict(value: Value, name: &str) -> PyResult<Dict> {
    match value {
        Value::Dict(entries) => Ok(entries),
        other => Err(PyTypeError::new_err(format!("{name} must be a dict, not {}", other.kind()))),
    }
}

fn check_depth(depth: usize) -> PyResult<()> {
    if depth > DEEPEST {
        let reason = format!("a value is nested more than {DEEPEST} deep, or holds itself");
        return Err(BadValue::new_err(reason));
    }
    Ok(())
}

/// Counts `object` against the limits, and copies nothing: as a `Value` an item takes many times
/// the memory that it does in a list. A mapping that is no dict may make its entries on demand, so
/// those are counted as they are converted.
fn measure(object: &Bound<'_, PyAny>, depth: usize, budget: &mut Budget) -> PyResult<()> {
    check_depth(depth)?;
    budget.spend(depth).map_err(Raise::raise)?;
    if let Ok(list) = object.cast::<PyList>() {
        budget.check_room(list.len()).map_err(Raise::raise)?;
        list.iter().try_for_each(|item| measure(&item, depth + 1, budget))
    } else if let Ok(tuple) = object.cast::<PyTuple>() {
        budget.check_room(tuple.len()).map_err(Raise::raise)?;
        tuple.iter().try_for_each(|item| measure(&item, depth + 1, budget))
    } else if let Ok(dict) = object.cast::<PyDict>() {
        budget.check_room(dict.len()).map_err(Raise::raise)?;
        dict.iter().try_for_each(|entry| measure_entry(&entry, depth + 1, budget))
    } else {
        measure_bytes(object, budget)
    }
}

fn measure_entry((key, item): &MappingItem<'_>, depth: usize, budget: &mut Budget) -> PyResult<()> {
    measure_bytes(key, budget)?;
    measure(item, depth, budget)
}

/// Counts the bytes of a string, or of an integer of over 64 bits.
fn measure_bytes(object: &Bound<'_, PyAny>, budget: &mut Budget) -> PyResult<()> {
    let len = if let Ok(text) = object.cast_exact::<PyString>() {
        // The characters are counted first, since `to_str` may have to allocate the UTF-8.
        let characters = text.len()?;
        budget.spend_bytes(characters).map_err(Raise::raise)?;
        text.to_str()?.len() - characters
    } else if let Ok(text) = object.cast::<PyString>() {
        text.to_str()?.len()
    } else if object.is_instance_of::<PyInt>() && object.extract::<i64>().is_err() {
        big_int_len(object)?
    } else {
        return Ok(());
    };
    budget.spend_bytes(len).map_err(Raise::raise)
}

/// An empty `Vec` with room for `count` items. `with_capacity` would abort if memory is short.
fn reserved<T>(count: usize) -> PyResult<Vec<T>> {
    let mut items = Vec::new();
    items.try_reserve_exact(count).map_err(|_| no_memory())?;
    Ok(items)
}

fn no_memory() -> PyErr {
    PyMemoryError::new_err("there is no memory for a copy of the value; arrays need none")
}

fn copied(bytes: &[u8]) -> PyResult<Value> {
    let mut copy = reserved(bytes.len())?;
    copy.extend_from_slice(bytes);
    Ok(Value::Bytes(copy.into()))
}

struct ValueReader {
    kept: KeptTypes,
    /// The keys that lead to the object being converted; after an error, to the object at fault.
    path: Vec<Key>,
    budget: Budget,
    tensors: TensorReader,
}

impl ValueReader {
    /// `object` has been measured, and lies in `depth` containers of the value.
    fn convert(&mut self, object: &Bound<'_, PyAny>, depth: usize) -> PyResult<Value> {
        check_depth(depth)?;
        Ok(if object.is_none() {
            Value::None
        } else if let Ok(value) = object.cast::<PyBool>() {
            value.is_true().into()
        } else if let Ok(value) = object.cast::<PyString>() {
            value.to_str()?.into()
        } else if let Ok(value) = object.cast::<PyInt>() {
            value.extract().map(Value::Int).or_else(|_| big_int(value))?
        } else if let Ok(value) = object.cast::<PyBytes>() {
            copied(value.as_bytes())?
        } else if let Ok(value) = object.cast::<PyByteArray>() {
            // SAFETY: this thread is attached, and `copied` runs no Python code that could resize
            // or change the bytearray.
            copied(unsafe { value.as_bytes() })?
        } else if object.is_instance_of::<PyList>() {
            Value::List(self.items(object, depth + 1)?)
        } else if object.is_instance_of::<PyTuple>() {
            let keeps = self.kept >= KeptTypes::NamedTuples;
            match keeps.then(|| python_types::describe_tuple(object)).transpose()?.flatten() {
                Some((class, fields)) => {
                    Typed::named_tuple(&class, &fields, self.items(object, depth + 2)?)
                }
                None => Value::Tuple(self.items(object, depth + 1)?),
            }
        } else if object.is_instance_of::<PyDict>() {
            self.mapping(object, depth)?
        } else if let Some((tensor, sparse)) = self.tensors.read(object)? {
            // Before floats, since NumPy's float64 is one.
            match sparse.filter(|_| self.kept == KeptTypes::All) {
                Some(layout) => Typed::sparse(&layout, tensor),
                None => tensor.into(),
            }
        } else if let Ok(value) = object.cast::<PyFloat>() {
            value.value().into()
        } else if object.cast::<PyMapping>().is_ok() {
            self.mapping(object, depth)?
        } else if let Some(metric) = held_metric::from_python(object) {
            metric.to_value()
        } else {
            return Err(PyTypeError::new_err(kind(object)));
        })
    }

    fn inner(&mut self, key: Key, item: &Bound<'_, PyAny>, depth: usize) -> PyResult<(Key, Value)> {
        self.path.push(key);
        let value = self.convert(item, depth)?;
        Ok((self.path.pop().unwrap_or(Key::Int(0)), value))
    }

    fn items(&mut self, sequence: &Bound<'_, PyAny>, depth: usize) -> PyResult<Vec<Value>> {
        let mut items = reserved(sequence.len()?)?;
        for (index, item) in (0..).zip(sequence.try_iter()?) {
            items.push(self.inner(Key::Int(index), &item?, depth)?.1);
        }
        Ok(items)
    }

    fn mapping(&mut self, object: &Bound<'_, PyAny>, depth: usize) -> PyResult<Value> {
        let keeps = self.kept == KeptTypes::All;
        let metadata = keeps.then(|| python_types::metadata_of(object)).transpose()?.flatten();
        let depth = depth + if metadata.is_some() { 3 } else { 1 };
        let is_measured = object.is_instance_of::<PyDict>();
        if !is_measured {
            self.budget.check_room(object.len()?).map_err(Raise::raise)?;
        }
        let entries = entries(object)?.unwrap_or_default();
        if !is_measured {
            entries.iter().try_for_each(|entry| measure_entry(entry, depth, &mut self.budget))?;
        }
        let mut dict = Dict::new();
        dict.try_reserve_exact(entries.len()).map_err(|_| no_memory())?;
        for (name, item) in &entries {
            let (key, value) = self.inner(key(name)?, item, depth)?;
            dict.insert(key, value);
        }
        let Some(metadata) = metadata else { return Ok(dict.into()) };
        // Some modules keep objects of their own there. A state dict must not be refused for those.
        let metadata =
            from_python(&metadata, "_metadata").ok().filter(|it| !it.has_tensors()).map_or_else(
                || from_python(&python_types::plain_metadata(&metadata)?, "_metadata"),
                Ok,
            )?;
        Ok(Typed::ordered_dict(dict, metadata))
    }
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

fn big_int_len(value: &Bound<'_, PyAny>) -> PyResult<usize> {
    Ok(value.call_method0("bit_length")?.extract::<usize>()? / 8 + 1)
}

fn big_int(value: &Bound<'_, PyInt>) -> PyResult<Value> {
    let len = big_int_len(value)?;
    let signed = [("signed", true)].into_py_dict(value.py())?;
    Ok(Value::BigInt(value.call_method("to_bytes", (len, "little"), Some(&signed))?.extract()?))
}

/// `value` as objects that share nothing with it.
pub(crate) fn to_python(py: Python<'_>, value: Value) -> PyResult<Bound<'_, PyAny>> {
    ValueWriter::new(py, false).write(value)
}

/// A client's own `ctx.state`, for whose named tuples optax may be imported.
pub(crate) fn own_state(py: Python<'_>, entries: Dict) -> PyResult<Bound<'_, PyAny>> {
    ValueWriter::new(py, true).write_dict(entries)
}

/// `entries` as a dict, even if they stand for a pooled metric.
pub(crate) fn plain_dict(py: Python<'_>, entries: Dict) -> PyResult<Bound<'_, PyAny>> {
    ValueWriter::new(py, false).write_dict(entries)
}

/// The duration of `given` seconds. `None` and infinity both mean no limit.
pub(crate) fn duration(name: &str, given: Option<f64>) -> PyResult<Option<Duration>> {
    let finite = given.filter(|given| *given != f64::INFINITY).map(|given| {
        seconds::duration(given).map_err(|cause| {
            BadValue::new_err(match cause {
                BadSeconds::Negative => format!("{name} must be above 0 seconds, not {given:?}"),
                BadSeconds::TooLong => format!(
                    "{name} of {given:?} seconds is too long: give less than 2**64, \
                     or math.inf for no {name}"
                ),
            })
        })
    });
    finite.transpose()
}
