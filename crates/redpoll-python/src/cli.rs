//! The `redpoll` command, with Python as its host.

use std::convert::Infallible;
use std::ffi::{OsStr, OsString};

use pyo3::prelude::*;
use pyo3::types::PyString;
use redpoll::cli::{CommandHost, Sampling, ServerInputs, ServerPlan};
use redpoll::{App, UserError};
use redpoll_runner::cluster::Cluster;
use redpoll_tensor::checkpoint::Torch;
use redpoll_worker::child::Program;

use crate::dask::DaskCluster;
use crate::errors::users_code;
use crate::gil::detached;
use crate::{app, files, values};

struct Interpreter;

impl CommandHost for Interpreter {
    fn torch(&self) -> Option<&'static dyn Torch> {
        Some(&files::TorchFiles)
    }

    fn app(&self, path: &OsStr) -> Result<App, UserError> {
        users_code(|py| {
            app::from_python(&py.import("redpoll._loading")?.call_method1("app", (path,))?)
        })
    }

    fn app_and_server(
        &self,
        path: &OsStr,
        ServerInputs { config, rounds, init_seed, flags }: ServerInputs,
    ) -> Result<(App, Option<ServerPlan>), UserError> {
        users_code(|py| {
            let inputs = (path, values::to_python(py, config.into())?, rounds, init_seed, flags);
            let (app, plan): (Bound<'_, PyAny>, Option<Bound<'_, PyAny>>) =
                py.import("redpoll._loading")?.call_method1("app_and_server", inputs)?.extract()?;
            Ok((app::from_python(&app)?, plan.as_ref().map(server_plan).transpose()?))
        })
    }

    fn program(&self, path: Option<&OsStr>) -> Result<Program, UserError> {
        users_code(|py| app::program(py, path))
    }

    fn dask(&self, address: &str) -> Result<Box<dyn Cluster>, UserError> {
        Ok(Box::new(DaskCluster(Python::attach(|py| {
            PyString::new(py, address).into_any().unbind()
        }))))
    }

    fn import(&self, path: &OsStr) -> Result<(), UserError> {
        users_code(|py| py.import("redpoll._loading")?.call_method1("module", (path,)).map(drop))
    }
}

fn server_plan(plan: &Bound<'_, PyAny>) -> PyResult<ServerPlan> {
    let sampling = |name: &str| {
        let found: Option<(f64, usize)> = plan.getattr(name)?.extract()?;
        PyResult::Ok(found.map(|(fraction, least)| Sampling { fraction, least }))
    };
    Ok(ServerPlan {
        strategy: plan.getattr("strategy")?.extract()?,
        train: sampling("train")?,
        evaluate: sampling("evaluate")?,
        rounds: plan.getattr("rounds")?.extract()?,
        timeout: plan.getattr("timeout")?.extract()?,
        dropped: plan.getattr("dropped")?.extract()?,
        privacy: plan.getattr("privacy")?.extract()?,
        plays_rounds: plan.getattr("runs_rounds")?.extract()?,
    })
}

#[pyfunction]
pub(crate) fn cli(py: Python<'_>, arguments: Vec<OsString>) -> PyResult<u8> {
    detached(py, || Ok::<_, Infallible>(redpoll::cli::run(arguments, &Interpreter)))
}
