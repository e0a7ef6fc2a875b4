//! What the command needs Python for, and what the standalone binary does without it.

use std::ffi::OsStr;

use redpoll_runner::cluster::Cluster;
use redpoll_tensor::checkpoint::Torch;
use redpoll_worker::child::Program;

use super::{Result, ServerInputs, ServerPlan};
use crate::App;

/// What the command needs Python for.
pub trait CommandHost {
    /// The reader and writer of PyTorch's files.
    fn torch(&self) -> Option<&'static dyn Torch>;

    /// The app in the Python file at `path`, which may end in `:NAME`.
    fn app(&self, path: &OsStr) -> Result<App>;

    /// That app for a run's coordinator, and the plan of its `ServerApp` if it is a Flower project.
    #[doc(hidden)]
    fn app_and_server(&self, path: &OsStr, _: ServerInputs) -> Result<(App, Option<ServerPlan>)> {
        Ok((self.app(path)?, None))
    }

    /// How to start a process that loads that app, or none, and serves it.
    fn program(&self, path: Option<&OsStr>) -> Result<Program>;

    /// The Dask cluster whose scheduler has `address`.
    fn dask(&self, address: &str) -> Result<Box<dyn Cluster>>;

    /// Runs the Python file at `path`, for the strategies that it registers.
    fn import(&self, path: &OsStr) -> Result;
}

/// The host of the standalone binary.
pub struct NoPython;

const NEEDS_PYTHON: &str =
    "this binary has no Python: use the `redpoll` command that comes with the Python package";

impl CommandHost for NoPython {
    fn torch(&self) -> Option<&'static dyn Torch> {
        None
    }

    fn app(&self, _: &OsStr) -> Result<App> {
        Err(NEEDS_PYTHON.into())
    }

    fn program(&self, path: Option<&OsStr>) -> Result<Program> {
        if path.is_some() {
            return Err(NEEDS_PYTHON.into());
        }
        Ok(Program { command: vec![std::env::current_exe()?.into()], payload: crate::Value::None })
    }

    fn dask(&self, _: &str) -> Result<Box<dyn Cluster>> {
        Err(NEEDS_PYTHON.into())
    }

    fn import(&self, _: &OsStr) -> Result {
        Err(NEEDS_PYTHON.into())
    }
}
