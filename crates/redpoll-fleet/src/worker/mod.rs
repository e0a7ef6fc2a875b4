//! The worker's side: it stays joined to its manager, and attends one lease after another.

mod audit;
mod final_model;
mod scratch;
mod session;
mod training;

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use redpoll_run::App;
use redpoll_runner::child::Code;
use redpoll_runner::{Executor, Worker, hardware};
use redpoll_store::Address;
use redpoll_sys::notice::{Notices, Notify};
use redpoll_sys::text;
use redpoll_tensor::checkpoint::Files;
use redpoll_tensor::codec::sealed::Format;
use redpoll_tensor::{Data, Value};
use serde_json::json;
use tokio::runtime::Handle;

use crate::access::{Access, Connection};
use crate::runtime::{self, Backoff, pause, random, wait};
use crate::wire::frame::Head;
use crate::wire::{JoinRequest, Profile, check_name};
use crate::{Endpoint, Error, Listen, Manager, Result};
use audit::Audit;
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
        self.serve_code(code, worker, Files::default(), log)
    }

    /// The final model is saved through `files`.
    #[doc(hidden)]
    pub fn serve_code(&self, code: Code, worker: &Worker, files: Files, log: Notify) -> Result<()> {
        check(worker, &files)?;
        match self {
            Self::Join(endpoint) => Serving::start(worker, code, files, log)?.stay_joined(endpoint),
            Self::Listen(listen) => Serving::start(worker, code, files, log)?.listen(listen),
            Self::Store(store) => Ok(worker.serve_store(code, store, log)?),
        }
    }
}

fn check(worker: &Worker, files: &Files) -> Result<()> {
    check_name("a worker's kind", &worker.kind)?;
    if worker.allow_code && (worker.in_process || worker.train_only) {
        let why = "a worker that allows code can neither be train_only nor run in its own process";
        return Err(Error::Invalid(why.into()));
    }
    Ok(worker.save_model.iter().try_for_each(|path| files.check_output(path))?)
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
    files: Files,
    audit: Audit,
    log: Notify,
    notices: Notices,
    /// How it is to stop, when the lease has ended.
    stop: Option<Result<()>>,
}

impl<'a> Serving<'a> {
    fn start(worker: &'a Worker, code: Code, files: Files, log: Notify) -> Result<Self> {
        let executor = Executor::start(worker, code, log.clone())?;
        let profile = Profile {
            name: worker.name.clone(),
            kind: worker.kind.clone(),
            devices: hardware::devices(
                worker.hardware.iter().copied().chain(worker.device.parse()),
            ),
            cores: hardware::cores() as u32,
            memory: hardware::memory(),
            allow_code: worker.allow_code,
            train_only: worker.train_only,
            once: worker.once,
            saves_model: worker.save_model.is_some(),
            ..Profile::default()
        };
        let (runtime, secret) = (runtime::shared()?, secret(worker)?);
        Ok(Self {
            worker,
            executor,
            profile,
            secret,
            runtime,
            files,
            audit: Audit::open(worker.audit.as_deref())?,
            log: log.clone(),
            notices: Notices::new(log),
            stop: None,
        })
    }

    fn listen(&mut self, listen: &Listen) -> Result<()> {
        let dir = &self.worker.dir;
        let manager = Manager::of_one_worker(listen, dir.clone(), Arc::clone(&self.log))?;
        let (address, url) = (manager.address(), text::path(&dir.join("admin.url")));
        let notice = format!("is listening at {address}; its URL is in {url}");
        loop {
            match self.serve(&Access::Local(manager.hub.clone()), &notice) {
                Err(Error::Unreachable(_)) => {}
                other => return other,
            }
        }
    }
    fn profile(&self) -> Profile {
        let functions = if self.worker.train_only { &[] } else { self.executor.functions() };
        let (version, trains) = (self.executor.version().into(), self.executor.trains());
        Profile { version, trains, functions: functions.into(), ..self.profile.clone() }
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
                Err(error) if error.is_passing(has_connected) => format!("{error}; trying again"),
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

    /// Joins, and attends leases until the connection is lost or the worker is to stop.
    fn serve(&mut self, access: &Access, notice: &str) -> Result<()> {
        loop {
            let profile = self.profile();
            self.audit.record(|| json!({"message": "join", "content": profile}))?;
            let request =
                JoinRequest { profile: Some(profile.clone()), secret: self.secret.clone().into() };
            let mut summonses = wait(&self.runtime, access.join(request))?;
            (self.log)(&format!("worker {} {notice}", text::line(&self.worker.name)));
            // It joins anew when its app has changed.
            while profile == self.profile() {
                let dropped = || Error::Unreachable("the manager has dropped this worker".into());
                let next = async { Ok(summonses.next().await.ok_or_else(dropped)??) };
                let (summons, link) = (wait(&self.runtime, next)?, access.attend());
                self.audit.record(|| json!({"message": "welcome", "content": profile}))?;
                for head in [Head::Summons(summons), Head::Welcome(profile.clone())] {
                    // A new link has room for both.
                    let _ = link.out.try_send(head.into());
                }
                Session::new(self, link).serve()?;
                if let Some(stop) = self.stop.take() {
                    return stop;
                }
            }
        }
    }
}
