//! Python's runners, for runs and for calls of functions.

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use redpoll::{FleetError, FleetRunner, Listen, LocalRunner, RunError, Runner, StoreRunner};
use redpoll_fleet::Caller;
use redpoll_runner::LocalFunctions;
use redpoll_runner::cluster::ClusterRunner;
use redpoll_worker::child::{Code, Program};

use crate::app;
use crate::dask::DaskCluster;
use crate::errors::Raise;
use crate::functions::{CallOptions, arguments};
use crate::gil::detached;
use crate::sessions::{HeldEndpoint, LeaseOptions};

#[derive(FromPyObject)]
pub(crate) struct GivenLocalRunner {
    workers: Option<usize>,
    threads: usize,
    devices: Option<Vec<String>>,
    processes: usize,
}

impl From<GivenLocalRunner> for LocalRunner {
    fn from(GivenLocalRunner { workers, threads, devices, processes }: GivenLocalRunner) -> Self {
        let runner = Self::default()
            .threads(threads)
            .devices(devices.unwrap_or_default())
            .processes(processes);
        workers.into_iter().fold(runner, Self::workers)
    }
}

#[derive(FromPyObject)]
pub(crate) enum GivenRunner {
    Local(GivenLocalRunner),
    Store {
        url: OsString,
    },
    Fleet {
        #[pyo3(attribute("_fleet"))]
        caller: Py<PyCaller>,
    },
    Dask {
        client: Py<PyAny>,
        threads: usize,
        devices: Option<Vec<String>>,
    },
}

impl GivenRunner {
    pub(crate) fn fleet(&self) -> Option<FleetRunner> {
        let Self::Fleet { caller } = self else { return None };
        if let Caller::Fleet(fleet) = &caller.get().0 { Some(fleet.clone()) } else { None }
    }

    pub(crate) fn into_runner(self) -> Result<Box<dyn Runner>, RunError> {
        Ok(match self {
            Self::Local(local) => Box::new(LocalRunner::from(local)),
            Self::Dask { client, threads, devices } => {
                let (cluster, devices) =
                    (Box::new(DaskCluster(client)), devices.unwrap_or_default());
                Box::new(ClusterRunner { cluster, threads, devices })
            }
            Self::Fleet { .. } => {
                Box::new(self.fleet().ok_or_else(|| RunError::Invalid("that is no fleet".into()))?)
            }
            Self::Store { url } => Box::new(StoreRunner::new(url)?),
        })
    }
}

/// Where a runner's functions execute.
#[pyclass(frozen, name = "Caller", module = "redpoll._native")]
pub(crate) struct PyCaller(Caller);

#[pymethods]
impl PyCaller {
    /// `program` starts a worker process for `app`. Without one, functions run in this process.
    #[staticmethod]
    fn local(
        runner: GivenLocalRunner,
        app: &Bound<'_, PyAny>,
        program: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let program: Option<Program> = program.map(app::read_program).transpose()?;
        let app = app::from_python(app)?;
        let code = program.map_or_else(|| app.code(true), |program| Ok(Code::Program(program)));
        let local =
            code.map_err(Into::into).and_then(|code| LocalFunctions::new(&runner.into(), code));
        Ok(Self(Caller::Local(local.map_err(|error| FleetError::from(error).raise())?)))
    }

    #[staticmethod]
    fn fleet(endpoint: &HeldEndpoint) -> Self {
        Self(Caller::Fleet(FleetRunner::new(endpoint.0.clone())))
    }

    #[staticmethod]
    fn listening(
        address: String,
        advertise: Option<String>,
        certificate: Option<(PathBuf, PathBuf)>,
    ) -> Self {
        let mut listen = Listen::new(address);
        (listen.advertise, listen.certificate) = (advertise, certificate);
        Self(Caller::Fleet(FleetRunner::listen(listen)))
    }

    fn call<'py>(
        &self,
        name: &str,
        lease: LeaseOptions,
        options: &CallOptions,
        positional: &Bound<'py, PyTuple>,
        named: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, request, arguments) =
            (named.py(), lease.into_request()?, arguments(positional, Some(named))?);
        options.result(
            py,
            detached(py, || {
                self.0.invoke(&request, options.invocation(name, arguments), options.device)
            })?,
        )
    }

    fn map<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        lease: LeaseOptions,
        options: &CallOptions,
        inputs: Vec<Bound<'py, PyTuple>>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let request = lease.into_request()?;
        let calls =
            inputs.iter().map(|input| Ok(options.invocation(name, arguments(input, None)?)));
        let calls = calls.collect::<PyResult<_>>()?;
        let answers = detached(py, || self.0.map(&request, calls, options.device))?;
        answers.into_iter().map(|answer| options.result(py, answer)).collect()
    }
}
