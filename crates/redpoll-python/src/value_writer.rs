//! Makes Python's objects for a `Value`.

use std::collections::HashMap;

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBytes, PyDict, PyInt, PyList, PyTuple};
use redpoll::metrics::Pooled;
use redpoll::{Dict, Key, Value};
use redpoll_tensor::{Home, Typed};

use crate::errors::{BadValue, Raise};
use crate::{held_metric, python_types, tensors};

/// The most classes of named tuple in one value. Finding one searches all subclasses of `tuple`.
const MAX_CLASSES: usize = 1024;

pub(crate) struct ValueWriter<'py> {
    py: Python<'py>,
    /// Whether the value is a client's own state, for whose named tuples optax may be imported.
    is_own: bool,
    /// The constructor of each class of named tuple seen so far, by its name and its fields.
    makers: HashMap<(String, String), Bound<'py, PyAny>>,
}

impl<'py> ValueWriter<'py> {
    pub(crate) fn new(py: Python<'py>, is_own: bool) -> Self {
        Self { py, is_own, makers: HashMap::new() }
    }

    pub(crate) fn write(&mut self, value: Value) -> PyResult<Bound<'py, PyAny>> {
        if Typed::of(&value).is_some() {
            return self.write_typed(value);
        }
        let py = self.py;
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
            Value::List(items) => Ok(PyList::new(py, self.write_all(items)?)?.into_any()),
            Value::Tuple(items) => Ok(PyTuple::new(py, self.write_all(items)?)?.into_any()),
            Value::Dict(entries) => {
                let metric =
                    Pooled::is_marked(&entries).then(|| Pooled::from_value(entries.clone().into()));
                match metric {
                    Some(Ok(metric)) => held_metric::to_python(py, metric),
                    _ => self.write_dict(entries),
                }
            }
            other => Err(BadValue::new_err(format!("{} has no form in Python", other.kind()))),
        }
    }

    pub(crate) fn write_dict(&mut self, entries: Dict) -> PyResult<Bound<'py, PyAny>> {
        let dict = PyDict::new(self.py);
        for (key, value) in entries {
            match key {
                Key::Str(key) => dict.set_item(key, self.write(value)?)?,
                Key::Int(key) => dict.set_item(key, self.write(value)?)?,
            }
        }
        Ok(dict.into_any())
    }

    fn write_all(&mut self, items: Vec<Value>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        items.into_iter().map(|item| self.write(item)).collect()
    }

    /// The object for a value that is [`Typed`].
    fn write_typed(&mut self, value: Value) -> PyResult<Bound<'py, PyAny>> {
        match Typed::of(&value) {
            Some(Typed::NamedTuple { class, fields, .. }) => {
                self.maker(class, fields)?.call1((self.write(content(value))?,))
            }
            Some(Typed::Sparse { layout, tensor })
                if matches!(tensor.spec().home(), Home::Torch(_)) =>
            {
                let layout = layout.to_owned();
                python_types::sparse(self.write(content(value))?, &layout)
            }
            Some(Typed::OrderedDict { .. }) => {
                let (entries, metadata) = self.write(content(value))?.extract()?;
                python_types::state_dict(entries, metadata)
            }
            _ => self.write(content(value)),
        }
    }

    fn maker(&mut self, class: &str, fields: &str) -> PyResult<Bound<'py, PyAny>> {
        let key = (class.to_owned(), fields.to_owned());
        if let Some(maker) = self.makers.get(&key) {
            return Ok(maker.clone());
        }
        if self.makers.len() == MAX_CLASSES {
            let reason = format!("a value has over {MAX_CLASSES} classes of named tuple");
            return Err(BadValue::new_err(reason));
        }
        let maker = python_types::tuple_maker(self.py, class, fields, self.is_own)?;
        Ok(self.makers.entry(key).or_insert(maker).clone())
    }
}

/// The content of a [`Typed`] value. It is moved, so that its tensors need no copy.
fn content(value: Value) -> Value {
    match value {
        Value::Dict(mut entries) => entries.pop().map(|(_, content)| content).unwrap_or_default(),
        _ => Value::None,
    }
}
