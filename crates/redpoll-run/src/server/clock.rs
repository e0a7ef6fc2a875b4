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
    pub(super) names: &'a [String],
    pub(super) config: &'a Dict,
}

impl SimulatedTime {
    /// Has `clients` start now, and moves on until the last has ended or is cut off. Gives those that
    /// drop out or miss the deadline, with the cause. A dropout is noticed at once.
    pub(super) fn play(
        &mut self,
        plan: &Plan,
        clients: &[usize],
        TimedTry { round, call, failed_tries, names, config }: TimedTry<'_>,
    ) -> Result<Vec<(usize, Fault)>> {
        let Some(hook) = &plan.hooks.app.duration else { return Ok(Vec::new()) };
        let (mut failed, mut longest) = (Vec::new(), 0.0_f64);
        let purpose = format!("{} {call} {failed_tries}", seeds::DURATION);
        for &index in clients {
            let (client, mut context) =
                (&names[index], plan.context(seeds::DURATION, round, config)?);
            (context.client, context.index) = (Some(client.clone()), Some(index));
            context.clients = names.len();
            context.seed = seeds::for_call(plan.settings.seed, round, &purpose, client);
            let seconds = guarded(|| hook(&mut context));
            match (
                seconds.map_err(|it| Error::of_hook(seeds::DURATION, it))?,
                plan.settings.deadline,
            ) {
                (None, _) => failed.push((index, Fault::new("Error", "it dropped out"))),
                (Some(seconds), _) if seconds.is_nan() || seconds < 0.0 => {
                    return Err(refusal(client, seconds, "seconds, 0 or more"));
                }
                (Some(seconds), Some(deadline)) if seconds > deadline.as_secs_f64() => {
                    longest = deadline.as_secs_f64();
                    failed.push((index, Fault::missed(deadline)));
                }
                (Some(seconds), _) if !(self.now + seconds).is_finite() => {
                    return Err(refusal(client, seconds, "a finite time, or a deadline"));
                }
                (Some(seconds), _) => longest = longest.max(seconds),
            }
        }
        self.now += longest;
        Ok(failed)
    }
}

fn refusal(client: &str, seconds: f64, wanted: &str) -> Error {
    let client = text::line(client);
    Error::Invalid(format!(
        "the app's duration gave {seconds:?} for client {client}: give {wanted}, or None to drop out"
    ))
}
