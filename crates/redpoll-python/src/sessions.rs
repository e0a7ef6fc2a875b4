//! `redpoll.ManagerSession` and `redpoll.WorkerSession`.

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyTuple;
use redpoll::{Data, Endpoint, FleetError, LeaseRequest, RemoteFunction, RemoteModule, Value};

use crate::errors::{Raise, WorkerLost};
use crate::functions::{CallOptions, arguments};
use crate::gil::{Guarded, detached};
use crate::values;
use crate::values::duration;

/// A URL, with the authority to trust and any proxy to go through.
#[pyclass(frozen, name = "Endpoint", module = "redpoll._native")]
pub(crate) struct HeldEndpoint(pub(crate) Endpoint);

#[pymethods]
impl HeldEndpoint {
    #[new]
    fn new(url: OsString, ca: Option<PathBuf>, via: Option<&str>) -> PyResult<Self> {
        let endpoint = ca.into_iter().fold(Endpoint::new(url).map_err(Raise::raise)?, Endpoint::ca);
        via.into_iter().try_fold(endpoint, Endpoint::via).map(Self).map_err(Raise::raise)
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}

/// The worker's kind or name, the priority, the request's timeout and the lease's timeout.
#[derive(FromPyObject)]
pub(crate) struct LeaseOptions(Option<String>, i32, Option<f64>, Option<f64>);

impl LeaseOptions {
    pub(crate) fn into_request(self) -> PyResult<LeaseRequest> {
        let mut request = LeaseRequest::default();
        (request.kind, request.priority) = (self.0, self.1);
        (request.timeout, request.lease_timeout) =
            (duration("timeout", self.2)?, duration("lease_timeout", self.3)?);
        Ok(request)
    }
}

fn json(shown: serde_json::Result<String>) -> PyResult<String> {
    shown.map_err(|error| FleetError::Other(error.to_string()).raise())
}

#[pyclass(frozen, name = "ManagerSession", module = "redpoll._native")]
pub(crate) struct PyManagerSession(redpoll::ManagerSession);

#[pymethods]
impl PyManagerSession {
    #[new]
    fn new(py: Python<'_>, endpoint: &HeldEndpoint) -> PyResult<Self> {
        detached(py, || redpoll::ManagerSession::connect(endpoint.0.clone())).map(Self)
    }

    fn summary(&self, py: Python<'_>) -> PyResult<String> {
        json(serde_json::to_string(&detached(py, || self.0.summary())?))
    }

    fn request(&self, py: Python<'_>, lease: LeaseOptions) -> PyResult<PyWorkerSession> {
        let request = lease.into_request()?;
        detached(py, || self.0.request(&request)).map(PyWorkerSession::from)
    }

    fn request_and_run(
        &self,
        py: Python<'_>,
        lease: LeaseOptions,
        retries: u32,
        work: Py<PyAny>,
    ) -> PyResult<Py<PyAny>> {
        let request = lease.into_request()?;
        let attempt = |session| {
            Python::attach(|py| match work.call1(py, (PyWorkerSession::from(session),)) {
                Err(error) if error.is_instance_of::<WorkerLost>(py) => {
                    Err(FleetError::Lost(error.value(py).to_string()))
                }
                other => Ok(other),
            })
        };
        detached(py, || self.0.request_and_run(&request, retries, attempt))?
    }
}

#[pyclass(frozen, name = "Function", module = "redpoll._native")]
pub(crate) struct HeldFunction(RemoteFunction);

#[pyclass(frozen, name = "Module", module = "redpoll._native")]
pub(crate) struct HeldModule(RemoteModule);

/// A lease. It holds `None` once it has been closed.
#[pyclass(frozen, name = "WorkerSession", module = "redpoll._native")]
pub(crate) struct PyWorkerSession(Guarded<Option<redpoll::WorkerSession>>);

impl From<redpoll::WorkerSession> for PyWorkerSession {
    fn from(session: redpoll::WorkerSession) -> Self {
        Self(Guarded::new(Some(session)))
    }
}

impl PyWorkerSession {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut redpoll::WorkerSession) -> Result<T, FleetError> + Send,
    ) -> PyResult<T> {
        let closed = || FleetError::Invalid("the session is closed: its lease has ended".into());
        self.0.with(py, |session| work(session.as_mut().ok_or_else(closed)?))
    }
}

#[pymethods]
impl PyWorkerSession {
    #[new]
    fn new(py: Python<'_>, endpoint: &HeldEndpoint, timeout: Option<f64>) -> PyResult<Self> {
        let timeout = duration("timeout", timeout)?;
        detached(py, || redpoll::WorkerSession::connect(endpoint.0.clone(), timeout))
            .map(Self::from)
    }

    fn profile(&self, py: Python<'_>) -> PyResult<String> {
        json(self.with(py, |session| Ok(serde_json::to_string(session.profile())))?)
    }

    fn check_device(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        self.with(py, |session| session.check_device(name.parse()?))
    }

    fn upload(&self, py: Python<'_>, path: PathBuf, target: Option<&str>) -> PyResult<()> {
        self.with(py, |session| session.upload(path, target))
    }

    fn upload_bytes(&self, py: Python<'_>, content: PyBackedBytes, target: &str) -> PyResult<()> {
        self.with(py, |session| session.upload_data(Data::from_owner(content), target))
    }

    fn download<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
        values::to_python(py, Value::Bytes(self.with(py, |session| session.download(name))?))
    }

    fn download_to(&self, py: Python<'_>, name: &str, to: PathBuf) -> PyResult<()> {
        self.with(py, |session| session.download_to(name, to))
    }

    fn listdir(&self, py: Python<'_>, folder: &str) -> PyResult<Vec<String>> {
        self.with(py, |session| session.listdir(folder))
    }

    fn remove(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        self.with(py, |session| session.remove(name))
    }

    fn load_module(&self, py: Python<'_>, name: &str) -> PyResult<HeldModule> {
        self.with(py, |session| session.load_module(name)).map(HeldModule)
    }

    fn find(
        &self,
        py: Python<'_>,
        name: &str,
        module: Option<&HeldModule>,
    ) -> PyResult<HeldFunction> {
        let found = self.with(py, |session| match module {
            Some(module) => session.get_function_in(module.0, name),
            None => session.get_function(name),
        });
        found.map(HeldFunction)
    }

    fn invoke<'py>(
        &self,
        function: &HeldFunction,
        options: &CallOptions,
        positional: &Bound<'py, PyTuple>,
        named: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, arguments, mut function) =
            (named.py(), arguments(positional, Some(named))?, function.0.clone());
        function.timeout = options.timeout;
        options.result(
            py,
            self.with(py, |session| {
                session.invoke(&function, arguments, options.device, options.timing.as_ref())
            })?,
        )
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.with(py, |session| {
            *session = None;
            Ok::<_, FleetError>(())
        })
    }
}
