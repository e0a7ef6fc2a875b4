//! The loaded copies of a worker's app. Each serves one run, since `setup` is seeded by the run.
//!
//! A new run takes the place of the last, whose coordinator may be dead. Only when runs turn out to
//! take turns does each keep a copy.

use std::collections::VecDeque;
use std::time::Instant;

use super::Engagement;
use crate::child::Supervised;

const MAX_COPIES: usize = 4;

pub(super) struct Loaded {
    pub(super) app: Supervised,
    pub(super) loaded: Instant,
    /// The run and the coordinator whose opening it has heard.
    pub(super) serves: Option<(String, String)>,
}

impl Loaded {
    pub(super) fn of(app: Supervised) -> Self {
        Self { app, loaded: Instant::now(), serves: None }
    }

    pub(super) fn follows(&self, coordinator: &str) -> bool {
        self.serves.as_ref().is_some_and(|(_, own)| own == coordinator)
    }

    fn is_of_another(&self, run: &str) -> bool {
        self.serves.as_ref().is_some_and(|(own, _)| own != run)
    }
}

pub(super) struct Apps {
    pub(super) current: Loaded,
    /// The one that was used last is at the end.
    parked: VecDeque<Loaded>,
    /// How many may be parked.
    room: usize,
    /// The last few coordinators that have lost their copy to another.
    displaced: VecDeque<String>,
}

impl Apps {
    pub(super) fn new(app: Supervised) -> Self {
        Self {
            current: Loaded::of(app),
            parked: VecDeque::new(),
            room: 0,
            displaced: VecDeque::new(),
        }
    }

    pub(super) fn follows(&self, coordinator: &str) -> bool {
        self.parked.iter().chain([&self.current]).any(|copy| copy.follows(coordinator))
    }

    /// Makes the current copy that of `run`, or one that no other run needs.
    pub(super) fn switch_to(&mut self, run: &Engagement) {
        if self.current.follows(&run.coordinator) {
            return;
        }
        let own = self.parked.iter().position(|copy| !copy.is_of_another(&run.id));
        let own = own.and_then(|place| self.parked.remove(place));
        if own.is_none() && !self.current.is_of_another(&run.id) {
            return;
        }
        if let Some(place) = self.displaced.iter().position(|other| *other == run.coordinator) {
            self.displaced.remove(place);
            self.room = (self.room + 1).min(MAX_COPIES - 1);
        }
        let next = own.unwrap_or_else(|| Loaded::of(self.current.app.another()));
        let last = std::mem::replace(&mut self.current, next);
        self.parked.extend(last.serves.is_some().then_some(last));
        for copy in self.parked.drain(..self.parked.len().saturating_sub(self.room)) {
            self.displaced.extend(copy.serves.map(|(_, coordinator)| coordinator));
        }
        self.displaced.drain(..self.displaced.len().saturating_sub(4 * MAX_COPIES));
    }

    /// Frees what an ended run holds.
    pub(super) fn end(&mut self, coordinator: &str) {
        self.parked.retain(|copy| !copy.follows(coordinator));
        if self.current.follows(coordinator) {
            let next = self.parked.pop_back();
            self.current = next.unwrap_or_else(|| Loaded::of(self.current.app.another()));
        }
        self.room = self.parked.len();
    }
}
