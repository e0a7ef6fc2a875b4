//! Keeps a worker joined to its manager, and has it attend one lease after another.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use redpoll_sys::text;
use serde_json::json;

use super::session::LeaseSession;
use super::state::FleetWorker;
use crate::access::{Access, Connection};
use crate::runtime::{Backoff, pause, wait};
use crate::wire::JoinRequest;
use crate::wire::frame::Head;
use crate::{Endpoint, Error, Listen, Manager, Result};

/// A connection that has lasted this long does not count as a failed try.
const STABLE: Duration = Duration::from_secs(10);

impl FleetWorker<'_> {
    pub(super) fn listen(&mut self, listen: &Listen) -> Result<()> {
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

    pub(super) fn stay_joined(&mut self, endpoint: &Endpoint) -> Result<()> {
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
            self.executor.unload_revoked();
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
            // The worker joins anew when its apps have changed.
            while profile == self.profile() {
                let dropped = || Error::Unreachable("the manager has dropped this worker".into());
                let next = async || Ok(summonses.next().await.ok_or_else(dropped)??);
                let Some(summons) = self.until_changed(&profile, next)? else { break };
                let link = access.attend();
                self.audit.record(|| json!({"message": "welcome", "content": profile}))?;
                for head in [Head::Summons(summons), Head::Welcome(profile.clone())] {
                    // A new link has room for both.
                    let _ = link.out.try_send(head.into());
                }
                LeaseSession::new(self, link).serve(&profile)?;
                if let Some(stop) = self.stop.take() {
                    return stop;
                }
            }
        }
    }
}
