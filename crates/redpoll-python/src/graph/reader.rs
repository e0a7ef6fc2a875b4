//! Tells what a Python object in a graph stands for, and takes it apart.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFrozenSet, PyList, PySet, PyTuple, PyType};
use pyo3::{ffi, intern};
use redpoll_graph::{ExprForm, ExprReader, TaskId};

use super::classes::DaskClasses;
use super::keys::{Keys, Object, has_key_type};

pub(super) struct ObjectReader<'a, 'py> {
    pub(super) py: Python<'py>,
    pub(super) dask: Option<&'static DaskClasses>,
    keys: &'a Keys<'py>,
}

/// Whether `object` is an instance of `class`. Unlike `isinstance`, this runs no Python code.
fn is_a(object: &Object<'_>, class: &Py<PyType>) -> bool {
    // SAFETY: both pointers are to type objects, which `object` and `class` keep alive, and
    // `object` proves that this thread is attached.
    unsafe { ffi::PyType_IsSubtype(object.get_type_ptr(), class.as_ptr().cast()) != 0 }
}

fn is_call(object: &Object<'_>) -> bool {
    let first = object.cast_exact::<PyTuple>().ok().and_then(|tuple| tuple.iter_borrowed().next());
    first.is_some_and(|first| first.is_callable())
}

/// The keys that one of Dask's nodes reads.
pub(super) fn dependencies<'py>(
    dask: Option<&DaskClasses>,
    node: &Object<'py>,
) -> PyResult<impl Iterator<Item = PyResult<Object<'py>>> + use<'py>> {
    let py = node.py();
    // The property is written in Python, and takes longer than all else that is done with a task.
    let is_plain = dask.is_some_and(|dask| dask.is_task(node));
    let name = if is_plain { intern!(py, "_dependencies") } else { intern!(py, "dependencies") };
    node.getattr(name)?.try_iter()
}

impl<'a, 'py> ObjectReader<'a, 'py> {
    pub(super) fn new(py: Python<'py>, keys: &'a Keys<'py>) -> PyResult<Self> {
        Ok(Self { py, keys, dask: DaskClasses::get(py)? })
    }

    /// The form of `object` among the arguments of a `Task`, where only Dask's own objects count.
    #[inline]
    pub(super) fn strict_form(&self, object: &Object<'py>) -> PyResult<ExprForm<Object<'py>>> {
        Ok(match self.dask {
            Some(dask) if is_a(object, &dask.node) => ExprForm::Node,
            Some(dask) if is_a(object, &dask.reference) => {
                ExprForm::Reference(object.getattr(intern!(self.py, "key"))?)
            }
            _ => ExprForm::Literal,
        })
    }
}

impl<'py> ExprReader<Object<'py>> for ObjectReader<'_, 'py> {
    type Error = PyErr;

    fn form(&self, object: &Object<'py>) -> PyResult<ExprForm<Object<'py>>> {
        if is_call(object) {
            return Ok(ExprForm::Call);
        }
        match self.strict_form(object)? {
            ExprForm::Literal => {}
            form => return Ok(form),
        }
        Ok(if has_key_type(object) {
            match self.keys.find(object)? {
                Some(task) => ExprForm::Key(task),
                None if object.is_instance_of::<PyTuple>() => ExprForm::Container,
                None => ExprForm::Literal,
            }
        } else if object.is_exact_instance_of::<PyList>() {
            ExprForm::List
        } else if object.is_instance_of::<PyDict>() {
            ExprForm::Dict
        } else if object.is_instance_of::<PyList>()
            || object.is_instance_of::<PySet>()
            || object.is_instance_of::<PyFrozenSet>()
        {
            ExprForm::Container
        } else {
            ExprForm::Literal
        })
    }

    fn find(&self, key: &Object<'py>) -> PyResult<Option<TaskId>> {
        self.keys.find(key)
    }

    fn has_key_type(&self, object: &Object<'py>) -> bool {
        has_key_type(object)
    }

    fn has_other_keys(&self) -> bool {
        self.keys.has_other_types
    }

    #[inline]
    fn call_parts(
        &self,
        call: &Object<'py>,
    ) -> PyResult<impl ExactSizeIterator<Item = Object<'py>>> {
        Ok(call.cast_exact::<PyTuple>()?.iter())
    }

    #[inline]
    fn list_items(
        &self,
        list: &Object<'py>,
    ) -> PyResult<impl ExactSizeIterator<Item = Object<'py>>> {
        Ok(list.cast_exact::<PyList>()?.iter())
    }

    fn dict_values(&self, dict: &Object<'py>) -> PyResult<impl Iterator<Item = Object<'py>>> {
        Ok(dict.cast::<PyDict>()?.values().into_iter())
    }

    fn container_items(&self, container: &Object<'py>) -> PyResult<Vec<Object<'py>>> {
        container.try_iter()?.collect()
    }

    fn node_inputs(
        &self,
        node: &Object<'py>,
    ) -> PyResult<impl Iterator<Item = PyResult<Object<'py>>>> {
        dependencies(self.dask, node)
    }

    fn address(&self, object: &Object<'py>) -> usize {
        object.as_ptr() as usize
    }

    fn contains_itself(&self) -> PyErr {
        PyValueError::new_err("a list or dict in the graph contains itself")
    }

    fn check_interrupt(&self) -> PyResult<()> {
        self.py.check_signals()
    }
}
