//! The rules that hold above every runner: a crash gets one more try, a target that is not there is
//! waited for while it is needed, and a deadline cuts off the rest.

use std::ops::Range;
use std::time::{Duration, Instant};

use redpoll_tensor::Value;
use redpoll_tensor::interrupt::{self, TICK};

use crate::{Call, Error, Outcome, Reply, Session};

/// Makes `calls`, and hands `settle` each one's id, its time, and its result or the cause of its
/// failure, in the order in which they end. The `deadline` runs from when the workers are ready.
///
/// `needed` is how many more calls must succeed, and `settle` gives that number anew.
pub fn gather<E: From<Error>>(
    session: &mut dyn Session,
    calls: Vec<Call>,
    deadline: Option<Duration>,
    mut needed: usize,
    mut settle: impl FnMut(usize, Range<Instant>, Result<Value, String>) -> Result<usize, E>,
) -> Result<(), E> {
    let check = || interrupt::check().map_err(Error::from);
    while !session.ready(&calls, TICK)? {
        check()?;
    }
    let start = Instant::now();
    let mut tally = Tally::new(calls.iter().map(|call| call.id), deadline, start);
    calls.into_iter().try_for_each(|call| session.submit(call))?;
    let cause = loop {
        if tally.open.is_empty() {
            return Ok(());
        }
        let left = tally.left(Instant::now());
        let reply = session.poll(left.min(TICK))?;
        check()?;
        let verdict = reply.map(|Reply { call, outcome, began, at }| {
            (tally.on_reply(call.id, outcome, at), call, began.unwrap_or(start)..at)
        });
        match verdict {
            Some((Verdict::Settled(result), call, time)) => needed = settle(call.id, time, result)?,
            Some((Verdict::Again, call, _)) => session.submit(call)?,
            None if !tally.can_give(needed) && session.is_deserted() => {
                break "its worker is not there".to_owned();
            }
            None if !left.is_zero() => {}
            None | Some((Verdict::Late, ..)) => {
                let seconds = deadline.unwrap_or_default().as_secs_f64();
                let absent = if session.is_deserted() { ": its worker is not there" } else { "" };
                break format!("it missed the deadline of {seconds} s{absent}");
            }
        }
    };
    let time = start..Instant::now();
    session.cancel()?;
    tally.open.into_keys().try_for_each(|id| settle(id, time.clone(), Err(cause.clone())).map(drop))
}

/// The calls that have not ended. It does no I/O, and is told the time.
struct Tally {
    /// Whether each has crashed before.
    open: std::collections::BTreeMap<usize, bool>,
    end: Option<Instant>,
}

#[derive(Debug, PartialEq)]
enum Verdict {
    Settled(Result<Value, String>),
    Again,
    Late,
}

impl Tally {
    fn new(ids: impl Iterator<Item = usize>, deadline: Option<Duration>, now: Instant) -> Self {
        let end = deadline.and_then(|deadline| now.checked_add(deadline));
        Self { open: ids.map(|id| (id, false)).collect(), end }
    }

    /// Whether successes are `needed`, and the open calls could bring them.
    fn can_give(&self, needed: usize) -> bool {
        (1..=self.open.len()).contains(&needed)
    }

    fn left(&self, now: Instant) -> Duration {
        self.end.map_or(Duration::MAX, |end| end.saturating_duration_since(now))
    }

    fn on_reply(&mut self, id: usize, outcome: Outcome, at: Instant) -> Verdict {
        if self.left(at).is_zero() {
            return Verdict::Late;
        }
        let crashed_before = self.open.remove(&id) == Some(true);
        Verdict::Settled(match outcome {
            Outcome::Returned(value) => Ok(value),
            Outcome::Raised(fault) => Err(fault.detail),
            Outcome::Crashed(how) if crashed_before => {
                Err(format!("its process crashed twice: {how}"))
            }
            Outcome::Crashed(_) => {
                self.open.insert(id, true);
                return Verdict::Again;
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Fault;

    #[test]
    fn a_crash_is_forgiven_once_and_an_exception_never() {
        let now = Instant::now();
        let mut tally = Tally::new(0..3, None, now);
        let crash = || Outcome::Crashed("signal 9".into());
        assert_eq!(tally.on_reply(0, crash(), now), Verdict::Again);
        assert_eq!(tally.on_reply(1, crash(), now), Verdict::Again);
        let returned = tally.on_reply(0, Outcome::Returned(Value::Int(7)), now);
        assert_eq!(returned, Verdict::Settled(Ok(Value::Int(7))));
        let twice = Verdict::Settled(Err("its process crashed twice: signal 9".into()));
        assert_eq!(tally.on_reply(1, crash(), now), twice);
        let raised = tally.on_reply(2, Outcome::Raised(Fault::new("KeyError", "no x")), now);
        assert_eq!(raised, Verdict::Settled(Err("no x".into())));
        assert!(tally.open.is_empty());
    }

    #[test]
    fn a_reply_counts_by_when_it_came() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let mut tally = Tally::new(0..2, Some(10 * second), start);
        assert_eq!(tally.left(start + 4 * second), 6 * second);
        let reply = || Outcome::Returned(Value::None);
        assert_eq!(
            tally.on_reply(0, reply(), start + 9 * second),
            Verdict::Settled(Ok(Value::None))
        );
        assert_eq!(tally.on_reply(1, reply(), start + 10 * second), Verdict::Late);
        assert_eq!(tally.open.keys().collect::<Vec<_>>(), [&1]);
    }
}
