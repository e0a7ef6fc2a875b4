//! What a round has made and measured, and what its user should be warned of.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use redpoll_aggregate::pooled::PooledMetrics;
use redpoll_aggregate::{Metrics, metrics};
use redpoll_sys::text;
use redpoll_tensor::Model;

use crate::error::{clients_named, describe_failures};
use crate::evidence::RoundEvidence;

/// A committed round.
///
/// Under secure aggregation it has no `client_metrics` and no `distances`. Under privacy it has only its
/// number, its model, its noised and its `test` metrics, and `epsilon`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Round {
    /// The round's number, from 1. With `evaluate_first`, round 0 has the first model and its scores.
    pub number: u64,
    /// The model that the round made.
    pub model: Model,
    /// The round's metrics, such as `train.loss`, `evaluate.accuracy` and `test.accuracy`. A metric of
    /// the clients is their mean, weighted by samples, without the values that are NaN or infinite.
    pub metrics: Metrics,
    /// Each pooled metric in full. Its headline number is in `metrics`, under the same name.
    pub pooled: PooledMetrics,
    /// The clients whose updates were combined, in the roster's order. If the round has trained
    /// more than once, this, `samples`, `distances` and the `train.` metrics are of the last time. In an
    /// asynchronous run they are in the order of arrival, and one can come more than once.
    pub clients: Vec<String>,
    /// The total samples of the combined updates.
    pub samples: u64,
    /// Each client's own metrics, under the same names.
    pub client_metrics: BTreeMap<String, Metrics>,
    /// The cause for each client that failed, and for `coordinator` if `test` did.
    pub failures: BTreeMap<String, String>,
    /// How far the weights of each update lie from those of `model`.
    pub distances: BTreeMap<String, f64>,
    /// How long the round took, up to its commit.
    pub seconds: f64,
    /// The seconds on the simulated clock at its end, in a simulation that has a `duration` or is asynchronous.
    pub clock: Option<f64>,
    /// The bytes of the updates, extras and values that clients have sent, compressed or not.
    pub bytes_up: u64,
    /// The bytes of the models, steps, extras and values that clients were sent.
    pub bytes_down: u64,
    /// In an asynchronous run, for each of `clients`, the steps since the model that it started from.
    pub staleness: Vec<u64>,
    /// The ε that the run has spent so far on its clients. Without privacy, the highest ε at δ = 1e-5 of
    /// the clients that report private steps on their records.
    pub epsilon: Option<f64>,
    /// Whether privacy has withheld all that is not noised.
    #[doc(hidden)]
    pub is_private: bool,
    /// Whether the run compresses in either direction.
    #[doc(hidden)]
    pub is_compressed: bool,
    /// The clients that `reset_state` has given an empty state.
    pub(crate) reset: Vec<String>,
    /// Why the clients' scores don't speak for the roster, if too few have evaluated.
    pub(crate) evaluation_shortfall: Option<String>,
    /// The clients whose metrics were left out, by the hook and the reason.
    pub(crate) skipped: BTreeMap<(&'static str, String), Vec<String>>,
    pub(crate) warnings: Vec<String>,
    pub(crate) evidence: RoundEvidence,
    /// Each client's calls.
    pub(crate) timeline: BTreeMap<String, Vec<CallTiming>>,
    /// The client and the hook of each simulated call that was its process's first of that hook.
    pub(crate) first_calls: BTreeSet<(String, &'static str)>,
}

/// A call's hook, its start and end in seconds since the round's start, and whether it succeeded.
pub(crate) type CallTiming = (&'static str, f64, f64, bool);

/// Seconds, rounded to the microsecond, which keeps the history's lines short.
pub(crate) fn seconds(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e6
}

impl Round {
    /// How many clients have trained or, if none has, how many have answered any call.
    #[doc(hidden)]
    pub fn replying_clients(&self) -> usize {
        let has_answered =
            |calls: &&Vec<CallTiming>| calls.iter().any(|(.., succeeded)| *succeeded);
        match self.clients.len() {
            0 => self.timeline.values().filter(has_answered).count(),
            count => count,
        }
    }

    /// What the user should hear about the round, its failures included.
    #[doc(hidden)]
    pub fn warnings(&self) -> Vec<String> {
        self.warnings_about(&format!("round {}", self.number))
    }

    /// As `warnings`, for calls outside of a round, which the texts call `subject`.
    pub(crate) fn warnings_about(&self, subject: &str) -> Vec<String> {
        let failures = format!("{subject} went on despite:{}", describe_failures(&self.failures));
        let of_round = format!("round {}", self.number);
        let renamed = |warning: &String| match warning.strip_prefix(&of_round) {
            Some(rest) => format!("{subject}{rest}"),
            None => warning.clone(),
        };
        self.warnings
            .iter()
            .map(renamed)
            .chain((!self.failures.is_empty()).then_some(failures))
            .collect()
    }

    /// Adds the warnings about state that was reset and metrics that were left out. A metric that is
    /// skipped in every round is mentioned only if that `is_new`.
    pub(crate) fn add_warnings(&mut self, is_new: impl Fn(&str) -> bool) {
        const MOST: usize = 5;
        let number = self.number;
        if !self.reset.is_empty() {
            let clients = clients_named(&self.reset);
            self.warnings.push(format!(
                "round {number}: reset_state has emptied the ctx.state of {clients}"
            ));
        }
        let skipped = std::mem::take(&mut self.skipped).into_iter();
        let skipped = skipped.filter(|((hook, why), _)| is_new(&format!("{hook} {why}")));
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
                .filter(|name| !self.pooled.contains_key(*name))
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

    /// Takes out all that would tell of single clients. Their failures stay as a warning, for the log.
    pub(crate) fn withhold(&mut self) {
        let Self { number, model, metrics, pooled, failures, mut warnings, .. } =
            std::mem::take(self);
        if !failures.is_empty() {
            warnings
                .push(format!("round {number} went on despite:{}", describe_failures(&failures)));
        }
        *self =
            Self { number, model, metrics, pooled, warnings, is_private: true, ..Self::default() };
    }

    /// Adds a cause to those of `who`, unless an earlier call of the round has had the same.
    pub(crate) fn add_failure(&mut self, who: &str, cause: String) {
        let causes = self.failures.entry(who.to_owned()).or_default();
        if !causes.contains(&cause) {
            *causes += if causes.is_empty() { "" } else { "\n" };
            *causes += &cause;
        }
    }

    /// Adds `metrics`, and `pooled` with their headlines, under names that start with `prefix`.
    pub(crate) fn add_metrics(&mut self, prefix: &str, metrics: Metrics, pooled: PooledMetrics) {
        self.metrics.extend(prefixed(prefix, metrics));
        for (name, metric) in prefixed(prefix, pooled) {
            self.metrics.insert(name.clone(), metric.headline());
            self.pooled.insert(name, metric);
        }
    }
}

/// `metrics` under the names `PREFIX.NAME`.
pub(crate) fn prefixed<T>(
    prefix: &str,
    metrics: BTreeMap<String, T>,
) -> impl Iterator<Item = (String, T)> {
    metrics.into_iter().map(move |(name, metric)| (format!("{prefix}.{name}"), metric))
}
