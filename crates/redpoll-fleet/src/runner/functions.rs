//! Calls of an app's functions, on whichever worker will do.

use redpoll_runner::functions::{Action, Invocation};
use redpoll_tensor::{Device, Value};

use super::{FleetRunner, Whose};
use crate::{Error, LeaseRequest, ManagerSession, Profile, RemoteFunction, Result, Summary};

/// How often a call is made again after its worker is lost.
const RETRIES: u32 = 2;

#[doc(hidden)]
impl FleetRunner {
    fn session(&self) -> Result<&ManagerSession> {
        if let Some(session) = self.session.get() {
            return Ok(session);
        }
        let session = ManagerSession::connect(self.endpoint()?)?;
        Ok(self.session.get_or_init(|| session))
    }

    /// That of its manager.
    pub fn summary(&self) -> Result<Summary> {
        match &self.manager {
            Whose::Standing(_) => self.session()?.summary(),
            Whose::Own(own) => Ok(own.started()?.manager.hub.summary()),
        }
    }

    /// How many of the connected workers would meet `request`.
    pub fn width(&self, request: &LeaseRequest) -> Result<usize> {
        let workers = match self.summary() {
            Err(Error::Unreachable(_)) => Vec::new(),
            summary => summary?.workers,
        };
        let meets = |profile: &Profile| {
            request.wanted.as_ref().is_none_or(|key| *key == profile.name || *key == profile.kind)
        };
        Ok(workers.into_iter().filter_map(|worker| worker.profile).filter(meets).count())
    }

    /// Has a worker that meets `request` answer `invocation`.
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
