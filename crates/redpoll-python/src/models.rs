//! Python's arrays, in any dicts, lists and tuples, as a `Model`, and back.

use std::path::PathBuf;

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use redpoll::Model;
use redpoll_aggregate::copies;
use redpoll_tensor::checkpoint::Files;

use crate::gil::detached;
use crate::values;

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

/// As [`given`], with what a Hugging Face folder's config says about combining its weights.
pub(crate) fn given_to_combine(object: &Bound<'_, PyAny>, files: &mut Files) -> PyResult<Model> {
    match as_path(object)? {
        Some(path) => detached(object.py(), || files.open_update(&path)),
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
    Ok(Model::of_value(values::model_from_python(object)?).with_ties_in_memory())
}

/// The model that `object` is, borrowing its arrays. A `TypeError` says why it is none.
pub(crate) fn from_python(object: &Bound<'_, PyAny>) -> PyResult<Model> {
    Ok(without_ties(object)?.with_ties_in_memory())
}

/// As [`from_python`], before tensors that share their memory are noted as tied.
pub(crate) fn without_ties(object: &Bound<'_, PyAny>) -> PyResult<Model> {
    let model = Model::from_value(values::model_from_python(object)?);
    model.map_err(|why| PyTypeError::new_err(why.to_string()))
}

/// `model` as objects of the types that it came from. They share no memory, even with each other.
pub(crate) fn to_python(py: Python<'_>, model: Model) -> PyResult<Bound<'_, PyAny>> {
    values::to_python(py, model.into_typed_value())
}

/// As [`to_python`], but quicker for a model whose data is shared, and so must be copied.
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
