//! How long a simulation's processes take to start, and when one of them is overdue.

use std::time::{Duration, Instant};

/// Until one process has started, there is nothing to compare with.
const FIRST: Duration = Duration::from_secs(60);
const MARGIN: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(crate) struct StartTimes {
    slowest: Option<Duration>,
}

impl StartTimes {
    /// A process that began at `since` is ready now.
    pub(crate) fn add(&mut self, since: Instant) {
        self.slowest = self.slowest.max(Some(since.elapsed()));
    }

    /// Whether a process that began at `since` should have been ready by now.
    pub(crate) fn is_overdue(&self, since: Instant) -> bool {
        since.elapsed() > self.slowest.map_or(FIRST, |slowest| 2 * slowest + MARGIN)
    }
}

/// What to say of `process`, which is overdue.
pub(crate) fn overdue_notice(process: &str, since: Instant, others_work: bool) -> String {
    let seconds = since.elapsed().as_secs();
    let meanwhile = if others_work { "the others go on" } else { "the run is waiting for it" };
    format!("{process} has not got through the app's setup after {seconds} s; {meanwhile}")
}
