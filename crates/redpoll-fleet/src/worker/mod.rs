//! The worker's side: it stays joined to its manager, and attends one lease after another.

mod scratch;
mod session;

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use redpoll_run::App;
use redpoll_runner::child::Code;
use redpoll_runner::{Executor, Notify, Worker, hardware};
use redpoll_tensor::codec::sealed::Format;
use redpoll_tensor::{Data, Value, text};
use tokio::runtime::Handle;

use crate::access::{Access, Connection};
use crate::runtime::{self, Backoff, pause, random, wait};
use crate::wire::frame::Head;
use crate::wire::{JoinRequest, Profile, check_name};
use crate::{Endpoint, Error, Listen, Manager, Result};
use session::Session;

const IDENTITY: Format = Format { name: "worker's identity", version: 1 };
/// A connection that has lasted this long was no failed try.
const STABLE: Duration = Duration::from_secs(10);

/// How a worker and its users find each other.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Venue {
    /// It dials a manager, and again whenever the connection is lost.
    Join(Endpoint),
    /// It listens, and writes `admin.url` in its folder.
    Listen(Listen),
}

impl Venue {
    /// Serves `app` as `redpoll worker` does, until it is turned away, and logs to standard error.
    /// Call [`App::serve_if_worker`] first.
    pub fn serve(&self, app: &App, worker: &Worker) -> Result<()> {
        serve(worker, app.code(worker.in_process)?, self, redpoll_run::to_standard_error())
    }

    #[doc(hidden)]
    pub fn serve_code(&self, code: Code, worker: &Worker, log: Notify) -> Result<()> {
        serve(worker, code, self, log)
    }
}

fn serve(worker: &Worker, code: Code, venue: &Venue, log: Notify) -> Result<()> {
    check_name("a worker's kind", &worker.kind)?;
    if worker.allow_code && worker.in_process {
        return Err(Error::Invalid(
            "a worker that allows code can't run it in its own process".into(),
        ));
    }
    let executor = Executor::start(worker, code, log.clone())?;
    let profile = Profile {
        name: worker.name.clone(),
        kind: worker.kind.clone(),
        devices: hardware::devices(worker.devices.iter().copied().chain(worker.device.parse())),
        cores: hardware::cores() as u32,
        memory: hardware::memory(),
        allow_code: worker.allow_code,
        ..Profile::default()
    };
    let (runtime, secret) = (runtime::shared()?, secret(worker)?);
    let mut serving = Serving { worker, executor, profile, secret, runtime, log: log.clone() };
    match venue {
        Venue::Join(endpoint) => serving.stay_joined(endpoint),
        Venue::Listen(listen) => {
            let manager = Manager::of_one_worker(listen, worker.dir.clone(), Arc::clone(&log))?;
            let (address, url) = (manager.address(), text::path(&worker.dir.join("admin.url")));
            let notice = format!("is listening at {address}; its URL is in {url}");
            loop {
                match serving.serve(&Access::Local(manager.hub.clone()), &notice) {
                    Err(Error::Unreachable(_)) => {}
                    other => return other,
                }
            }
        }
    }
}

/// What proves that this is the device that first had its name.
fn secret(worker: &Worker) -> Result<Vec<u8>> {
    let path = worker.dir.join("identity");
    if !path.exists() {
        let secret = Value::Bytes(random::<32>()?.to_vec().into());
        IDENTITY.save_private(Value::dict([("secret", secret)]), &path)?;
    }
    Ok(IDENTITY.open(&path)?.take::<Data>("secret")?.to_vec()?)
}

struct Serving<'a> {
    worker: &'a Worker,
    executor: Executor,
    /// But for what the app says of itself.
    profile: Profile,
    secret: Vec<u8>,
    runtime: Handle,
    log: Notify,
}

impl Serving<'_> {
    fn profile(&self) -> Profile {
        let (version, functions) =
            (self.executor.version().into(), self.executor.functions().into());
        Profile { version, functions, ..self.profile.clone() }
    }

    fn stay_joined(&mut self, endpoint: &Endpoint) -> Result<()> {
        let (mut backoff, mut last_notice, mut has_connected) =
            (Backoff::default(), String::new(), false);
        loop {
            let start = Instant::now();
            let served = wait(&self.runtime, Connection::open(endpoint)).and_then(|connection| {
                (has_connected, last_notice) = (true, String::new());
                self.serve(&Access::Remote(connection), &format!("has joined {endpoint}"))
            });
            let notice = match served {
                Err(error @ (Error::Unreachable(_) | Error::Other(_))) => {
                    format!("{error}; trying again")
                }
                // As when a network's login page stands in the way for a while.
                Err(error @ Error::Untrusted(_)) if has_connected => {
                    format!("{error} Trying again")
                }
                other => return other,
            };
            if last_notice.is_empty() && start.elapsed() > STABLE {
                backoff = Backoff::default();
            }
            if notice != last_notice {
                (self.log)(&notice);
                last_notice = notice;
            }
            pause(&self.runtime, backoff.next())?;
        }
    }

    /// Joins, and attends leases until the connection is lost.
    fn serve(&mut self, access: &Access, notice: &str) -> Result<()> {
        let request =
            JoinRequest { profile: Some(self.profile()), secret: self.secret.clone().into() };
        let mut summonses = wait(&self.runtime, access.join(request))?;
        (self.log)(&format!("worker {} {notice}", text::line(&self.worker.name)));
        loop {
            let dropped = || Error::Unreachable("the manager has dropped this worker".into());
            let summons =
                wait(&self.runtime, async { Ok(summonses.next().await.ok_or_else(dropped)??) })?;
            let link = access.attend();
            for head in [Head::Summons(summons), Head::Welcome(self.profile())] {
                // A new link has room for both.
                let _ = link.out.try_send(head.into());
            }
            Session::new(self, link).serve()?;
        }
    }
}
