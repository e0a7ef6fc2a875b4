//! `redpoll._dask` as a cluster, and the host that it keeps on each Dask worker.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use pyo3::call::PyCallArgs;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use redpoll::{Data, RunError, Value};
use redpoll_runner::cluster::{self, Cluster, ClusterLink, Delivery};
use redpoll_worker::Fault;
use redpoll_worker::child::Program;

use crate::errors::users_code;
use crate::gil::Guarded;
use crate::values;

/// A `distributed.Client`, or the address of a scheduler.
pub(crate) struct DaskCluster(pub(crate) Py<PyAny>);

impl Cluster for DaskCluster {
    fn open(&self, payload: Value) -> Result<Box<dyn ClusterLink>, Fault> {
        let link = users_code(|py| {
            let class = py.import("redpoll._dask.link")?.getattr("Link")?;
            class.call1((&self.0, values::to_python(py, payload)?)).map(Bound::unbind)
        })?;
        Ok(Box::new(DaskLink { link, process: std::process::id() }))
    }
}

struct DaskLink {
    link: Py<PyAny>,
    process: u32,
}

impl DaskLink {
    fn call<T>(&self, method: &str, arguments: impl for<'py> PyCallArgs<'py>) -> Result<T, Fault>
    where
        T: for<'a, 'py> FromPyObject<'a, 'py>,
    {
        let call = |py: Python<'_>| {
            self.link.bind(py).call_method1(method, arguments)?.extract().map_err(Into::into)
        };
        Ok(users_code(call)?)
    }

    fn tell(&self, method: &str, arguments: impl for<'py> PyCallArgs<'py>) -> Result<(), Fault> {
        self.call::<Py<PyAny>>(method, arguments).map(drop)
    }
}

impl ClusterLink for DaskLink {
    fn members(&mut self) -> Result<Vec<String>, Fault> {
        self.call("members", ())
    }

    fn prepare(&mut self, member: &str, message: &[u8]) -> Result<(), Fault> {
        self.tell("prepare", (member, message))
    }

    fn share(&mut self, shared: &[u8]) -> Result<(), Fault> {
        self.tell("share", (shared,))
    }

    fn perform(&mut self, member: &str, message: &[u8], needs_shared: bool) -> Result<(), Fault> {
        self.tell("perform", (member, message, needs_shared))
    }

    fn receive(&mut self, wait: Duration) -> Result<Option<(String, Delivery)>, Fault> {
        let received: Option<(String, Option<PyBackedBytes>, String)> =
            self.call("receive", (wait.as_secs_f64(),))?;
        Ok(received
            .map(|(member, answer, cause)| (member, answer.map(Data::from_owner).ok_or(cause))))
    }

    fn recall(&mut self, member: &str, is_gone: bool) -> Result<(), Fault> {
        self.tell("recall", (member, is_gone))
    }
}

impl Drop for DaskLink {
    fn drop(&mut self) {
        // A fork leaves the cluster to its parent.
        if std::process::id() == self.process {
            Python::try_attach(|py| self.link.call_method0(py, "close").map(drop));
        }
    }
}

/// It is empty once it has been closed.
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
