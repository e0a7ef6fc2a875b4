//! Python's runners, for runs and for calls of functions.

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use redpoll::{App, FleetError, FleetRunner, Listen, LocalRunner, RunError, Settings, StoreRunner};
use redpoll_fleet::Caller as Place;
use redpoll_runner::LocalFunctions;
use redpoll_runner::cluster::ClusterRunner;
use redpoll_worker::child::{Code, Program};

use crate::app;
use crate::dask::Dask;
use crate::errors::Raise;
use crate::functions::{Manner, arguments};
use crate::gil::detached;
use crate::sessions::{HeldEndpoint, Terms};

#[derive(FromPyObject)]
pub(crate) struct Local {
    workers: Option<usize>,
    threads: usize,
    devices: Option<Vec<String>>,
}

impl From<Local> for LocalRunner {
    fn from(Local { workers, threads, devices }: Local) -> Self {
        let runner = Self::default().threads(threads).devices(devices.unwrap_or_default());
        workers.into_iter().fold(runner, Self::workers)
    }
}

#[derive(FromPyObject)]
pub(crate) enum GivenRunner {
    Local(Local),
    Store {
        url: OsString,
    },
    Fleet {
        #[pyo3(attribute("_fleet"))]
        caller: Py<Caller>,
    },
    Dask {
        client: Py<PyAny>,
        threads: usize,
        devices: Option<Vec<String>>,
    },
}

impl GivenRunner {
    pub(crate) fn run(self, app: App, settings: Settings) -> Result<redpoll::Run, RunError> {
        match self {
            Self::Local(local) => redpoll::Run::new(app, settings, LocalRunner::from(local)),
            Self::Dask { client, threads, devices } => {
                let (cluster, devices) = (Box::new(Dask(client)), devices.unwrap_or_default());
                redpoll::Run::new(app, settings, ClusterRunner { cluster, threads, devices })
            }
            Self::Fleet { caller } => match &caller.get().0 {
                Place::Fleet(fleet) => redpoll::Run::new(app, settings, fleet.clone()),
                Place::Local(_) => Err(RunError::Invalid("that is no fleet".into())),
            },
            Self::Store { url } => redpoll::Run::new(app, settings, StoreRunner::new(url)?),
        }
    }
}

/// Where a runner's functions execute.
#[pyclass(frozen, module = "redpoll._native")]
pub(crate) struct Caller(Place);

#[pymethods]
impl Caller {
    /// `program` starts a worker for `app`, unless the runner has none.
    #[staticmethod]
    fn local(
        runner: Local,
        app: &Bound<'_, PyAny>,
        program: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let program: Option<Program> = program.map(app::read_program).transpose()?;
        let app = app::from_python(app)?;
        let code = program.map_or_else(|| app.code(true), |program| Ok(Code::Program(program)));
        let local =
            code.map_err(Into::into).and_then(|code| LocalFunctions::new(&runner.into(), code));
        Ok(Self(Place::Local(local.map_err(|error| FleetError::from(error).raise())?)))
    }

    #[staticmethod]
    fn fleet(endpoint: &HeldEndpoint) -> Self {
        Self(Place::Fleet(FleetRunner::new(endpoint.0.clone())))
    }

    #[staticmethod]
    fn listening(
        address: String,
        advertise: Option<String>,
        certificate: Option<(PathBuf, PathBuf)>,
    ) -> Self {
        let mut listen = Listen::new(address);
        (listen.advertise, listen.certificate) = (advertise, certificate);
        Self(Place::Fleet(FleetRunner::listen(listen)))
    }

    fn call<'py>(
        &self,
        name: &str,
        terms: Terms,
        manner: &Manner,
        positional: &Bound<'py, PyTuple>,
        named: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, request, arguments) =
            (named.py(), terms.into_request()?, arguments(positional, Some(named))?);
        manner.result(
            py,
            detached(py, || {
                self.0.invoke(&request, manner.invocation(name, arguments), manner.device)
            })?,
        )
    }

    fn map<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        terms: Terms,
        manner: &Manner,
        inputs: Vec<Bound<'py, PyTuple>>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let request = terms.into_request()?;
        let calls = inputs.iter().map(|input| Ok(manner.invocation(name, arguments(input, None)?)));
        let calls = calls.collect::<PyResult<_>>()?;
        let answers = detached(py, || self.0.map(&request, calls, manner.device))?;
        answers.into_iter().map(|answer| manner.result(py, answer)).collect()
    }
}
