//! Reads what a Python object holds, for an estimate of its size.

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyDict, PyFloat, PyInt, PyList, PySet, PyString, PyTuple};
use pyo3::{ffi, intern};
use redpoll_graph::{ValueContents, estimate_size};

use super::keys::Object;

/// An object that raises an `Exception` counts as empty. Other errors, such as Ctrl-C, are
/// returned.
pub(super) fn size_of(value: &Object<'_>) -> PyResult<usize> {
    estimate_size(value, |value, sample| match contents(value, sample) {
        Err(error) if error.is_instance_of::<PyException>(value.py()) => {
            Ok(ValueContents::Bytes(0))
        }
        contents => contents,
    })
}

fn contents<'py>(value: &Object<'py>, sample: usize) -> PyResult<ValueContents<Object<'py>>> {
    let py = value.py();
    if value.is_none() || value.is_instance_of::<PyInt>() || value.is_instance_of::<PyFloat>() {
        return Ok(ValueContents::Bytes(0));
    } else if value.is_exact_instance_of::<PyString>()
        || value.is_exact_instance_of::<PyBytes>()
        || value.is_exact_instance_of::<PyByteArray>()
    {
        return value.len().map(ValueContents::Bytes);
    } else if let Ok(tuple) = value.cast::<PyTuple>() {
        return Ok(ValueContents::sampled(tuple.iter(), sample));
    } else if let Ok(list) = value.cast::<PyList>() {
        return Ok(ValueContents::sampled(list.iter(), sample));
    } else if let Ok(dict) = value.cast::<PyDict>() {
        return Ok(ValueContents::sampled(dict.iter().map(|(_, value)| value), sample));
    } else if let Ok(set) = value.cast::<PySet>() {
        return Ok(ValueContents::Items(set.len(), Vec::new()));
    }
    // The class is asked, since a proxy or a lazy object would make up any attribute.
    let class = value.get_type();
    let number = |name| -> PyResult<usize> { value.getattr(name)?.cast_into::<PyInt>()?.extract() };
    if class.hasattr(intern!(py, "nbytes"))? {
        number(intern!(py, "nbytes")).map(ValueContents::Bytes)
    } else if class.hasattr(intern!(py, "memory_usage"))? {
        // Calling a data frame's `memory_usage` would take longer than many tasks do.
        number(intern!(py, "size")).map(ValueContents::Cells)
    } else {
        // SAFETY: `value` is a live object and proves that this thread is attached. The call gives
        // a new reference, or null with an exception.
        let fields = unsafe {
            let fields = ffi::PyObject_GenericGetDict(value.as_ptr(), std::ptr::null_mut());
            Bound::from_owned_ptr_or_err(py, fields)?
        };
        contents(fields.cast::<PyDict>()?, sample)
    }
}
