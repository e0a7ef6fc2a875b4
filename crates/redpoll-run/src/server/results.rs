//! What one call has brought: who has succeeded, and their replies, which may lie on disk.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use redpoll_aggregate::pooled::{Pooled, PooledMetrics};
use redpoll_aggregate::sums::MetricPool;
use redpoll_aggregate::{Baseline, Metrics, Update, weighted_metrics};
use redpoll_sys::text;
use redpoll_tensor::{KeptValue, Model, Retention};
use redpoll_worker::Score;
use redpoll_worker::client::save::Save;

use super::delivery::CallSum;
use super::input::CallInput;
use super::request::ForClients;
use crate::policy::CallPolicy;
use crate::{Error, Phase, Result, RoundFailed};

pub(super) enum KeptModel {
    /// In the layout of the model that the client was sent.
    Checked(Model),
    Unchecked(KeptValue),
}

/// What a reply has beside its samples and its plain metrics.
pub(super) struct KeptReply {
    pub(super) model: KeptModel,
    /// An update's extra, or a query's value.
    pub(super) extra: KeptValue,
    pub(super) pooled: KeptValue,
    pub(super) site_clients: u64,
}

/// The metrics of all replies together.
#[derive(Clone, Default)]
pub(super) struct CallMetrics {
    /// With the headlines of `pooled`.
    pub(super) metrics: Metrics,
    pub(super) pooled: PooledMetrics,
    /// For each metric that could not be pooled, its client and the reason.
    pub(super) left_out: Vec<(usize, String)>,
}

/// Clients are given by their indices in `names`.
pub(super) struct CallResults {
    pub(super) phase: Phase,
    pub(super) round: u64,
    /// What errors call the call, such as "round 3's query describe".
    pub(super) subject: String,
    /// What `Round::failures` calls it, such as "query describe".
    pub(super) label: String,
    pub(super) names: Arc<Vec<String>>,
    pub(super) policy: CallPolicy,
    pub(super) retention: Retention,
    /// The reply of each client that has a score in the policy's results.
    pub(super) kept: BTreeMap<usize, KeptReply>,
    /// What a checked `train` has sent.
    pub(super) baseline: Option<ForClients<Baseline>>,
    /// Whether the extra that was sent is the strategy's.
    pub(super) sent_strategys_extra: bool,
    /// Whether that strategy has then aggregated the updates.
    pub(super) has_moved_control: bool,
    /// The call itself, if it can be made again after an update has been refused.
    pub(super) repeatable: Option<CallInput>,
    /// For each client whose new state this call has accepted, its save before that.
    pub(super) replaced_saves: BTreeMap<usize, Option<Save>>,
    /// Once the updates have been aggregated, each one's samples and its distance from the result.
    pub(super) combined: Option<BTreeMap<usize, (u64, f64)>>,
    pub(super) is_summed: bool,
    /// Whether the clients were told that the strategy is FedNova.
    pub(super) is_per_step: bool,
    /// The sum of the replies under privacy terms, where nothing is `kept`.
    pub(super) sum: Option<CallSum>,
    /// The next two follow from `kept`, and are made when they are first needed.
    pub(super) metrics: Option<CallMetrics>,
    pub(super) order: Vec<usize>,
}

impl CallResults {
    pub(super) fn scores(&self) -> &BTreeMap<usize, Score> {
        &self.policy.results().scores
    }

    /// The clients that have a reply, in the byte order of their names. All sums follow that order.
    pub(super) fn in_name_order(&self) -> Vec<usize> {
        let mut clients: Vec<_> = match &self.sum {
            None => self.kept.keys().copied().collect(),
            Some(sum) => self.scores().keys().copied().filter(|_| sum.update.is_some()).collect(),
        };
        clients.sort_unstable_by_key(|index| &self.names[*index]);
        clients
    }

    /// The index of `client`, if it has a reply.
    pub(super) fn find(&mut self, client: &str) -> Option<usize> {
        if self.order.is_empty() {
            self.order = self.in_name_order();
        }
        let found = self.order.binary_search_by_key(&client, |index| &self.names[*index]);
        found.ok().map(|number| self.order[number])
    }

    /// The one update that stands for all replies, if the call is under privacy terms and has any.
    pub(super) fn summed(&self) -> Option<&Update> {
        self.sum.as_ref()?.update.as_ref()
    }

    /// Fails if the call has noise, since `what` would have none.
    pub(super) fn check_visible(&self, what: &str) -> Result<()> {
        match self.sum.as_ref().is_some_and(|sum| sum.is_noised) {
            true => Err(Error::Invalid(format!(
                "privacy withholds {what}: these replies have only aggregate() and metrics"
            ))),
            false => Ok(()),
        }
    }

    pub(super) fn samples(&self) -> u64 {
        if let Some(sum) = &self.sum {
            return sum
                .update
                .as_ref()
                .filter(|_| self.phase != Phase::Query)
                .map_or(0, |it| it.samples);
        }
        self.scores().values().fold(0, |sum, score| score.samples.saturating_add(sum))
    }

    pub(super) fn failures(&self) -> BTreeMap<String, String> {
        self.policy.results().named_failures(&self.names)
    }

    /// The error for this call, which has failed for `reason`.
    pub(super) fn failed(&self, reason: String, failures: BTreeMap<String, String>) -> Error {
        RoundFailed { round: self.round, reason, failures, subject: self.subject.clone() }.into()
    }

    /// The reply of the client at `index`, without its extra and pooled metrics unless it is to be `whole`.
    pub(super) fn update(&self, index: usize, whole: bool) -> Result<Update> {
        let (kept, score) = (&self.kept[&index], &self.scores()[&index]);
        let model = match &kept.model {
            KeptModel::Checked(model) => model.clone(),
            KeptModel::Unchecked(value) => Model::of_value(value.get()?),
        };
        let mut update = Update::new(model, score.samples);
        (update.metrics, update.site_clients) = (score.metrics.clone(), kept.site_clients);
        update.client = Some(self.names[index].clone());
        if whole {
            update.extra = kept.extra.get()?;
            update.pooled = Pooled::all_from_value(kept.pooled.get()?)?;
        }
        Ok(update)
    }

    /// Turns the success of the client at `index` into a failure.
    pub(super) fn refuse(&mut self, index: usize, cause: String) {
        self.policy.on_result(index, Err(cause));
        self.kept.remove(&index);
        self.forget_derived();
    }

    /// To be called when replies come or go.
    pub(super) fn forget_derived(&mut self) {
        (self.metrics, self.order) = (None, Vec::new());
    }

    /// Fails unless the clients that are left have the quorum.
    pub(super) fn check_quorum(&self) -> Result<()> {
        let shortfall =
            self.policy.results().shortfall().filter(|_| self.policy.results().picked > 0);
        shortfall.map_or(Ok(()), |reason| Err(self.failed(reason, self.failures())))
    }

    pub(super) fn metrics(&mut self) -> Result<&CallMetrics> {
        let metrics = self.metrics.take().map_or_else(|| self.pool_metrics(), Ok)?;
        Ok(self.metrics.insert(metrics))
    }

    fn pool_metrics(&self) -> Result<CallMetrics> {
        if let Some(sum) = &self.sum {
            let found = sum.update.as_ref().map(|it| (it.metrics.clone(), it.pooled.clone()));
            let (mut metrics, pooled) = found.unwrap_or_default();
            metrics.extend(pooled.iter().map(|(name, metric)| (name.clone(), metric.headline())));
            return Ok(CallMetrics { metrics, pooled, left_out: Vec::new() });
        }
        let scores = self.scores();
        let mut metrics = weighted_metrics(scores.values().map(|it| (it.samples, &it.metrics)));
        // For each name that is pooled, the clients that have such a metric.
        let (mut pool, mut poolers) = (MetricPool::default(), BTreeMap::<_, BTreeSet<_>>::new());
        for index in self.in_name_order() {
            let own = Pooled::all_from_value(self.kept[&index].pooled.get()?)?;
            own.keys().for_each(|name| _ = poolers.entry(name.clone()).or_default().insert(index));
            pool.add(index, own);
        }
        let (mut pooled, mut left_out) = pool.finish();
        // If some clients pool a metric and others give a plain number, the larger group counts.
        for (name, poolers) in poolers {
            let plain = scores.iter().filter(|(index, _)| !poolers.contains(index));
            let plain = plain.filter_map(|(index, score)| {
                let own = Metrics::from([(name.clone(), *score.metrics.get(&name)?)]);
                Some((*index, score.samples, own))
            });
            let (plain, shown): (Vec<_>, _) = (plain.collect(), text::line(&name));
            metrics.remove(&name);
            if plain.len() > poolers.len() {
                pooled.remove(&name);
                metrics.extend(weighted_metrics(plain.iter().map(|(_, n, own)| (*n, own))));
                let why = format!("metric {shown} pools, where others' is a number");
                left_out.extend(poolers.into_iter().map(|index| (index, why.clone())));
            } else {
                let why = format!("metric {shown} is a number, where others' pools");
                left_out.extend(plain.into_iter().map(|(index, ..)| (index, why.clone())));
            }
        }
        metrics.extend(pooled.iter().map(|(name, metric)| (name.clone(), metric.headline())));
        Ok(CallMetrics { metrics, pooled, left_out })
    }
}
