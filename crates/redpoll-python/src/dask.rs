//! `redpoll._dask` as a cluster, and the host that it keeps on each Dask worker.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use redpoll::{Data, RunError, Value};
use redpoll_runner::cluster::{
    self, Cluster, ClusterLink, ClusterTaskId, Delivery, HostKey, LiveHosts, TaskLink,
    TaskScheduler, TransferLock,
};
use redpoll_sys::process::lock;
use redpoll_worker::Fault;
use redpoll_worker::child::Program;

use crate::errors::users_code;
use crate::gil::Guarded;
use crate::values;

/// A `distributed.Client`, or the address of a scheduler.
pub(crate) struct DaskCluster(pub(crate) Py<PyAny>);

impl Cluster for DaskCluster {
    fn open(&self, payload: Value) -> Result<Box<dyn ClusterLink>, Fault> {
        let scheduler = users_code(|py| {
            let class = py.import("redpoll._dask.link")?.getattr("Scheduler")?;
            class.call1((&self.0, values::to_python(py, payload)?)).map(Bound::unbind)
        })?;
        Ok(Box::new(TaskLink::new(DaskScheduler { scheduler, process: std::process::id() })))
    }
}

/// A `redpoll._dask.link.Scheduler`.
struct DaskScheduler {
    scheduler: Py<PyAny>,
    process: u32,
}

impl DaskScheduler {
    fn call<T>(&self, method: &str, arguments: impl for<'py> PyCallArgs<'py>) -> Result<T, Fault>
    where
        T: for<'a, 'py> FromPyObject<'a, 'py>,
    {
        let call = |py: Python<'_>| {
            self.scheduler.bind(py).call_method1(method, arguments)?.extract().map_err(Into::into)
        };
        Ok(users_code(call)?)
    }

    fn call_void(
        &self,
        method: &str,
        arguments: impl for<'py> PyCallArgs<'py>,
    ) -> Result<(), Fault> {
        self.call::<Py<PyAny>>(method, arguments).map(drop)
    }
}

impl TaskScheduler for DaskScheduler {
    fn workers(&mut self) -> Result<Vec<(String, bool)>, Fault> {
        self.call("workers", ())
    }

    fn prepare(&mut self, task: ClusterTaskId, member: &str, message: &[u8]) -> Result<(), Fault> {
        self.call_void("prepare", (task, member, message))
    }

    fn share(&mut self, shared: &[u8]) -> Result<(), Fault> {
        self.call_void("share", (shared,))
    }

    fn perform(
        &mut self,
        task: ClusterTaskId,
        member: &str,
        message: &[u8],
        needs_shared: bool,
    ) -> Result<(), Fault> {
        self.call_void("perform", (task, member, message, needs_shared))
    }

    fn next_ended(&mut self, wait: Duration) -> Result<Option<ClusterTaskId>, Fault> {
        self.call("next_ended", (wait.as_secs_f64(),))
    }

    fn take_answer(&mut self, task: ClusterTaskId) -> Result<Delivery, Fault> {
        let (answer, cause): (Option<PyBackedBytes>, String) = self.call("take_answer", (task,))?;
        Ok(answer.map(Data::from_owner).ok_or(cause))
    }

    fn release(&mut self, task: ClusterTaskId) -> Result<(), Fault> {
        self.call_void("release", (task,))
    }
}

impl Drop for DaskScheduler {
    fn drop(&mut self) {
        // A fork leaves the cluster to its parent.
        if std::process::id() == self.process {
            Python::try_attach(|py| self.scheduler.call_method0(py, "close").map(drop));
        }
    }
}

/// One job's host on one worker. It holds `None` once it has been closed.
#[pyclass(frozen, name = "Host", module = "redpoll._native")]
pub(crate) struct PyHost(Guarded<Option<cluster::Host>>);

impl PyHost {
    fn with(
        &self,
        is_wanted: &Bound<'_, PyAny>,
        work: impl FnOnce(
            &mut cluster::Host,
            &mut dyn FnMut() -> bool,
        ) -> redpoll_runner::Result<Vec<u8>>
        + Send,
    ) -> PyResult<Option<Vec<u8>>> {
        let (py, is_wanted) = (is_wanted.py(), is_wanted.as_unbound());
        let mut ask = || Python::attach(|py| is_wanted.call0(py)?.is_truthy(py)).unwrap_or(false);
        self.0.with(py, |host| {
            host.as_mut().map(|host| work(host, &mut ask)).transpose().map_err(RunError::from)
        })
    }
}

#[pymethods]
impl PyHost {
    #[new]
    fn new(command: Vec<OsString>, payload: &Bound<'_, PyAny>, scratch: PathBuf) -> PyResult<Self> {
        let program = Program { command, payload: values::from_python(payload, "the payload")? };
        Ok(Self(Guarded::new(Some(cluster::Host::new(program, scratch)))))
    }

    fn prepare(
        &self,
        message: PyBackedBytes,
        is_wanted: &Bound<'_, PyAny>,
    ) -> PyResult<Option<Vec<u8>>> {
        self.with(is_wanted, |host, is_wanted| host.prepare(&Data::from_owner(message), is_wanted))
    }

    fn perform(
        &self,
        message: PyBackedBytes,
        shared: Option<PyBackedBytes>,
        is_wanted: &Bound<'_, PyAny>,
    ) -> PyResult<Option<Vec<u8>>> {
        self.with(is_wanted, |host, is_wanted| {
            host.perform(&Data::from_owner(message), shared.map(Data::from_owner), is_wanted)
        })
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.with(py, |host| {
            *host = None;
            Ok::<_, RunError>(())
        })
    }
}

#[pyclass(frozen, name = "TransferLock", module = "redpoll._native")]
pub(crate) struct PyTransferLock(TransferLock);

#[pymethods]
impl PyTransferLock {
    #[new]
    fn new() -> Self {
        Self(TransferLock::default())
    }

    fn acquire(&self, py: Python<'_>, task: ClusterTaskId, size: usize) {
        py.detach(|| self.0.acquire(task, size));
    }

    fn hold(&self, task: ClusterTaskId) {
        self.0.hold(task);
    }

    fn release(&self, task: ClusterTaskId) {
        self.0.release(task);
    }
}

/// No Python code runs while the mutex is held, so it can't deadlock with the GIL.
#[pyclass(frozen, name = "LiveHosts", module = "redpoll._native")]
pub(crate) struct PyLiveHosts(Mutex<LiveHosts<Py<PyAny>>>);

#[pymethods]
impl PyLiveHosts {
    #[new]
    fn new() -> Self {
        Self(Mutex::default())
    }

    fn get(&self, py: Python<'_>, key: HostKey) -> Option<Py<PyAny>> {
        lock(&self.0).get(&key).map(|host| host.clone_ref(py))
    }

    fn keep_alive(
        &self,
        py: Python<'_>,
        key: HostKey,
        task: String,
        new: Option<Py<PyAny>>,
    ) -> Option<Py<PyAny>> {
        lock(&self.0).keep_alive(key, task, new).map(|host| host.clone_ref(py))
    }

    fn tasks(&self, key: HostKey) -> Vec<String> {
        lock(&self.0).tasks(&key)
    }

    fn forget_tasks(&self, key: HostKey, released: Vec<String>) -> Option<Py<PyAny>> {
        lock(&self.0).forget_tasks(&key, &released)
    }
}
