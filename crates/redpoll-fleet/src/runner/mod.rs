//! Trains, and calls functions, on a manager's workers.
//!
//! A run's `session` is driven by its caller's polls. Each call is a `pending_call`: a task that leases its
//! worker for as long as the call takes, and whose `transfer` resumes after a lost connection. The
//! `manager_watch` keeps the connection to the manager open, and gives a `view` of its workers.

mod embedded_manager;
mod finish;
mod functions;
mod manager_watch;
mod pending_call;
mod raw_reply;
mod session;
mod shared;
mod shared_body;
mod transfer;
mod view;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use redpoll_runner::sealed::Sealed;
use redpoll_runner::{Job, Runner, Session};
use redpoll_sys::notice::Notify;

use crate::access::{Access, Route};
use crate::{Endpoint, Listen, ManagerSession, Result, runtime};
use embedded_manager::EmbeddedManager;

pub use functions::Caller;

/// Executes functions on the workers of a fleet. It leases a worker for one call at a time.
#[derive(Clone)]
pub struct FleetRunner {
    manager: ManagerSource,
    session: Arc<OnceLock<ManagerSession>>,
    made: Instant,
}

#[derive(Clone)]
enum ManagerSource {
    Standing(Endpoint),
    Own(Arc<EmbeddedManager>),
}

impl FleetRunner {
    /// The runner for a standing manager, which several runs can share. It connects when it is first used.
    pub fn new(manager: Endpoint) -> Self {
        Self::of(ManagerSource::Standing(manager))
    }

    /// The runner with a manager of its own. That starts when a run is made with it, keeps its files
    /// in the run's folder, `join.url` among them, and serves until the runner and its clones are dropped.
    pub fn listen(listen: Listen) -> Self {
        Self::listen_with_log(listen, Arc::new(|_| ()))
    }

    /// As [`FleetRunner::listen`], and `log` gets a line for each worker that joins or leaves.
    #[doc(hidden)]
    pub fn listen_with_log(listen: Listen, log: Notify) -> Self {
        Self::of(ManagerSource::Own(Arc::new(EmbeddedManager::new(listen, log))))
    }

    fn of(manager: ManagerSource) -> Self {
        Self { manager, session: Arc::default(), made: Instant::now() }
    }

    /// Its own manager's address and folder, once that has started.
    #[doc(hidden)]
    pub fn listening(&self) -> Option<(String, PathBuf)> {
        let ManagerSource::Own(own) = &self.manager else { return None };
        own.started().ok().map(|started| (started.manager.address(), started.dir.clone()))
    }

    /// The endpoint of the runner's manager, for users other than the runner's own runs.
    #[doc(hidden)]
    pub fn endpoint(&self) -> Result<Endpoint> {
        match &self.manager {
            ManagerSource::Standing(endpoint) => Ok(endpoint.clone()),
            ManagerSource::Own(own) => own.endpoint(),
        }
    }
}

impl Sealed for FleetRunner {}

impl Runner for FleetRunner {
    fn attach(&self, out: &Path) -> redpoll_runner::Result<()> {
        match &self.manager {
            ManagerSource::Standing(_) => Ok(()),
            ManagerSource::Own(own) => Ok(own.start(out)?),
        }
    }

    fn delivers(&self) -> bool {
        true
    }

    fn start(&self, job: Job) -> redpoll_runner::Result<Box<dyn Session>> {
        let (route, runtime, address) = match &self.manager {
            ManagerSource::Standing(endpoint) => {
                (Route::Dial(endpoint.clone()), runtime::shared()?, endpoint.to_string())
            }
            ManagerSource::Own(own) => {
                let manager = &own.started()?.manager;
                let route = Route::Own(Access::Local(manager.hub.clone()));
                (route, manager.hub.runtime.clone(), manager.address())
            }
        };
        Ok(Box::new(session::FleetSession::start(job, route, runtime, address, self.made)?))
    }
}
