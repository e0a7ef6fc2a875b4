//! Keeps a worker joined to its manager, and gets it one lease after another.
//!
//! This runs as a task, so it also goes on while the worker trains for a run whose connection has been lost.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use redpoll_sys::notice::Notify;
use redpoll_sys::text;
use redpoll_worker::audit::Audit;
use serde_json::json;
use tokio::runtime::Handle;
use tokio::sync::{Mutex, oneshot};
use tonic::Status;

use crate::access::{Access, Route};
use crate::link::Link;
use crate::runtime::{Backoff, OwnedTask};
use crate::wire::frame::Head;
use crate::wire::{JoinRequest, Summons};
use crate::{Error, Profile, Result};

/// A connection that has lasted this long does not count as a failed try.
const STABLE: Duration = Duration::from_secs(10);

/// The leases that a worker is summoned to.
pub(super) struct Leases {
    line: Arc<Mutex<ManagerLine>>,
    runtime: Handle,
    /// The wait for the next lease, if one is under way, and the profile that it announces.
    pending: Option<(Profile, oneshot::Receiver<Result<Link>>, OwnedTask)>,
}

/// What a worker needs to join.
pub(super) struct Joining {
    pub(super) route: Route,
    pub(super) secret: Vec<u8>,
    /// What the log says after the worker's name, once it has joined.
    pub(super) notice: String,
    pub(super) audit: Audit,
    pub(super) log: Notify,
}

struct ManagerLine {
    joining: Joining,
    /// The way to the manager, and since when it has been open.
    access: Option<(Access, Instant)>,
    /// The profile with which the worker is on the manager's list.
    joined: Option<(Profile, BoxStream<'static, Result<Summons, Status>>)>,
    backoff: Backoff,
    has_connected: bool,
    last_trouble: String,
}

impl Leases {
    pub(super) fn new(joining: Joining, runtime: Handle) -> Self {
        let (access, joined, backoff, has_connected, last_trouble) = Default::default();
        let line = ManagerLine { joining, access, joined, backoff, has_connected, last_trouble };
        Self { line: Arc::new(line.into()), runtime, pending: None }
    }

    /// The worker's end of its next lease, in which it has `profile`. It fails only if the worker can't go
    /// on. If this future is dropped, the wait goes on, and the next call takes it over.
    ///
    /// With `awaits_request`, a lease is given only once its first request has come, or it has ended.
    pub(super) async fn next(&mut self, profile: &Profile, awaits_request: bool) -> Result<Link> {
        self.pending.take_if(|(announced, ..)| announced != profile);
        let (_, outcome, _) = self.pending.get_or_insert_with(|| {
            let ((report, outcome), line, own) =
                (oneshot::channel(), self.line.clone(), profile.clone());
            let task = OwnedTask::spawn(&self.runtime, async move {
                let mut lease = line.lock().await.next_lease(&own).await;
                if let Some(link) = lease.as_mut().ok().filter(|_| awaits_request) {
                    link.inbox.skip_to(|frame| frame.head.is_some()).await;
                }
                let _ = report.send(lease);
            });
            (profile.clone(), outcome, task)
        });
        let lease = outcome.await;
        self.pending = None;
        lease.map_err(|_| Error::Other("the network's thread has ended".into()))?
    }
}

impl ManagerLine {
    /// Connects and joins as often as it takes.
    async fn next_lease(&mut self, profile: &Profile) -> Result<Link> {
        loop {
            let trouble = match self.attend(profile).await {
                Err(error) if error.is_transient(self.has_connected) => {
                    format!("{error}; trying again")
                }
                other => return other,
            };
            self.joined = None;
            if self.access.take().is_some_and(|(_, since)| since.elapsed() > STABLE) {
                self.backoff = Backoff::default();
            }
            if trouble != self.last_trouble {
                (self.joining.log)(&trouble);
                self.last_trouble = trouble;
            }
            tokio::time::sleep(self.backoff.next()).await;
        }
    }

    async fn attend(&mut self, profile: &Profile) -> Result<Link> {
        let Joining { route, secret, notice, audit, log } = &mut self.joining;
        let (access, _) = match &mut self.access {
            Some(open) => open,
            none => none.insert((route.open().await?, Instant::now())),
        };
        self.has_connected = true;
        // The worker joins again when its apps have changed. The old stream stays open until the manager
        // has replaced it, so that the manager never sees the worker leave.
        let outdated = self.joined.take_if(|(announced, _)| announced != profile);
        let (_, summonses) = match &mut self.joined {
            Some(joined) => joined,
            none => {
                self.last_trouble.clear();
                audit.record(|| json!({"message": "join", "content": profile}))?;
                let request =
                    JoinRequest { profile: Some(profile.clone()), secret: secret.clone().into() };
                let summonses = access.join(request).await?;
                if outdated.is_none() {
                    log(&format!("worker {} {notice}", text::line(&profile.name)));
                }
                none.insert((profile.clone(), summonses))
            }
        };
        drop(outdated);
        let dropped = || Error::Unreachable("the manager has dropped this worker".into());
        let summons = summonses.next().await.ok_or_else(dropped)??;
        // A connection that has brought a summons is useful even if it drops often, so the backoff starts
        // again.
        self.backoff = Backoff::default();
        let link = access.attend();
        audit.record(|| json!({"message": "welcome", "content": profile}))?;
        for head in [Head::Summons(summons), Head::Welcome(profile.clone())] {
            // A new link has room for both.
            let _ = link.out.try_send(head.into());
        }
        Ok(link)
    }
}
