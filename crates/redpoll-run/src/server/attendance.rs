//! Which real workers an asynchronous run has found to be there, and since when the others are away.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

/// How often the run checks which workers are there.
const LOOK: Duration = Duration::from_secs(1);

/// How often the run checks while no call is under way, so as not to miss a worker that connects only
/// briefly.
const IDLE_LOOK: Duration = Duration::from_millis(50);

/// A worker that has been away for longer is not just connecting again.
const LONGEST_ABSENCE: Duration = Duration::from_secs(10);

/// Workers are given by their indices in the roster. In a simulation nobody is ever away.
#[derive(Default)]
pub(super) struct Attendance {
    away_since: BTreeMap<usize, Instant>,
    /// The workers whose absence the user has been told of.
    reported: BTreeSet<usize>,
    looked: Option<Instant>,
}

impl Attendance {
    pub(super) fn has_looked(&self) -> bool {
        self.looked.is_some()
    }

    pub(super) fn is_outdated(&self, is_idle: bool) -> bool {
        self.looked.is_none_or(|at| at.elapsed() > if is_idle { IDLE_LOOK } else { LOOK })
    }

    /// Records which workers are `present`, in a roster of `roster` clients.
    pub(super) fn on_look(&mut self, present: &BTreeSet<usize>, roster: usize) {
        let now = Instant::now();
        let since = |index| (index, self.away_since.get(&index).copied().unwrap_or(now));
        self.away_since = (0..roster).filter(|index| !present.contains(index)).map(since).collect();
        self.reported.retain(|index| !present.contains(index));
        self.looked = Some(now);
    }

    pub(super) fn is_away(&self, index: usize) -> bool {
        self.away_since.contains_key(&index)
    }

    pub(super) fn away(&self) -> impl Iterator<Item = usize> {
        self.away_since.keys().copied()
    }

    /// Whether the worker is away, and not expected back soon.
    pub(super) fn has_left(&self, index: usize) -> bool {
        self.away_since.get(&index).is_some_and(|since| since.elapsed() > LONGEST_ABSENCE)
    }

    /// The workers that have left, and of which the user has yet to be told.
    pub(super) fn take_unreported(&mut self) -> Vec<usize> {
        let left: Vec<_> = self.away().filter(|index| self.has_left(*index)).collect();
        left.into_iter().filter(|index| self.reported.insert(*index)).collect()
    }
}
