//! The worker's side: where a worker finds its users, and how it serves them.

mod join;
mod scratch;
mod session;
mod state;
mod subject;
mod training;

use std::ffi::OsStr;

use redpoll_store::Address;
use redpoll_sys::notice::Notify;
use redpoll_tensor::checkpoint::Files;
use redpoll_worker::{App, Worker, WorkerCode};

use crate::checks::check_name;
use crate::{Endpoint, Error, Listen, Result};
use state::FleetWorker;

/// How a worker and its users find each other.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Venue {
    /// It dials a manager, and again whenever the connection is lost.
    Join(Endpoint),
    /// It listens, and writes `admin.url` in its folder.
    Listen(Listen),
    /// What [`Venue::store`] makes.
    #[doc(hidden)]
    Store(Address),
}

impl Venue {
    /// It trains for the runs that use `store`: a directory, a URL, or a file that holds a URL.
    pub fn store(store: impl AsRef<OsStr>) -> Result<Self> {
        Ok(Self::Store(Address::parse(store).map_err(redpoll_runner::Error::from)?))
    }

    /// Serves `app` as `redpoll worker` does, until it is turned away, and logs to standard error.
    /// Call [`App::serve_if_worker`] first.
    pub fn serve(&self, app: &App, worker: &Worker) -> Result<()> {
        let (code, log) = (app.code(worker.in_process)?, redpoll_sys::notice::to_standard_error());
        self.serve_code(code.into(), worker, Files::default(), log)
    }

    /// The final model is saved through `files`.
    #[doc(hidden)]
    pub fn serve_code(
        &self,
        code: WorkerCode,
        worker: &Worker,
        files: Files,
        log: Notify,
    ) -> Result<()> {
        check(worker)?;
        match self {
            Self::Join(endpoint) => {
                FleetWorker::start(worker, code, files, log)?.stay_joined(endpoint)
            }
            Self::Listen(listen) => FleetWorker::start(worker, code, files, log)?.listen(listen),
            Self::Store(store) => Ok(redpoll_runner::serve_store(worker, code, files, store, log)?),
        }
    }
}

fn check(worker: &Worker) -> Result<()> {
    check_name("a worker's kind", &worker.kind)?;
    if worker.allow_code && (worker.in_process || worker.only_trains()) {
        let why = "a worker that allows code can neither be train_only, nor have privacy terms, a policy or --apps, nor run in its own process";
        return Err(Error::Invalid(why.into()));
    }
    if worker.in_process && worker.has_privacy_terms() {
        let why = "a worker enforces its privacy terms outside the app's process, so it can't be in_process";
        return Err(Error::Invalid(why.into()));
    }
    Ok(())
}
