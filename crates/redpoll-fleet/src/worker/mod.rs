//! The worker's side: where a worker finds its users, and how it serves them.

mod call_watch;
mod holdings;
mod join;
mod receive;
mod scratch;
mod session;
mod state;
mod subject;
mod training;

use std::ffi::OsStr;

use redpoll_store::Address;
use redpoll_sys::notice::Notify;
use redpoll_sys::text;
use redpoll_tensor::checkpoint::Files;
use redpoll_worker::{App, Executor, Worker, WorkerCode};

use crate::access::{Access, Route};
use crate::checks::check_name;
use crate::{Endpoint, Error, Listen, Manager, Result};
use session::LeaseSession;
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
                let (route, notice) =
                    (Route::Dial(endpoint.clone()), format!("has joined {endpoint}"));
                let executor = Executor::start(worker, code, files, log.clone())?;
                serve_leases(FleetWorker::new(worker, executor, (route, notice), log)?)
            }
            Self::Listen(listen) => {
                let executor = Executor::start(worker, code, files, log.clone())?;
                let manager = Manager::of_one_worker(listen, worker.dir.clone(), log.clone())?;
                let (address, url) = (manager.address(), text::path(&worker.dir.join("admin.url")));
                let notice = format!("is listening at {address}; its URL is in {url}");
                let route = Route::Own(Access::Local(manager.hub.clone()));
                serve_leases(FleetWorker::new(worker, executor, (route, notice), log)?)
            }
            Self::Store(store) => Ok(redpoll_runner::serve_store(worker, code, files, store, log)?),
        }
    }
}

/// Serves one lease after another, until the worker is to stop.
fn serve_leases(mut worker: FleetWorker<'_>) -> Result<()> {
    loop {
        let profile = worker.profile();
        let next =
            worker.until_changed(&profile, async |leases| leases.next(&profile, false).await)?;
        if let Some(link) = next {
            LeaseSession::new(&mut worker, link, profile).serve()?;
        }
        if let Some(stop) = worker.stop.take() {
            return stop;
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
