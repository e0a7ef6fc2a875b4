//! The calls of one try that have not ended: their deadline, and the one more try that a crash gets.
//!
//! A client answers only for its own time. The deadline does not run while the coordinator, the store
//! or the manager holds a call up.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use redpoll_runner::LONGEST_POLL;
use redpoll_tensor::Value;
use redpoll_worker::{Fault, Outcome};

pub(crate) struct OpenCalls {
    /// By the client's index: whether its call has crashed before.
    pub(super) open: BTreeMap<usize, bool>,
    pub(crate) deadline: Duration,
    /// When the deadline begins for a call that has not been held up.
    start: Instant,
    /// When it begins for the call that is known to have been held up longest.
    latest_start: Instant,
    last_poll: Instant,
}

impl OpenCalls {
    pub(crate) fn new(clients: &[usize], deadline: Option<Duration>, now: Instant) -> Self {
        let open = clients.iter().map(|index| (*index, false)).collect();
        let deadline = deadline.unwrap_or(Duration::MAX);
        Self { open, deadline, start: now, latest_start: now, last_poll: now }
    }

    pub(crate) fn time_left(&self, now: Instant) -> Duration {
        self.deadline.saturating_sub(now.saturating_duration_since(self.latest_start))
    }

    /// Postpones the deadline by the time in which the coordinator was not looking for replies.
    pub(crate) fn on_poll(&mut self, now: Instant) {
        let pause =
            (now - std::mem::replace(&mut self.last_poll, now)).saturating_sub(LONGEST_POLL);
        (self.start, self.latest_start) = (self.start + pause, self.latest_start + pause);
    }

    /// Whether every open call has had its whole deadline since it was last held up.
    pub(crate) fn is_over(
        &mut self,
        now: Instant,
        held_up_until: impl Fn(usize) -> Option<Instant>,
    ) -> bool {
        let starts = self.open.keys().filter_map(|index| held_up_until(*index));
        self.latest_start = starts.fold(self.start, Instant::max);
        self.time_left(now).is_zero()
    }

    /// The result of the call that ended `at` that time, or `None` if it is to be made again.
    pub(crate) fn on_reply(
        &mut self,
        client: usize,
        outcome: Outcome,
        at: Instant,
        held_up_until: Option<Instant>,
    ) -> Option<Result<Value, Fault>> {
        let crashed_before = self.open.remove(&client).unwrap_or_default();
        let start = held_up_until.map_or(self.start, |until| until.max(self.start));
        match outcome {
            _ if at.saturating_duration_since(start) >= self.deadline => {
                return Some(Err(Fault::missed(self.deadline)));
            }
            Outcome::Returned(value) => return Some(Ok(value)),
            // Earlier calls may have used up the memory, so this one gets a new process.
            Outcome::Raised(fault) if fault.is_out_of_memory() && !crashed_before => {}
            Outcome::Raised(fault) => return Some(Err(fault)),
            Outcome::Crashed(how) if crashed_before => {
                return Some(Err(Fault::crashed_twice(&how)));
            }
            Outcome::Crashed(_) => {}
        }
        self.open.insert(client, true);
        None
    }
}
