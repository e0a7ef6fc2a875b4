//! Carries out the instructions of a task's program on Python's objects.

use std::vec::Drain;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyList, PyTuple};
use redpoll_graph::Evaluator;

use super::keys::Object;

pub(super) struct ObjectEvaluator<'py> {
    pub(super) py: Python<'py>,
    /// If there is a wrapper, each call is made as `wrapper(function, *arguments)`.
    pub(super) wrapper: Option<Object<'py>>,
}

impl<'py> Evaluator<Py<PyAny>, Object<'py>> for ObjectEvaluator<'py> {
    type Error = PyErr;

    #[inline]
    fn constant(&self, constant: &Py<PyAny>) -> Object<'py> {
        constant.bind(self.py).clone()
    }

    #[inline]
    fn call(
        &self,
        mut parts: Drain<'_, Object<'py>>,
        keywords: Option<Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let keywords = keywords.map(Bound::cast_into::<PyDict>).transpose()?;
        let function = self.wrapper.clone().or_else(|| parts.next());
        let function = function.expect("a call has a function");
        function.call(PyTuple::new(self.py, parts)?, keywords.as_ref())
    }

    fn list(&self, items: Drain<'_, Object<'py>>) -> PyResult<Object<'py>> {
        Ok(PyList::new(self.py, items)?.into_any())
    }

    fn dict(
        &self,
        entries: impl Iterator<Item = (Object<'py>, Object<'py>)>,
    ) -> PyResult<Object<'py>> {
        Ok(entries.into_py_dict(self.py)?.into_any())
    }

    fn container(
        &self,
        original: &Py<PyAny>,
        items: Drain<'_, Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let class = original.bind(self.py).get_type().into_any();
        // A named tuple is made from an iterable by `_make`.
        let make = class.getattr_opt(intern!(self.py, "_make"))?.unwrap_or(class);
        make.call1((PyTuple::new(self.py, items)?,))
    }
}
