//! Calls of an app's functions, on whichever worker will do.

use redpoll_runner::LocalFunctions;
use redpoll_tensor::{Device, Value};
use redpoll_worker::functions::{Action, Invocation, spread};

use super::{FleetRunner, ManagerSource};
use crate::{Error, LeaseRequest, ManagerSession, Profile, RemoteFunction, Result, Summary};

/// How often a call is made again after its worker is lost.
const RETRIES: u32 = 2;

/// Where a runner's functions execute. On this machine, a lease's terms mean nothing.
#[allow(missing_docs)]
pub enum Caller {
    Local(LocalFunctions),
    Fleet(FleetRunner),
}

impl Caller {
    /// Has a worker that meets `request` answer `invocation`: on `device`, or else on its own.
    pub fn invoke(
        &self,
        request: &LeaseRequest,
        invocation: Invocation,
        device: Option<Device>,
    ) -> Result<Value> {
        match self {
            Self::Local(local) => Ok(local.invoke(invocation, device)?),
            Self::Fleet(fleet) => fleet.invoke(request, invocation, device),
        }
    }

    /// The answers in order, with as many under way as there are workers.
    pub fn map(
        &self,
        request: &LeaseRequest,
        invocations: Vec<Invocation>,
        device: Option<Device>,
    ) -> Result<Vec<Value>> {
        // A result in memory holds no file open, and no array that the function goes on using.
        let call = |invocation| Ok(self.invoke(request, invocation, device)?.copied()?);
        match self {
            Self::Local(local) if local.is_here() => invocations.into_iter().map(call).collect(),
            Self::Local(local) => spread(invocations, || Ok(local.width()), call),
            Self::Fleet(fleet) => spread(invocations, || fleet.width(request), call),
        }
    }
}

impl FleetRunner {
    fn session(&self) -> Result<&ManagerSession> {
        if let Some(session) = self.session.get() {
            return Ok(session);
        }
        let session = ManagerSession::connect(self.endpoint()?)?;
        Ok(self.session.get_or_init(|| session))
    }

    /// The summary of the runner's manager.
    #[doc(hidden)]
    pub fn summary(&self) -> Result<Summary> {
        match &self.manager {
            ManagerSource::Standing(_) => self.session()?.summary(),
            ManagerSource::Own(own) => Ok(own.started()?.manager.hub.summary()),
        }
    }

    /// How many of the connected workers would meet `request`.
    fn width(&self, request: &LeaseRequest) -> Result<usize> {
        let workers = match self.summary() {
            Err(Error::Unreachable(_)) => Vec::new(),
            summary => summary?.workers,
        };
        let meets = |profile: &Profile| {
            request.kind.as_ref().is_none_or(|key| *key == profile.name || *key == profile.kind)
        };
        Ok(workers.into_iter().filter_map(|worker| worker.profile).filter(meets).count())
    }

    fn invoke(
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
