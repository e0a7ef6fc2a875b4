//! Python's mappings and lists of arrays as a `Model`, and back.

use std::path::PathBuf;

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyList, PyString, PyTuple, PyType};
use redpoll::{Model, Tensor};
use redpoll_aggregate::copies;
use redpoll_sys::text;
use redpoll_tensor::Container;
use redpoll_tensor::checkpoint::Files;

use crate::errors::Raise;
use crate::gil::detached;
use crate::{tensors, values};

fn ordered_dict(py: Python<'_>) -> PyResult<&Bound<'_, PyType>> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    CLASS.import(py, "collections", "OrderedDict")
}

/// The path that `object` is, if it is one.
pub(crate) fn as_path(object: &Bound<'_, PyAny>) -> PyResult<Option<PathBuf>> {
    let is_path = !object.is_instance_of::<PyDict>()
        && (object.is_instance_of::<PyString>()
            || object.hasattr(intern!(object.py(), "__fspath__"))?);
    is_path.then(|| object.extract()).transpose()
}

/// The model that `object` is or names. It borrows the arrays, or reads the file when it is used.
pub(crate) fn given(object: &Bound<'_, PyAny>, files: &mut Files) -> PyResult<Model> {
    match as_path(object)? {
        Some(path) => detached(object.py(), || files.open(&path)),
        None => from_python(object),
    }
}

/// As [`given`], and any other value is a model too.
pub(crate) fn given_of_any_shape(object: &Bound<'_, PyAny>, files: &mut Files) -> PyResult<Model> {
    match as_path(object)? {
        Some(_) => given(object, files),
        None => of_any_shape(object),
    }
}

/// As [`from_python`], and any other value is a model too, a string included.
pub(crate) fn of_any_shape(object: &Bound<'_, PyAny>) -> PyResult<Model> {
    match from_python(object) {
        Err(error)
            if error.is_instance_of::<PyTypeError>(object.py())
                && !object.hasattr("state_dict")? =>
        {
            values::from_python(object, "the model").map(Model::of_value)
        }
        other => other,
    }
}

/// The model that `object` is, borrowing its arrays. A `TypeError` says why it is none.
pub(crate) fn from_python(object: &Bound<'_, PyAny>) -> PyResult<Model> {
    let numbered =
        || (0..).zip(object.try_iter()?).map(|(n, item)| named(n.to_string(), &item?)).collect();
    let (container, tensors): (_, PyResult<Vec<_>>) = if object.is_instance_of::<PyList>() {
        (Container::List, numbered())
    } else if object.is_instance_of::<PyTuple>() {
        (Container::Tuple, numbered())
    } else if let Some(entries) = values::entries(object)? {
        let ordered = object.is_instance(ordered_dict(object.py())?)?;
        let tensors = entries.iter().map(|(name, item)| match name.extract() {
            Ok(name) => named(name, item),
            Err(_) => Err(PyTypeError::new_err(format!("the name {name:?} is not a string"))),
        });
        (if ordered { Container::OrderedDict } else { Container::Dict }, tensors.collect())
    } else if matches!(tensors::from_python(object), Ok(None)) {
        let hint = if object.hasattr("state_dict")? { ": give its state_dict()" } else { "" };
        return Err(PyTypeError::new_err(format!(
            "a model is a mapping of names to arrays, a list of arrays or one array, not {}{hint}",
            values::kind(object)
        )));
    } else {
        (Container::Single, named("0".into(), object).map(|tensor| vec![tensor]))
    };
    Ok(Model::new(tensors?).map_err(Raise::raise)?.in_container(container))
}

fn named(name: String, object: &Bound<'_, PyAny>) -> PyResult<(String, Tensor)> {
    let found = match tensors::from_python(object) {
        Ok(Some(tensor)) => return Ok((name, tensor)),
        Ok(None) => format!("{}, not a NumPy array or a PyTorch tensor", values::kind(object)),
        Err(error) if error.is_instance_of::<PyTypeError>(object.py()) => {
            error.value(object.py()).to_string()
        }
        Err(error) => return Err(error),
    };
    Err(PyTypeError::new_err(format!("tensor {} is {found}", text::line(&name))))
}

/// `model` as objects of the kind that it came from, which share nothing with it.
pub(crate) fn to_python(py: Python<'_>, model: Model) -> PyResult<Bound<'_, PyAny>> {
    if let Some(value) = model.any_value() {
        return values::to_python(py, value.clone());
    }
    let container = model.layout().container();
    let tensors =
        model.into_tensors().map(|(name, tensor)| Ok((name, tensors::to_python(py, tensor)?)));
    let tensors = tensors.collect::<PyResult<Vec<_>>>()?;
    let mut items = tensors.iter().map(|(_, tensor)| tensor.clone());
    let mapping = match container {
        Container::List => return Ok(PyList::new(py, items)?.into_any()),
        Container::Tuple => return Ok(PyTuple::new(py, items)?.into_any()),
        Container::Single => return Ok(items.next().unwrap_or_else(|| py.None().into_bound(py))),
        Container::Dict => PyDict::new(py).into_any(),
        Container::OrderedDict => ordered_dict(py)?.call0()?,
    };
    tensors.into_iter().try_for_each(|(name, tensor)| mapping.set_item(name, tensor))?;
    Ok(mapping)
}

/// As [`to_python`], and quicker for a model that others hold too.
pub(crate) fn copy_to_python<'py>(py: Python<'py>, model: &Model) -> PyResult<Bound<'py, PyAny>> {
    to_python(py, detached(py, || copies::copied(model))?)
}

/// A model that is converted only if somebody asks for it.
#[pyclass(frozen, module = "redpoll._native")]
pub(crate) struct HeldModel(pub(crate) Model);

#[pymethods]
impl HeldModel {
    fn copy<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        copy_to_python(py, &self.0)
    }
}
