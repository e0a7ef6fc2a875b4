//! What a round has made and measured, and what its user should be warned of.

use std::collections::BTreeMap;
use std::time::Duration;

use redpoll_aggregate::{Metrics, metrics, weighted_metrics};
use redpoll_sys::text;
use redpoll_tensor::Model;
use redpoll_worker::Score;

use crate::Phase;
use crate::error::{clients_named, describe_failures};
use crate::plan::Plan;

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
    /// The clients whose updates were combined, in the roster's order.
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
    pub(crate) skipped: BTreeMap<(&'static str, String), Vec<String>>,
    pub(crate) warnings: Vec<String>,
    /// Each client's calls.
    pub(crate) timeline: BTreeMap<String, Vec<CallTiming>>,
}

/// A call's hook, its start and end in seconds since the round's start, and whether it succeeded.
pub(crate) type CallTiming = (&'static str, f64, f64, bool);

/// Seconds, rounded to the microsecond, which keeps the history's lines short.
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

    pub(crate) fn add_failure(&mut self, who: &str, cause: String) {
        let causes = self.failures.entry(who.to_owned()).or_default();
        *causes += if causes.is_empty() { "" } else { "\n" };
        *causes += &cause;
    }

    /// Adds the scores of one phase, by their clients' indices in `names`.
    pub(crate) fn add_scores(
        &mut self,
        phase: Phase,
        names: &[String],
        scores: &BTreeMap<usize, Score>,
    ) {
        let named = |metrics: Metrics| {
            metrics.into_iter().map(|(name, x)| (format!("{}.{name}", phase.name()), x))
        };
        let reports = scores.values().map(|score| (score.samples, &score.metrics));
        self.metrics.extend(named(weighted_metrics(reports)));
        for (index, score) in scores {
            self.client_metrics
                .entry(names[*index].clone())
                .or_default()
                .extend(named(score.metrics.clone()));
        }
    }
}
