//! The rules that hold above every runner: a crash gets one more try, a target that is not there is
//! waited for while it is needed, and a deadline cuts off the rest.
//!
//! A target answers only for its own time. The deadline does not run while the caller, the store or
//! the manager holds a call up, and a simulation gives each call the whole deadline from its start.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use redpoll_sys::interrupt::{self, TICK};
use redpoll_tensor::Value;

use crate::{Call, Error, Fault, Outcome, Reply, Session};

/// One look for replies counts against the deadline with at most this time. If it takes longer, the
/// caller was suspended or overloaded, and replies may have been waiting for it.
pub(crate) const LONGEST_LOOK: Duration = Duration::from_secs(1);

/// Makes `calls`, and hands `settle` each one's id, its time, and its result or its failure, in the
/// order in which they end. The `deadline` runs from when the workers are ready.
///
/// `needed` is how many more calls must succeed, and `settle` gives that number anew.
pub fn gather<E: From<Error>>(
    session: &mut dyn Session,
    calls: Vec<Call>,
    deadline: Option<Duration>,
    mut needed: usize,
    mut settle: impl FnMut(usize, Range<Instant>, Result<Value, Fault>) -> Result<usize, E>,
) -> Result<(), E> {
    let check = || interrupt::check().map_err(Error::from);
    while !session.ready(&calls, TICK)? {
        check()?;
    }
    let (start, simulates) = (Instant::now(), session.simulates());
    let targets = calls.iter().map(|call| (call.id, call.target.clone()));
    let mut tally = Tally::new(targets, deadline.filter(|_| !simulates), start);
    calls.into_iter().try_for_each(|call| session.submit(call))?;
    let mut looked = start;
    let cause = loop {
        if tally.open.is_empty() {
            return Ok(());
        }
        let left = tally.left(Instant::now());
        let reply = session.poll(left.min(TICK))?;
        check()?;
        let now = Instant::now();
        tally.postpone((now - std::mem::replace(&mut looked, now)).saturating_sub(LONGEST_LOOK));
        match reply {
            Some(Reply { outcome: Outcome::Raised(fault), .. })
                if simulates && fault.disk_error.is_some() =>
            {
                return Err(Error::Disk(fault).into());
            }
            Some(Reply { call, outcome, began, at }) => {
                match tally.on_reply(call.id, outcome, at, session.held_up_until(&call.target)) {
                    Some(result) => needed = settle(call.id, began.unwrap_or(start)..at, result)?,
                    None => session.submit(call)?,
                }
            }
            None if !tally.can_give(needed) && session.is_deserted() => {
                break "its worker is not there".to_owned();
            }
            None if left.is_zero() && tally.is_over(now, |name| session.held_up_until(name)) => {
                let absent = if session.is_deserted() { ": its worker is not there" } else { "" };
                break format!("{}{absent}", Fault::missed(tally.deadline));
            }
            None => {}
        }
    };
    let time = start..Instant::now();
    session.cancel()?;
    let mut cut_off = |id| settle(id, time.clone(), Err(Fault::new("Error", &cause))).map(drop);
    tally.open.into_keys().try_for_each(&mut cut_off)
}

/// The calls that have not ended. It does no I/O, and is told the time.
struct Tally {
    /// Each one's target, and whether it has crashed before.
    open: BTreeMap<usize, (String, bool)>,
    deadline: Duration,
    /// When the deadline begins for a call that has not been held up.
    start: Instant,
    /// When it begins for the call that is known to have been held up longest.
    latest_start: Instant,
}

impl Tally {
    fn new(
        calls: impl Iterator<Item = (usize, String)>,
        deadline: Option<Duration>,
        now: Instant,
    ) -> Self {
        let open = calls.map(|(id, target)| (id, (target, false))).collect();
        Self { open, deadline: deadline.unwrap_or(Duration::MAX), start: now, latest_start: now }
    }

    /// Whether successes are `needed`, and the open calls could bring them.
    fn can_give(&self, needed: usize) -> bool {
        (1..=self.open.len()).contains(&needed)
    }

    fn left(&self, now: Instant) -> Duration {
        self.deadline.saturating_sub(now.saturating_duration_since(self.latest_start))
    }

    fn postpone(&mut self, by: Duration) {
        (self.start, self.latest_start) = (self.start + by, self.latest_start + by);
    }

    /// Whether every open call has had its whole deadline since it was last held up.
    fn is_over(&mut self, now: Instant, held_up_until: impl Fn(&str) -> Option<Instant>) -> bool {
        let starts = self.open.values().filter_map(|(target, _)| held_up_until(target));
        self.latest_start = starts.fold(self.start, Instant::max);
        self.left(now).is_zero()
    }

    /// The call's result, or `None` if it is to be made again.
    fn on_reply(
        &mut self,
        id: usize,
        outcome: Outcome,
        at: Instant,
        held_up_until: Option<Instant>,
    ) -> Option<Result<Value, Fault>> {
        let (target, crashed_before) = self.open.remove(&id).unwrap_or_default();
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
        self.open.insert(id, (target, true));
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn tally_of(count: usize, deadline: Option<Duration>, now: Instant) -> Tally {
        Tally::new((0..count).map(|id| (id, id.to_string())), deadline, now)
    }

    fn shown(verdict: Option<Result<Value, Fault>>) -> String {
        verdict.map_or("again".into(), |result| result.map_or_else(|f| f.detail, |_| "ok".into()))
    }

    #[test]
    fn a_crash_or_a_lack_of_memory_is_forgiven_once_and_an_exception_never() {
        let now = Instant::now();
        let mut tally = tally_of(4, None, now);
        let mut reply = |id, outcome| shown(tally.on_reply(id, outcome, now, None));
        let crash = || Outcome::Crashed("signal 9".into());
        let raised = |kind| Outcome::Raised(Fault::new(kind, "no x"));
        assert_eq!([reply(0, crash()), reply(1, crash())], ["again"; 2]);
        assert_eq!(reply(0, Outcome::Returned(Value::Int(7))), "ok");
        assert_eq!(reply(1, crash()), "its process crashed twice: signal 9");
        assert_eq!(reply(2, raised("KeyError")), "no x");
        assert_eq!([(); 2].map(|()| reply(3, raised("MemoryError"))), ["again", "no x"]);
        assert!(tally.open.is_empty());
    }

    #[test]
    fn a_reply_counts_by_when_it_came() {
        let start = Instant::now();
        let mut tally = tally_of(3, Some(10 * SECOND), start);
        assert_eq!(tally.left(start + 4 * SECOND), 6 * SECOND);
        let mut reply = |id, seconds, held_up| {
            let outcome = Outcome::Returned(Value::None);
            shown(tally.on_reply(id, outcome, start + seconds * SECOND, held_up))
        };
        assert_eq!(reply(0, 9, None), "ok");
        assert_eq!(reply(1, 10, None), "it missed the deadline of 10 s");
        assert_eq!(reply(2, 14, Some(start + 5 * SECOND)), "ok");
    }

    #[test]
    fn the_deadline_waits_for_a_call_that_was_held_up() {
        let start = Instant::now();
        let mut tally = tally_of(2, Some(10 * SECOND), start);
        let held_up = |target: &str| (target == "1").then_some(start + 7 * SECOND);
        assert!(!tally.is_over(start + 10 * SECOND, held_up));
        assert_eq!(tally.left(start + 10 * SECOND), 7 * SECOND);
        assert!(tally.is_over(start + 17 * SECOND, held_up));
        tally.postpone(20 * SECOND);
        assert!(!tally.is_over(start + 29 * SECOND, held_up));
    }
}
