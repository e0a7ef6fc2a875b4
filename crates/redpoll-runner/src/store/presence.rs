//! Which workers are there, as the coordinator last saw it.

use std::collections::{HashMap, HashSet};

use redpoll_store::{Holder, Id, Result, Space};
use redpoll_sys::notice::Notify;
use redpoll_sys::text;

use super::board::Badge;
use crate::roll::Stage;

#[derive(Default)]
pub(super) struct Presence {
    workers: HashMap<String, Present>,
    /// The claims of those that are there but can't serve.
    turned_away: HashSet<Id>,
}

struct Present {
    since: u64,
    badge: Badge,
}

impl Presence {
    /// Looks again, for a run with this `badge`.
    pub(super) fn survey(&mut self, workers: &Space, badge: &Badge, notify: &Notify) -> Result<()> {
        let mut found = Self::default();
        for Holder { entry, token, since, details, .. } in Holder::all(workers)? {
            let theirs = Badge::from_value(details);
            if let Some(why) = theirs.mismatch_with(badge) {
                found.turned_away.insert(token);
                if !self.turned_away.contains(&token) {
                    notify(&format!("worker {} is turned away: {why}", text::line(&entry.key)));
                }
            } else {
                found.workers.insert(entry.key, Present { since, badge: theirs });
            }
        }
        *self = found;
        Ok(())
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.workers.contains_key(name)
    }

    /// Whether the worker `name` holds the reply to `call`, and finds no room for it in the store.
    pub(super) fn lacks_room(&self, name: &str, call: Id) -> bool {
        self.workers.get(name).is_some_and(|worker| worker.badge.no_room_for == Some(call))
    }

    pub(super) fn stage(&self, name: &str, coordinator: Id) -> Stage {
        match self.workers.get(name) {
            Some(worker) if worker.badge.prepared_for == Some(coordinator) => Stage::Ready,
            Some(_) => Stage::Preparing,
            None => Stage::Absent,
        }
    }

    /// The first to have joined comes first.
    pub(super) fn names(&self) -> Vec<String> {
        let mut workers: Vec<_> = self.workers.iter().collect();
        workers.sort_by_key(|(name, worker)| (worker.since, text::name_order(name)));
        workers.into_iter().map(|(name, _)| name.clone()).collect()
    }
}
