//! Trains, and calls functions, on a manager's workers.
//!
//! A run's `session` is driven by its caller's polls. Each call is an `errand`, a task that leases its
//! worker for as long as that takes. The `lookout` keeps the way to the manager open, and sees who is
//! there.

mod ending;
mod errand;
mod functions;
mod lookout;
mod own;
mod session;

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use redpoll_runner::sealed::Sealed;
use redpoll_runner::{Job, Runner, Session};
use redpoll_sys::notice::Notify;

use crate::access::Access;
use crate::{Endpoint, Listen, ManagerSession, Result, runtime};
use lookout::Route;
use own::OwnManager;

pub use functions::Caller;

/// Executes functions on the workers of a fleet. It leases a worker for one call at a time.
#[derive(Clone)]
pub struct FleetRunner {
    manager: Whose,
    session: Arc<OnceLock<ManagerSession>>,
    made: Instant,
}

#[derive(Clone)]
enum Whose {
    Standing(Endpoint),
    Own(Arc<OwnManager>),
}

impl FleetRunner {
    /// The runner for a standing manager, which several runs can share. It connects when it is first used.
    pub fn new(manager: Endpoint) -> Self {
        Self::of(Whose::Standing(manager))
    }

    /// The runner with a manager of its own. That starts when a run is made with it, keeps its files
    /// in the run's folder, `join.url` among them, and serves until the runner and its clones are dropped.
    pub fn listen(listen: Listen) -> Self {
        Self::listen_aloud(listen, Arc::new(|_| ()))
    }

    /// As [`FleetRunner::listen`], and `log` hears who comes and goes.
    #[doc(hidden)]
    pub fn listen_aloud(listen: Listen, log: Notify) -> Self {
        Self::of(Whose::Own(Arc::new(OwnManager::new(listen, log))))
    }

    fn of(manager: Whose) -> Self {
        Self { manager, session: Arc::default(), made: Instant::now() }
    }

    /// Its own manager's address and folder, once that has started.
    #[doc(hidden)]
    pub fn listening(&self) -> Option<(String, PathBuf)> {
        let Whose::Own(own) = &self.manager else { return None };
        own.started().ok().map(|started| (started.manager.address(), started.dir.clone()))
    }

    /// The way to its manager, for those who are not its runs.
    #[doc(hidden)]
    pub fn endpoint(&self) -> Result<Endpoint> {
        match &self.manager {
            Whose::Standing(endpoint) => Ok(endpoint.clone()),
            Whose::Own(own) => own.endpoint(),
        }
    }
}

impl Sealed for FleetRunner {}

impl Runner for FleetRunner {
    fn attach(&self, out: &Path) -> redpoll_runner::Result<()> {
        match &self.manager {
            Whose::Standing(_) => Ok(()),
            Whose::Own(own) => Ok(own.start(out)?),
        }
    }

    fn delivers(&self) -> bool {
        true
    }

    fn start(&self, job: Job<'_>) -> redpoll_runner::Result<Box<dyn Session>> {
        let (route, runtime, place) = match &self.manager {
            Whose::Standing(endpoint) => {
                (Route::Dial(endpoint.clone()), runtime::shared()?, endpoint.to_string())
            }
            Whose::Own(own) => {
                let manager = &own.started()?.manager;
                let route = Route::Own(Access::Local(manager.hub.clone()));
                (route, manager.hub.runtime.clone(), manager.address())
            }
        };
        Ok(Box::new(session::Coordinator::start(job, route, runtime, place, self.made)?))
    }
}
