//! Looks up Dask's classes, if the program has imported Dask.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

/// Dask's classes, as `redpoll.graph._dask.Classes` describes them.
#[derive(FromPyObject)]
pub(super) struct DaskClasses {
    pub(super) node: Py<PyType>,
    pub(super) reference: Py<PyType>,
    tasks: Vec<Py<PyType>>,
    pub(super) alias: Py<PyAny>,
    pub(super) data: Py<PyAny>,
    pub(super) subgraph: Py<PyAny>,
}

impl DaskClasses {
    /// Whether `node` is a function and its arguments, and does nothing of its own.
    pub(super) fn is_task(&self, node: &Bound<'_, PyAny>) -> bool {
        self.tasks.iter().any(|task| task.as_ptr() == node.get_type_ptr().cast())
    }

    /// `None` until someone has imported Dask: before that, no graph can hold its objects.
    pub(super) fn get(py: Python<'_>) -> PyResult<Option<&'static Self>> {
        static DASK: PyOnceLock<DaskClasses> = PyOnceLock::new();
        if DASK.get(py).is_none() {
            let classes = py.import("redpoll.graph._dask")?.call_method0("classes")?;
            if let Some(dask) = classes.extract()? {
                let _ = DASK.set(py, dask);
            }
        }
        Ok(DASK.get(py))
    }
}
