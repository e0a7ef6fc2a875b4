//! Which workers are there, as the coordinator last saw it.

use std::collections::{BTreeMap, HashMap};

use redpoll_store::{Holder, Id, Result, Space};
use redpoll_sys::notice::Notify;
use redpoll_sys::text;
use redpoll_worker::apps::Obstacle;
use redpoll_worker::capabilities;

use super::messages::ClaimDetails;
use crate::{Call, Readiness};

#[derive(Default)]
pub(super) struct WorkerClaims {
    workers: HashMap<String, WorkerClaim>,
    /// Why workers can't serve, with their claims. One that is turned away may have left since.
    turned_away: BTreeMap<String, (Id, Obstacle)>,
}

struct WorkerClaim {
    since: u64,
    details: ClaimDetails,
}

impl WorkerClaims {
    /// Reads the claims again, for a run that has this token, these details and these `needs`.
    pub(super) fn refresh(
        &mut self,
        workers: &Space,
        (coordinator, run): (Id, &ClaimDetails),
        needs: &[&str],
        notify: &Notify,
    ) -> Result<()> {
        let holders = Holder::all(workers)?;
        let is_there = |name: &String| holders.iter().any(|holder| holder.entry.key == *name);
        self.turned_away
            .retain(|name, (_, why)| !matches!(why, Obstacle::Unapproved(_)) || is_there(name));
        self.workers.clear();
        for Holder { entry, token, since, details, .. } in holders {
            let theirs = ClaimDetails::read(details);
            let lacking =
                || capabilities::shortfall(needs, &theirs.capabilities).map(Obstacle::Terms);
            let obstacle = theirs.objection_to(coordinator).or_else(|| theirs.mismatch_with(run));
            if let Some(why) = obstacle.or_else(lacking) {
                let notice = why.notice(&entry.key);
                if self.turned_away.insert(entry.key, (token, why.clone())) != Some((token, why)) {
                    notify(&notice);
                }
            } else {
                self.turned_away.remove(&entry.key);
                self.workers.insert(entry.key, WorkerClaim { since, details: theirs });
            }
        }
        Ok(())
    }

    pub(super) fn obstacles(&self) -> BTreeMap<String, Obstacle> {
        self.turned_away.iter().map(|(name, (_, why))| (name.clone(), why.clone())).collect()
    }

    pub(super) fn obstacle(&self, name: &str) -> Option<Obstacle> {
        self.turned_away.get(name).map(|(_, why)| why.clone())
    }

    pub(super) fn saves_model(&self, name: &str) -> bool {
        self.workers.get(name).is_some_and(|worker| worker.details.saves_model)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.workers.contains_key(name)
    }

    pub(super) fn has_capability(&self, name: &str, capability: &str) -> bool {
        self.workers
            .get(name)
            .is_some_and(|it| it.details.capabilities.iter().any(|own| own == capability))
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
