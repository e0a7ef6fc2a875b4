//! One round: train, combine, evaluate, commit.

mod best;
mod commit;
mod draft;
mod evaluate;
mod train;

use std::collections::BTreeMap;
use std::time::Duration;

use redpoll_aggregate::{Metrics, metrics, weighted_metrics};
use redpoll_sys::notice::Notices;
use redpoll_sys::{interrupt, text};
use redpoll_tensor::Model;

use crate::client::messages;
use crate::error::describe_failures;
use crate::plan::Plan;
use crate::run::Active;
use crate::saves::Slots;
use crate::{Result, Run, Score};

pub(crate) use draft::Draft;
pub(crate) use evaluate::evaluate_on_clients;
pub(crate) use train::train;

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
    /// `train.loss`, `evaluate.accuracy`, `test.accuracy` and so on. Clients' are weighted by samples,
    /// without those that are NaN or infinite.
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
    /// The clients that `reset_state` has given an empty state.
    pub(crate) reset: Vec<String>,
    /// Why the clients' scores don't speak for the roster, if too few have evaluated.
    pub(crate) evaluation_shortfall: Option<String>,
    /// The clients whose metrics were left out, by the hook and the reason.
    skipped: BTreeMap<(&'static str, String), Vec<String>>,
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

    /// Adds the warnings about state that was reset and metrics that were left out. A metric that is
    /// skipped in every round is mentioned once.
    pub(crate) fn add_warnings(&mut self, plan: &Plan) {
        const MOST: usize = 5;
        let number = self.number;
        if !self.reset.is_empty() {
            let clients = clients_named(&self.reset);
            self.warnings.push(format!(
                "round {number}: reset_state has emptied the ctx.state of {clients}"
            ));
        }
        let skipped = std::mem::take(&mut self.skipped).into_iter();
        let skipped = skipped.filter(|((hook, why), _)| plan.is_new(&format!("{hook} {why}")));
        for ((hook, why), mut clients) in skipped.take(MOST) {
            clients.sort_by(|a, b| text::name_order(a).cmp(&text::name_order(b)));
            clients.dedup();
            let whose =
                if clients.is_empty() { "the coordinator".into() } else { clients_named(&clients) };
            self.warnings.push(format!(
                "round {number}: metrics from the {hook} of {whose} are left out: {why}"
            ));
        }
        let mut not_finite = BTreeMap::<_, Vec<_>>::new();
        for (client, own) in &self.client_metrics {
            metrics::not_finite(own)
                .for_each(|name| not_finite.entry(name).or_default().push(client.clone()));
        }
        for (name, clients) in not_finite.into_iter().take(MOST) {
            let has_mean = self.metrics.get(name).is_some_and(|mean| mean.is_finite());
            let effect =
                if has_mean { "its mean is that of the others" } else { "it has no finite mean" };
            let (name, clients) = (text::line(name), clients_named(&clients));
            self.warnings
                .push(format!("round {number}: {name} is NaN or infinite at {clients}; {effect}"));
        }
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

/// "client a", "7 clients (a, b, c, d, e, ...)".
pub(crate) fn clients_named<S: AsRef<str>>(clients: &[S]) -> String {
    match clients {
        [client] => format!("client {}", text::line(client.as_ref())),
        _ => format!("{} clients ({})", clients.len(), text::some_of(clients)),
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
    let (last, mut saves) = (&run.checkpoint, run.checkpoint.saves.clone());
    let reset = run.plan.reset_state(&mut saves, &last.reset)?;
    let mut warnings = active.backed_up.refresh(&active.folder);
    warnings.retain(|warning| run.plan.is_new(warning));
    let slots = Slots {
        branch: &last.branch,
        kept: active.backed_up.saves().chain([&last.saves]).collect(),
    };
    let mut draft =
        Draft::new(&run.plan, last.round + 1, run.model.clone(), &last.config, saves, slots);
    (draft.round.reset, draft.resumed_with) = (reset, Some(&active.resumed_with));
    draft.round.warnings = warnings;
    if draft.round.number == 1 {
        draft.round.warnings.extend_from_slice(active.aggregator.combiner().warnings());
    }
    train(&mut draft, active.session.as_mut(), &mut active.aggregator)?;
    evaluate::evaluate(&mut draft, active.session.as_mut())?;
    draft.round.seconds = seconds(draft.start.elapsed());
    draft.round.add_warnings(&run.plan);
    let mut notices = Notices::new(run.plan.notify.clone());
    let _no_backup =
        active.folder.lock_commits(|| notices.say("waiting for a backup to end".into()))?;
    let (checkpoint, mut round) =
        commit::commit(draft, last, &active.folder, &mut active.aggregator)?;
    (run.checkpoint, run.model) = (checkpoint, round.model.clone());
    if run.plan.is_open {
        run.plan.names.clone_from(&run.checkpoint.roster);
    }
    let warnings = active.folder.publish(&run.checkpoint)?;
    round.warnings.extend(warnings.into_iter().filter(|warning| run.plan.is_new(warning)));
    Ok(round)
}
