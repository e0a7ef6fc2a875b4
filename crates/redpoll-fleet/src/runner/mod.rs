//! Runs functions on a manager's workers.

use std::sync::{Arc, OnceLock};

use redpoll_runner::functions::{Action, Invocation};
use redpoll_tensor::{Device, Value};

use crate::{Endpoint, LeaseRequest, ManagerSession, RemoteFunction, Result};

/// How often a call is made again after its worker is lost.
const RETRIES: u32 = 2;

/// Executes functions on the workers of a fleet. It leases a worker for one call at a time.
#[derive(Clone)]
pub struct FleetRunner {
    endpoint: Endpoint,
    session: Arc<OnceLock<ManagerSession>>,
}

impl FleetRunner {
    /// The runner for a standing manager. It connects when it is first used.
    pub fn new(manager: Endpoint) -> Self {
        Self { endpoint: manager, session: Arc::default() }
    }

    fn session(&self) -> Result<&ManagerSession> {
        if let Some(session) = self.session.get() {
            return Ok(session);
        }
        let session = ManagerSession::connect(self.endpoint.clone())?;
        Ok(self.session.get_or_init(|| session))
    }

    /// How many of the connected workers would meet `request`.
    #[doc(hidden)]
    pub fn width(&self, request: &LeaseRequest) -> Result<usize> {
        let workers = match self.session()?.summary() {
            Err(crate::Error::Unreachable(_)) => Vec::new(),
            summary => summary?.workers,
        };
        let profiles = workers.into_iter().filter_map(|worker| worker.profile);
        let meets =
            |key: &String, profile: &crate::Profile| *key == profile.name || *key == profile.kind;
        Ok(profiles
            .filter(|profile| request.wanted.as_ref().is_none_or(|key| meets(key, profile)))
            .count())
    }

    /// Has a worker that meets `request` answer `invocation`.
    #[doc(hidden)]
    pub fn invoke(
        &self,
        request: &LeaseRequest,
        invocation: Invocation,
        device: Option<Device>,
    ) -> Result<Value> {
        let function = RemoteFunction::new(&invocation.name, invocation.timeout)?;
        let timing =
            if let Action::Time(timing) = &invocation.action { Some(timing) } else { None };
        self.session()?.request_and_run(request, RETRIES, |mut worker| {
            worker.invoke(&function, invocation.arguments.clone(), device, timing)
        })
    }
}
