//! One round: train, combine, evaluate, commit.

mod commit;
mod evaluate;
mod train;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use redpoll_aggregate::{Metrics, weighted_metrics};
use redpoll_runner::{Call, Session, Shared, gather};
use redpoll_tensor::{Dict, Model};

use crate::client::messages::{self, Answer, Orders, Task};
use crate::error::describe_failures;
use crate::run::{Active, Plan};
use crate::{Result, Run, Score};

/// Whose failure it is when `test` fails.
pub(crate) const COORDINATOR: &str = "coordinator";

/// A committed round.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Round {
    /// Its number, from 1.
    pub number: u64,
    /// The model that it made.
    pub model: Model,
    /// `train.loss`, `evaluate.accuracy`, `test.accuracy` and so on. Clients' are weighted by samples.
    pub metrics: Metrics,
    /// Those whose updates were combined, in the roster's order.
    pub clients: Vec<String>,
    /// The samples of those updates together.
    pub samples: u64,
    /// Each client's own metrics, under the same names.
    pub client_metrics: BTreeMap<String, Metrics>,
    /// The cause for each client that failed, and for `coordinator` if `test` did.
    pub failures: BTreeMap<String, String>,
    /// How long it took, up to its commit.
    pub duration: Duration,
    warnings: Vec<String>,
}

impl Round {
    /// What the user should hear about the round, its failures included.
    #[doc(hidden)]
    pub fn warnings(&self) -> Vec<String> {
        let failures =
            format!("round {} went on despite:{}", self.number, describe_failures(&self.failures));
        self.warnings
            .iter()
            .cloned()
            .chain((!self.failures.is_empty()).then_some(failures))
            .collect()
    }

    fn add_failure(&mut self, who: &str, cause: String) {
        let causes = self.failures.entry(who.to_owned()).or_default();
        *causes += if causes.is_empty() { "" } else { "\n" };
        *causes += &cause;
    }

    /// Adds the scores of one phase, by their clients' places in `names`.
    fn add_scores(&mut self, phase: Phase, names: &[String], scores: &BTreeMap<usize, Score>) {
        let named = |metrics: Metrics| {
            metrics.into_iter().map(|(name, x)| (format!("{}.{name}", phase.name()), x))
        };
        let reports = scores.values().map(|score| (score.samples, &score.metrics));
        self.metrics.extend(named(weighted_metrics(reports)));
        for (place, score) in scores {
            self.client_metrics
                .entry(names[*place].clone())
                .or_default()
                .extend(named(score.metrics.clone()));
        }
    }
}

/// A part of a round in which clients are called.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Phase {
    Train,
    Evaluate,
}

impl Phase {
    /// The hook that it calls.
    pub fn name(self) -> &'static str {
        match self {
            Self::Train => messages::TRAIN,
            Self::Evaluate => messages::EVALUATE,
        }
    }
}

/// How far a phase has come: `done` of its `calls` have ended.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Progress {
    pub phase: Phase,
    pub done: usize,
    pub calls: usize,
}

/// A round under way.
struct Draft<'a> {
    plan: &'a Plan,
    config: &'a Dict,
    /// How many saves of each client's state are accepted, this round's included.
    saves: BTreeMap<String, u64>,
    round: Round,
}

impl Draft<'_> {
    fn orders(&self) -> Shared {
        let (round, model) = (self.round.number, self.round.model.clone());
        Arc::new(Orders { round, model, config: self.plan.with_strategy(self.config) }.into_value())
    }

    /// Calls the clients at `places`, and hands `settle` each one's answer or the cause of its failure.
    /// Clients that are not there are waited for while successes are `needed`, as `settle` counts them.
    fn ask(
        &self,
        session: &mut dyn Session,
        phase: Phase,
        places: &[usize],
        needed: usize,
        mut settle: impl FnMut(usize, Result<Answer, String>) -> Result<usize>,
    ) -> Result<()> {
        let shared = self.orders();
        let calls = places.iter().map(|&index| {
            let target = self.plan.names[index].clone();
            let task = Task { index, saves: self.saves.get(&target).copied().unwrap_or(0) };
            Call {
                id: index,
                target,
                function: phase.name(),
                argument: task.into_value(),
                shared: shared.clone(),
            }
        });
        let mut progress = Progress { phase, done: 0, calls: places.len() };
        (self.plan.on_progress)(progress);
        gather(session, calls.collect(), self.plan.settings.deadline, needed, |place, result| {
            progress.done += 1;
            (self.plan.on_progress)(progress);
            settle(
                place,
                result
                    .and_then(|value| Answer::from_value(value).map_err(|error| error.to_string())),
            )
        })
    }
}

/// Plays the round after the run's last. Unless it is committed, the run stays as it was.
pub(crate) fn play(run: &mut Run, active: &mut Active) -> Result<Round> {
    let start = Instant::now();
    let mut round = Round { number: run.round() + 1, model: run.model.clone(), ..Round::default() };
    if round.number == 1 {
        round.warnings = active.aggregator.combiner().warnings().to_vec();
    }
    let mut draft =
        Draft { plan: &run.plan, config: run.config(), saves: run.checkpoint.saves.clone(), round };
    train::train(&mut draft, active)?;
    evaluate::evaluate(&mut draft, active.session.as_mut())?;
    draft.round.duration = start.elapsed();
    let (checkpoint, round) = commit::commit(draft, &run.checkpoint, active)?;
    (run.checkpoint, run.model) = (checkpoint, round.model.clone());
    active.folder.publish(&run.checkpoint)?;
    Ok(round)
}
