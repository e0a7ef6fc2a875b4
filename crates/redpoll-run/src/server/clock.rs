//! Moves a simulation's clock by what the app's `duration` says. Nobody sleeps.

use redpoll_sys::text;
use redpoll_tensor::Dict;
use redpoll_worker::client::guarded;
use redpoll_worker::{Fault, seeds};

use crate::plan::Plan;
use crate::simulated_time::SimulatedTime;
use crate::{Error, Result};

/// One try at a `train`, which its durations' seeds depend on.
pub(super) struct TimedTry<'a> {
    pub(super) round: u64,
    pub(super) call: u64,
    pub(super) failed_tries: u64,
    pub(super) config: &'a Dict,
}

impl SimulatedTime {
    /// Has `clients` start now, and moves on until the last has ended or is cut off. Gives those that
    /// drop out or miss the deadline, with the cause.
    pub(super) fn play(
        &mut self,
        plan: &Plan,
        clients: &[usize],
        timed: &TimedTry<'_>,
    ) -> Result<Vec<(usize, Fault)>> {
        let (mut failed, mut last_end) = (Vec::new(), self.now);
        for &index in clients.iter().filter(|_| plan.has_simulated_clock()) {
            let (end, fault) = self.end_of(plan, index, timed)?;
            last_end = last_end.max(end);
            failed.extend(fault.map(|fault| (index, fault)));
        }
        self.now = last_end;
        Ok(failed)
    }

    /// When the client at `index` ends if it starts now, and why it then fails, if it does. A dropout is
    /// noticed at once. Without a `duration`, a call takes from 0.5 to 1.5 s, by its seed.
    pub(super) fn end_of(
        &self,
        plan: &Plan,
        index: usize,
        timed: &TimedTry<'_>,
    ) -> Result<(f64, Option<Fault>)> {
        let (TimedTry { round, call, failed_tries, config }, client) = (timed, &plan.names[index]);
        let purpose = format!("{} {call} {failed_tries}", seeds::DURATION);
        let seed = seeds::for_call(plan.settings.seed, *round, &purpose, client);
        let Some(hook) = &plan.hooks.app.duration else {
            return Ok((self.now + 0.5 + f64::from(seed) / f64::from(u32::MAX), None));
        };
        let mut context = plan.context(seeds::DURATION, *round, config)?;
        (context.client, context.index) = (Some(client.clone()), Some(index));
        (context.clients, context.seed) = (plan.names.len(), seed);
        let seconds =
            guarded(|| hook(&mut context)).map_err(|it| Error::of_hook(seeds::DURATION, it))?;
        match (seconds, plan.settings.deadline) {
            (None, _) => Ok((self.now, Some(Fault::new("Error", "it dropped out")))),
            (Some(seconds), _) if seconds.is_nan() || seconds < 0.0 => {
                Err(refusal(client, seconds, "seconds, 0 or more"))
            }
            (Some(seconds), Some(deadline)) if seconds > deadline.as_secs_f64() => {
                Ok((self.now + deadline.as_secs_f64(), Some(Fault::missed(deadline))))
            }
            (Some(seconds), _) if !(self.now + seconds).is_finite() => {
                Err(refusal(client, seconds, "a finite time, or a deadline"))
            }
            (Some(seconds), _) => Ok((self.now + seconds, None)),
        }
    }
}

fn refusal(client: &str, seconds: f64, wanted: &str) -> Error {
    let client = text::line(client);
    Error::Invalid(format!(
        "the app's duration gave {seconds:?} for client {client}: give {wanted}, or None to drop out"
    ))
}
