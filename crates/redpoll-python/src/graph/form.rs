//! What an object in a graph stands for, and a stack on which to walk through nested ones.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyFrozenSet, PyList, PySet, PyTuple, PyType};
use pyo3::{ffi, intern};
use redpoll_graph::TaskId;

use super::keys::{Keys, Object, may_be_key};

/// Dask's classes, as `redpoll.graph._dask.Classes` describes them.
#[derive(FromPyObject)]
pub(super) struct Dask {
    pub(super) node: Py<PyType>,
    pub(super) reference: Py<PyType>,
    tasks: Vec<Py<PyType>>,
    pub(super) alias: Py<PyAny>,
    pub(super) data: Py<PyAny>,
    pub(super) subgraph: Py<PyAny>,
}

impl Dask {
    /// Whether `node` is a function and its arguments, and does nothing of its own.
    pub(super) fn is_task(&self, node: &Object<'_>) -> bool {
        self.tasks.iter().any(|task| task.as_ptr() == node.get_type_ptr().cast())
    }

    /// `None` until someone has imported Dask: before that, no graph can hold its objects.
    pub(super) fn get(py: Python<'_>) -> PyResult<Option<&'static Self>> {
        static DASK: PyOnceLock<Dask> = PyOnceLock::new();
        if DASK.get(py).is_none() {
            let classes = py.import("redpoll.graph._dask")?.call_method0("classes")?;
            if let Some(dask) = classes.extract()? {
                let _ = DASK.set(py, dask);
            }
        }
        Ok(DASK.get(py))
    }
}

pub(super) enum Form<'a, 'py> {
    /// A function and its arguments.
    Call(&'a Bound<'py, PyTuple>),
    /// A task's result, by its bare key.
    Key(TaskId),
    List(&'a Bound<'py, PyList>),
    Dict(&'a Bound<'py, PyDict>),
    /// Any other tuple, a set, or a subclass of a list.
    Container,
    /// One of Dask's `GraphNode`s.
    Node(&'static Dask),
    /// A `TaskRef`, by its key.
    Reference(Object<'py>),
    Literal,
}

/// What it takes to tell forms apart.
#[derive(Clone, Copy)]
pub(super) struct Reader<'a, 'py> {
    pub(super) keys: &'a Keys<'py>,
    dask: Option<&'static Dask>,
}

/// Unlike `isinstance`, this runs no Python.
fn is_a(object: &Object<'_>, class: &Py<PyType>) -> bool {
    // SAFETY: both are types that live objects refer to, and `object` proves that we are attached.
    unsafe { ffi::PyType_IsSubtype(object.get_type_ptr(), class.as_ptr().cast()) != 0 }
}

pub(super) fn as_call<'a, 'py>(object: &'a Object<'py>) -> Option<&'a Bound<'py, PyTuple>> {
    let tuple = object.cast_exact::<PyTuple>().ok()?;
    tuple.iter_borrowed().next()?.is_callable().then_some(tuple)
}

/// The keys that one of Dask's nodes reads.
pub(super) fn dependencies<'py>(
    node: &Object<'py>,
) -> PyResult<impl Iterator<Item = PyResult<Object<'py>>> + use<'py>> {
    let py = node.py();
    // The property is written in Python, and takes longer than all else that is done with a task.
    let is_plain = Dask::get(py)?.is_some_and(|dask| dask.is_task(node));
    let name = if is_plain { intern!(py, "_dependencies") } else { intern!(py, "dependencies") };
    node.getattr(name)?.try_iter()
}

impl<'a, 'py> Reader<'a, 'py> {
    pub(super) fn new(py: Python<'py>, keys: &'a Keys<'py>) -> PyResult<Self> {
        Ok(Self { keys, dask: Dask::get(py)? })
    }

    /// The form of `object` among the arguments of a `Task`, where only Dask's own objects count.
    pub(super) fn strictly<'o>(&self, object: &'o Object<'py>) -> PyResult<Form<'o, 'py>> {
        Ok(match self.dask {
            Some(dask) if is_a(object, &dask.node) => Form::Node(dask),
            Some(dask) if is_a(object, &dask.reference) => {
                Form::Reference(object.getattr(intern!(object.py(), "key"))?)
            }
            _ => Form::Literal,
        })
    }

    /// The form of `object` anywhere else.
    pub(super) fn form<'o>(&self, object: &'o Object<'py>) -> PyResult<Form<'o, 'py>> {
        if let Some(call) = as_call(object) {
            return Ok(Form::Call(call));
        }
        match self.strictly(object)? {
            Form::Literal => {}
            form => return Ok(form),
        }
        if may_be_key(object) {
            let other =
                if object.is_instance_of::<PyTuple>() { Form::Container } else { Form::Literal };
            return Ok(self.keys.find(object)?.map_or(other, Form::Key));
        }
        Ok(if let Ok(list) = object.cast_exact() {
            Form::List(list)
        } else if let Ok(dict) = object.cast() {
            Form::Dict(dict)
        } else if object.is_instance_of::<PyList>()
            || object.is_instance_of::<PySet>()
            || object.is_instance_of::<PyFrozenSet>()
        {
            Form::Container
        } else {
            Form::Literal
        })
    }
}

/// The rest of a depth-first walk. `fuse` nests tasks as deep as a graph is long, so nothing that
/// reads them may recurse.
pub(super) struct Walk<T> {
    /// Each item with its depth.
    items: Vec<(T, usize)>,
    /// The addresses of the objects around the current item.
    around: Vec<usize>,
    steps: usize,
}

impl<T> Walk<T> {
    pub(super) fn new() -> Self {
        Self { items: Vec::new(), around: Vec::new(), steps: 0 }
    }

    /// Has `item` come next, at the depth of the current one.
    pub(super) fn then(&mut self, item: T) {
        self.items.push((item, self.around.len()));
    }

    /// Has the `parts` of `whole` come next, in their order.
    pub(super) fn enter(
        &mut self,
        whole: &Object<'_>,
        parts: impl IntoIterator<Item = T>,
    ) -> PyResult<()> {
        // A walk round a loop meets again what it met at the last power of two (Brent, 1980).
        let (address, depth) = (whole.as_ptr() as usize, self.around.len());
        if depth > 0 && self.around[(1 << depth.ilog2()) - 1] == address {
            return Err(PyValueError::new_err("a list or dict in the graph contains itself"));
        }
        self.around.push(address);
        let start = self.items.len();
        self.items.extend(parts.into_iter().map(|part| (part, depth + 1)));
        self.items[start..].reverse();
        Ok(())
    }

    pub(super) fn next(&mut self, py: Python<'_>) -> PyResult<Option<T>> {
        self.steps += 1;
        if self.steps.is_multiple_of(1 << 16) {
            py.check_signals()?;
        }
        let next = self.items.pop();
        self.around.truncate(next.as_ref().map_or(0, |(_, depth)| *depth));
        Ok(next.map(|(item, _)| item))
    }
}
