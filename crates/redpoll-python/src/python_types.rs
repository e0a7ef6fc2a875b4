//! Named tuples, state dicts and sparse tensors, as `Typed` values and back.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple, PyType};

/// Which of Python's special types a value remembers. The others come back as plain ones.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum KeptTypes {
    /// For configs and functions, whose other end may be of the first release or not Python.
    None,
    /// For what is added up across clients, where one client's `OrderedDict` must pair with
    /// another's dict.
    NamedTuples,
    /// For models and for state.
    All,
}

pub(crate) fn ordered_dict(py: Python<'_>) -> PyResult<&Bound<'_, PyType>> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    CLASS.import(py, "collections", "OrderedDict")
}

/// The class and the fields of `tuple`, if it is a named one.
pub(crate) fn describe_tuple(tuple: &Bound<'_, PyAny>) -> PyResult<Option<(String, Vec<String>)>> {
    static DESCRIBE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if tuple.is_exact_instance_of::<PyTuple>() {
        return Ok(None);
    }
    DESCRIBE.import(tuple.py(), "redpoll._named_tuples", "describe")?.call1((tuple,))?.extract()
}

/// A function that turns a plain tuple into a named one of this `class`.
pub(crate) fn tuple_maker<'py>(
    py: Python<'py>,
    class: &str,
    fields: &str,
    may_import: bool,
) -> PyResult<Bound<'py, PyAny>> {
    static MAKER: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    MAKER.import(py, "redpoll._named_tuples", "maker")?.call1((class, fields, may_import))
}

/// The `_metadata` of `mapping`, which may be None, if it is an `OrderedDict`.
pub(crate) fn metadata_of<'py>(mapping: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let py = mapping.py();
    if mapping.is_exact_instance_of::<PyDict>() || !mapping.is_instance(ordered_dict(py)?)? {
        return Ok(None);
    }
    Ok(Some(mapping.getattr_opt(intern!(py, "_metadata"))?.unwrap_or(py.None().into_bound(py))))
}

/// `metadata` without the entries of its modules that are no numbers or strings.
pub(crate) fn plain_metadata<'py>(metadata: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    metadata.py().import("redpoll._state_dicts")?.call_method1("plain_metadata", (metadata,))
}

/// The `OrderedDict` of `entries`, with `metadata` unless that is None.
pub(crate) fn state_dict<'py>(
    entries: Bound<'py, PyAny>,
    metadata: Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, class) = (entries.py(), ordered_dict(entries.py())?);
    let dict = class.call1((entries,))?;
    if metadata.is_exact_instance_of::<PyDict>() {
        dict.setattr(intern!(py, "_metadata"), class.call1((metadata,))?)?;
    }
    Ok(dict)
}

/// The sparse tensor of this `layout` that has the elements of `dense`.
pub(crate) fn sparse<'py>(dense: Bound<'py, PyAny>, layout: &str) -> PyResult<Bound<'py, PyAny>> {
    dense.py().import("redpoll._torch")?.call_method1("sparse", (dense, layout))
}
