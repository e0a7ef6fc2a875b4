//! Which workers are there, as the coordinator last saw it.

use std::collections::{HashMap, HashSet};

use redpoll_store::{Holder, Id, Result, Space};
use redpoll_tensor::text;

use super::board::Badge;
use crate::Notify;

#[derive(Default)]
pub(super) struct Presence {
    workers: HashMap<String, Present>,
    /// The claims of those that are there but can't serve.
    turned_away: HashSet<Id>,
}

struct Present {
    since: u64,
    prepared_for: Option<Id>,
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
                found
                    .workers
                    .insert(entry.key, Present { since, prepared_for: theirs.prepared_for });
            }
        }
        *self = found;
        Ok(())
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.workers.contains_key(name)
    }

    /// Words for a notice, in which a misspelt name stands out.
    pub(super) fn describe(&self) -> String {
        let mut names: Vec<_> = self.workers.keys().collect();
        names.sort_unstable();
        if names.is_empty() {
            String::new()
        } else {
            format!(" (joined: {})", text::first_of(&names, 10))
        }
    }

    pub(super) fn is_prepared(&self, name: &str, coordinator: Id) -> bool {
        self.workers.get(name).is_some_and(|worker| worker.prepared_for == Some(coordinator))
    }

    /// Up to `count` names: those `known` from before, and then the first to have joined.
    pub(super) fn roster(&self, count: usize, known: &[String]) -> Vec<String> {
        let old: HashSet<_> = known.iter().collect();
        let mut new: Vec<_> = self.workers.iter().filter(|(name, _)| !old.contains(name)).collect();
        new.sort_by_key(|(name, worker)| (worker.since, name.len(), *name));
        let names = known.iter().chain(new.into_iter().map(|(name, _)| name));
        let mut roster: Vec<_> = names.take(count).cloned().collect();
        roster.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
        roster
    }
}
