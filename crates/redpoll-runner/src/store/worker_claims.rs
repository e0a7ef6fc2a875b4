//! Which workers are there, as the coordinator last saw it.

use std::collections::{HashMap, HashSet};

use redpoll_store::{Holder, Id, Result, Space};
use redpoll_sys::notice::Notify;
use redpoll_sys::text;
use redpoll_worker::capabilities;

use super::messages::ClaimDetails;
use crate::{Call, Readiness};

#[derive(Default)]
pub(super) struct WorkerClaims {
    workers: HashMap<String, WorkerClaim>,
    /// The claims of those that are there but can't serve.
    turned_away: HashSet<Id>,
}

struct WorkerClaim {
    since: u64,
    details: ClaimDetails,
}

impl WorkerClaims {
    /// Reads the claims again, for a run that has the details `run` and these `needs`.
    pub(super) fn refresh(
        &mut self,
        workers: &Space,
        run: &ClaimDetails,
        needs: &[&str],
        notify: &Notify,
    ) -> Result<()> {
        let mut found = Self::default();
        for Holder { entry, token, since, details, .. } in Holder::all(workers)? {
            let theirs = ClaimDetails::read(details);
            let lacking = || capabilities::shortfall(needs, &theirs.capabilities);
            let objection = theirs.objection.as_deref().map(text::line);
            if let Some(why) = theirs.mismatch_with(run).or_else(lacking).or(objection) {
                found.turned_away.insert(token);
                if !self.turned_away.contains(&token) {
                    notify(&format!("worker {} is turned away: {why}", text::line(&entry.key)));
                }
            } else {
                found.workers.insert(entry.key, WorkerClaim { since, details: theirs });
            }
        }
        *self = found;
        Ok(())
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.workers.contains_key(name)
    }

    /// Why the worker of `call` can't serve it, if that worker is there.
    pub(super) fn shortfall_for(&self, call: &Call) -> Option<String> {
        let announced = &self.workers.get(&call.target)?.details.capabilities;
        capabilities::shortfall(capabilities::needed_for(call.function), announced)
    }

    /// Whether the worker `name` holds the reply to `call`, and finds no room for it in the store.
    pub(super) fn lacks_room(&self, name: &str, call: Id) -> bool {
        self.workers.get(name).is_some_and(|worker| worker.details.no_room_for == Some(call))
    }

    pub(super) fn readiness(&self, name: &str, coordinator: Id) -> Readiness {
        match self.workers.get(name) {
            Some(worker) if worker.details.prepared_for == Some(coordinator) => Readiness::Ready,
            Some(_) => Readiness::Preparing,
            None => Readiness::Absent,
        }
    }

    /// The first to have joined comes first.
    pub(super) fn names(&self) -> Vec<String> {
        let mut workers: Vec<_> = self.workers.iter().collect();
        workers.sort_by_key(|(name, worker)| (worker.since, text::name_order(name)));
        workers.into_iter().map(|(name, _)| name.clone()).collect()
    }
}
