//! What a fleet's worker keeps from lease to lease.

use std::time::Duration;

use redpoll_sys::notice::{Notices, Notify};
use redpoll_sys::random;
use redpoll_tensor::codec::sealed::Format;
use redpoll_tensor::{Data, Value};
use redpoll_worker::audit::Audit;
use redpoll_worker::{Executor, Worker, capabilities, hardware};
use tokio::runtime::Handle;
use tokio::time::timeout;

use super::holdings::RunHoldings;
use super::join::{Joining, Leases};
use crate::access::Route;
use crate::runtime::wait;
use crate::{Profile, Result, runtime};

const IDENTITY: Format = Format { name: "worker's identity", version: 1 };

pub(super) struct FleetWorker<'a> {
    pub(super) worker: &'a Worker,
    pub(super) executor: Executor,
    /// Its profile, without what the app says of itself.
    pub(super) profile: Profile,
    pub(super) leases: Leases,
    pub(super) holdings: RunHoldings,
    pub(super) runtime: Handle,
    pub(super) audit: Audit,
    pub(super) log: Notify,
    pub(super) notices: Notices,
    /// How it is to stop, when the lease has ended.
    pub(super) stop: Option<Result<()>>,
}

impl<'a> FleetWorker<'a> {
    /// A worker that joins by `route`, and then logs the `notice`.
    pub(super) fn new(
        worker: &'a Worker,
        executor: Executor,
        (route, notice): (Route, String),
        log: Notify,
    ) -> Result<Self> {
        let profile = Profile {
            name: worker.name.clone(),
            kind: worker.kind.clone(),
            devices: hardware::devices(
                worker.hardware.iter().copied().chain(worker.device.parse()),
            ),
            cores: hardware::cores() as u32,
            memory: hardware::memory(),
            allow_code: worker.allow_code,
            train_only: worker.only_trains(),
            once: worker.once,
            saves_model: worker.save_model.is_some(),
            capabilities: capabilities::own(),
            ..Profile::default()
        };
        let (runtime, secret, audit) = (runtime::shared()?, secret(worker)?, Audit::open(worker)?);
        let joining = Joining { route, secret, notice, audit: audit.clone(), log: log.clone() };
        Ok(Self {
            worker,
            executor,
            profile,
            leases: Leases::new(joining, runtime.clone()),
            holdings: RunHoldings::default(),
            runtime,
            audit,
            log: log.clone(),
            notices: Notices::new(log),
            stop: None,
        })
    }

    pub(super) fn profile(&self) -> Profile {
        let functions =
            if self.worker.only_trains() { Vec::new() } else { self.executor.functions() };
        let profile =
            Profile { version: self.executor.version(), functions, ..self.profile.clone() };
        profile.with_apps(self.executor.served())
    }

    /// Gives what `next` gives, or `None` if the worker's profile first ceases to be `announced`. A site's
    /// staff can approve and revoke apps at any time.
    pub(super) fn until_changed<T>(
        &mut self,
        announced: &Profile,
        mut next: impl AsyncFnMut(&mut Leases) -> Result<T>,
    ) -> Result<Option<T>> {
        const LOOK: Duration = Duration::from_secs(1);
        if self.worker.apps.is_none() {
            return wait(&self.runtime, next(&mut self.leases)).map(Some);
        }
        loop {
            match wait(&self.runtime, async { Ok(timeout(LOOK, next(&mut self.leases)).await) })? {
                Ok(result) => return result.map(Some),
                Err(_) => self.executor.unload_revoked(),
            }
            if self.profile() != *announced {
                return Ok(None);
            }
        }
    }
}

/// The secret that proves to a manager that this is the device that first had the worker's name.
fn secret(worker: &Worker) -> Result<Vec<u8>> {
    let path = worker.dir.join("identity");
    if !path.exists() {
        let secret = Value::Bytes(random::bytes::<32>()?.to_vec().into());
        IDENTITY.save_private(Value::dict([("secret", secret)]), &path)?;
    }
    Ok(IDENTITY.open(&path)?.take::<Data>("secret")?.to_vec()?)
}
