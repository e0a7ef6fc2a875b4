//! The loaded copies of a worker's app. Each serves one run, since `setup` is seeded by the run.
//!
//! A new run replaces the last, whose coordinator may be dead. Only when runs turn out to take
//! turns does each keep a copy.

use std::collections::VecDeque;
use std::time::Instant;

use redpoll_tensor::Value;

use crate::RunInfo;
use crate::apps::AppIdentity;
use crate::child::Supervisor;

const MAX_COPIES: usize = 4;

pub(super) struct AppCopy {
    pub(super) app: Supervisor,
    pub(super) loaded: Instant,
    /// The run and the coordinator whose opening it has heard.
    pub(super) serves: Option<(String, String)>,
    /// The opening that the copy was prepared with. A call's hash covers the call's own opening, so the two
    /// must be the same.
    pub(super) opening: Value,
    /// The app's identity when this copy was loaded. Another copy may have been loaded from other files since.
    pub(super) identity: AppIdentity,
    /// Whether the worker's record of the run has this copy.
    pub(super) is_recorded: bool,
}

impl AppCopy {
    pub(super) fn of(app: Supervisor) -> Self {
        let (serves, opening, identity, is_recorded) = Default::default();
        Self { app, loaded: Instant::now(), serves, opening, identity, is_recorded }
    }

    pub(super) fn follows(&self, coordinator: &str) -> bool {
        self.serves.as_ref().is_some_and(|(_, own)| own == coordinator)
    }

    pub(super) fn is_of_another(&self, run: &str) -> bool {
        self.serves.as_ref().is_some_and(|(own, _)| own != run)
    }
}

pub(super) struct AppCopies {
    pub(super) current: AppCopy,
    /// The copies of other runs. The one that was used last is at the end.
    parked: VecDeque<AppCopy>,
    /// How many may be parked.
    most_parked: usize,
    /// The last few coordinators that have lost their copy to another.
    displaced: VecDeque<String>,
}

impl AppCopies {
    pub(super) fn new(app: Supervisor) -> Self {
        Self {
            current: AppCopy::of(app),
            parked: VecDeque::new(),
            most_parked: 0,
            displaced: VecDeque::new(),
        }
    }

    pub(super) fn follows(&self, coordinator: &str) -> bool {
        self.parked.iter().chain([&self.current]).any(|copy| copy.follows(coordinator))
    }

    /// Makes the current copy that of `run`, or one that no other run needs.
    pub(super) fn switch_to(&mut self, run: &RunInfo) {
        if self.current.follows(&run.coordinator) {
            return;
        }
        let own = self.parked.iter().position(|copy| !copy.is_of_another(&run.id));
        let own = own.and_then(|index| self.parked.remove(index));
        if own.is_none() && !self.current.is_of_another(&run.id) {
            return;
        }
        if let Some(index) = self.displaced.iter().position(|other| *other == run.coordinator) {
            self.displaced.remove(index);
            self.most_parked = (self.most_parked + 1).min(MAX_COPIES - 1);
        }
        let next = own.unwrap_or_else(|| AppCopy::of(self.current.app.another()));
        let last = std::mem::replace(&mut self.current, next);
        self.parked.extend(last.serves.is_some().then_some(last));
        for copy in self.parked.drain(..self.parked.len().saturating_sub(self.most_parked)) {
            self.displaced.extend(copy.serves.map(|(_, coordinator)| coordinator));
        }
        self.displaced.drain(..self.displaced.len().saturating_sub(4 * MAX_COPIES));
    }

    /// Frees what an ended run holds.
    pub(super) fn end(&mut self, coordinator: &str) {
        self.parked.retain(|copy| !copy.follows(coordinator));
        if self.current.follows(coordinator) {
            let next = self.parked.pop_back();
            self.current = next.unwrap_or_else(|| AppCopy::of(self.current.app.another()));
        }
        self.most_parked = self.parked.len();
    }
}
