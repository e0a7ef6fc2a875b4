//! What a run last saw of its manager and the workers there.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use redpoll_worker::apps::Obstacle;

use crate::Profile;
use crate::access::Access;

/// How often a new view is taken, unless one is asked for.
pub(super) const VIEW_INTERVAL: Duration = Duration::from_secs(2);
/// The time that workers get to find a manager that has come up: longer than their longest pause.
pub(super) const HEAD_START: Duration = Duration::from_secs(5);
pub(super) struct FleetView {
    /// The way to the manager and since when it has been open, if it is.
    pub(super) access: Option<(Access, Instant)>,
    /// When the manager was asked for this view.
    pub(super) taken: Instant,
    pub(super) workers: HashMap<String, SeenWorker>,
    /// When the manager was last reached again, after it had been lost or had stalled.
    pub(super) reopened: Option<Instant>,
}

pub(super) struct SeenWorker {
    pub(super) profile: Profile,
    /// Why it can't serve the run, as far as its profile tells.
    pub(super) obstacle: Option<Obstacle>,
    /// When another user was last seen to have leased it.
    pub(super) leased_by_another: Option<Instant>,
    pub(super) seconds: f64,
    pub(super) address: String,
}

impl SeenWorker {
    pub(super) fn fits(&self) -> bool {
        self.obstacle.is_none()
    }

    pub(super) fn is_unapproved(&self) -> bool {
        matches!(self.obstacle, Some(Obstacle::Unapproved(_)))
    }
}

impl FleetView {
    pub(super) fn of_nothing() -> Self {
        Self { access: None, taken: Instant::now(), workers: HashMap::new(), reopened: None }
    }

    /// Until when the manager was out of reach, for the run or for workers on their way back to it.
    pub(super) fn outage_until(&self) -> Option<Instant> {
        let is_away = self.access.is_none() || self.taken.elapsed() > 2 * VIEW_INTERVAL;
        let back = if is_away { Some(Instant::now()) } else { self.reopened };
        back.map(|at| at + HEAD_START)
    }

    /// Until when another user may have had the worker `name`.
    pub(super) fn leased_until(&self, name: &str) -> Option<Instant> {
        self.workers.get(name)?.leased_by_another.map(|seen| seen + VIEW_INTERVAL)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.workers.get(name).is_some_and(|seen| seen.fits())
    }

    /// Whether workers that are not in the view are away, and not just on their way back to the manager.
    pub(super) fn is_settled(&self) -> bool {
        self.access.as_ref().is_some_and(|(_, since)| self.taken > *since + HEAD_START)
    }

    /// The names of the workers that fit, the first to have joined first.
    pub(super) fn names(&self) -> Vec<String> {
        let mut workers: Vec<_> = self.workers.iter().filter(|(_, seen)| seen.fits()).collect();
        workers.sort_by(|a, b| b.1.seconds.total_cmp(&a.1.seconds));
        workers.into_iter().map(|(name, _)| name.clone()).collect()
    }
}
