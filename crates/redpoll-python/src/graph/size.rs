//! About how many bytes a task's result holds. It only steers the order, so it must be quick.

use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyDict, PyFloat, PyInt, PyList, PySet, PyString, PyTuple};
use pyo3::{ffi, intern};

use super::keys::Object;

/// The bytes of an object without its contents.
const OBJECT: usize = 32;
/// So many of a container's items stand for all, down to this depth.
const SAMPLE: usize = 8;
const DEPTH: usize = 3;

/// It fails only on what is no `Exception`, such as Ctrl-C.
pub(super) fn size_of(value: &Object<'_>) -> PyResult<usize> {
    size_within(value, DEPTH)
}

fn size_within(value: &Object<'_>, depth: usize) -> PyResult<usize> {
    match contents(value, depth) {
        Err(error) if error.is_instance_of::<PyException>(value.py()) => Ok(OBJECT),
        bytes => Ok(bytes?.saturating_add(OBJECT)),
    }
}

fn contents(value: &Object<'_>, depth: usize) -> PyResult<usize> {
    let py = value.py();
    if value.is_none() || value.is_instance_of::<PyInt>() || value.is_instance_of::<PyFloat>() {
        return Ok(0);
    } else if value.is_exact_instance_of::<PyString>()
        || value.is_exact_instance_of::<PyBytes>()
        || value.is_exact_instance_of::<PyByteArray>()
    {
        return value.len();
    } else if let Ok(tuple) = value.cast::<PyTuple>() {
        return of_items(tuple.iter(), depth);
    } else if let Ok(list) = value.cast::<PyList>() {
        return of_items(list.iter(), depth);
    } else if let Ok(dict) = value.cast::<PyDict>() {
        return of_items(dict.iter().map(|(_, value)| value), depth);
    } else if let Ok(set) = value.cast::<PySet>() {
        return Ok(set.len() * OBJECT);
    }
    // The class is asked, since a proxy or a lazy object would make up any attribute.
    let class = value.get_type();
    let number = |name| -> PyResult<usize> { value.getattr(name)?.cast_into::<PyInt>()?.extract() };
    if class.hasattr(intern!(py, "nbytes"))? {
        number(intern!(py, "nbytes"))
    } else if class.hasattr(intern!(py, "memory_usage"))? {
        // A data frame's own answer takes longer than many a task.
        Ok(number(intern!(py, "size"))?.saturating_mul(8))
    } else {
        // SAFETY: `value` is a live object and proves that this thread is attached. The call gives a
        // new reference, or null with an exception.
        let fields = unsafe {
            let fields = ffi::PyObject_GenericGetDict(value.as_ptr(), std::ptr::null_mut());
            Bound::from_owned_ptr_or_err(py, fields)?
        };
        contents(fields.cast::<PyDict>()?, depth)
    }
}

fn of_items<'py>(
    items: impl ExactSizeIterator<Item = Object<'py>>,
    depth: usize,
) -> PyResult<usize> {
    let count = items.len();
    if depth == 0 || count == 0 {
        return Ok(count * OBJECT);
    }
    // Measuring may run Python, which may change the container.
    let sample: Vec<_> = items.take(SAMPLE).collect();
    let mut bytes = 0_usize;
    for item in &sample {
        bytes = bytes.saturating_add(size_within(item, depth - 1)?);
    }
    Ok((bytes / sample.len()).saturating_mul(count))
}
