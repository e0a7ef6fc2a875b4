//! One round: train, combine, evaluate, commit.

mod commit;
mod draft;
mod evaluate;
mod train;

use std::collections::BTreeMap;
use std::time::Duration;

use redpoll_aggregate::{Metrics, weighted_metrics};
use redpoll_tensor::{Model, interrupt};

pub(crate) use draft::Draft;
pub(crate) use evaluate::evaluate_on_clients;
pub(crate) use train::train;

use crate::client::messages;
use crate::error::describe_failures;
use crate::run::Active;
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
    /// How far the weights of each update lie from those of `model`.
    pub distances: BTreeMap<String, f64>,
    /// How long it took, up to its commit.
    pub seconds: f64,
    warnings: Vec<String>,
    timeline: BTreeMap<String, Vec<Stint>>,
}

/// A call's hook, its start and end in seconds since the round's start, and whether it succeeded.
type Stint = (&'static str, f64, f64, bool);

/// To the microsecond, which keeps the history's lines short.
pub(crate) fn seconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e6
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

/// Plays the round after the run's last. Unless it is committed, the run stays as it was.
pub(crate) fn play(run: &mut Run, active: &mut Active) -> Result<Round> {
    if let Some((interval, age)) = run
        .plan
        .settings
        .interval
        .and_then(|interval| Some((interval, commit::age(&run.checkpoint.line)?)))
    {
        interrupt::sleep(interval.saturating_sub(age))?;
    }
    let saves = run.checkpoint.saves.clone();
    let mut draft = Draft::new(&run.plan, run.round() + 1, run.model.clone(), run.config(), saves);
    if draft.round.number == 1 {
        draft.round.warnings = active.aggregator.combiner().warnings().to_vec();
    }
    train(&mut draft, active.session.as_mut(), &mut active.aggregator)?;
    evaluate::evaluate(&mut draft, active.session.as_mut())?;
    draft.round.seconds = seconds(draft.start.elapsed());
    let (checkpoint, round) = commit::commit(draft, &run.checkpoint, active)?;
    (run.checkpoint, run.model) = (checkpoint, round.model.clone());
    if run.plan.is_open {
        run.plan.names.clone_from(&run.checkpoint.roster);
    }
    active.folder.publish(&run.checkpoint)?;
    Ok(round)
}
