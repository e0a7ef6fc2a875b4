//! `Replies`: what users get from a call.

use std::collections::BTreeMap;
use std::sync::Arc;

use redpoll_aggregate::pooled::PooledMetrics;
use redpoll_aggregate::{Metrics, Strategy, Update};
use redpoll_sys::notice::Notify;
use redpoll_tensor::{KeptValue, Model, Value};
use redpoll_worker::Score;

use super::combine;
use super::results::CallResults;
use super::shared_core::SharedCore;
use super::state::{ServerCore, SharedResults, with_results};
use crate::error::describe_failures;
use crate::{Error, Phase, Result};

const WHO: &str = "who has replied";

/// The replies of the clients that succeeded in one call, and did not sit it out. Each is read when it
/// is asked for. Once the round of the call has ended, every method fails.
///
/// Under secure aggregation no single reply can be read. Under privacy there are only
/// [`Replies::aggregate`] and [`Replies::metrics`].
pub struct Replies {
    results: Arc<SharedResults>,
    phase: Phase,
    owner: RepliesOwner,
}

pub(super) enum RepliesOwner {
    Round(SharedCore),
    /// The call was made outside of a round, so no round records a refused reply. A warning goes here
    /// instead.
    Nobody(Notify),
}

impl Replies {
    pub(super) fn new(results: Arc<SharedResults>, phase: Phase, owner: RepliesOwner) -> Self {
        Self { results, phase, owner }
    }

    fn read<T>(&self, read: impl FnOnce(&mut CallResults) -> Result<T>) -> Result<T> {
        with_results(&self.results, read)
    }

    /// As `read`, for `what` privacy withholds.
    fn read_unnoised<T>(&self, what: &str, read: impl FnOnce(&mut CallResults) -> T) -> Result<T> {
        self.read(|results| results.check_visible(what).map(|()| read(results)))
    }

    /// Whether the run's terms allow only the combined forms.
    #[doc(hidden)]
    pub fn has_only_sums(&self) -> Result<bool> {
        self.read(|results| Ok(results.sum.is_some()))
    }

    /// Runs `work` on the round and the results. Its last argument says whether they are of a `train`
    /// that another has followed.
    fn in_round<T>(
        &self,
        core: &SharedCore,
        work: impl FnOnce(&mut ServerCore, &mut CallResults, bool) -> Result<T>,
    ) -> Result<T> {
        core.with(|core| {
            let is_earlier = core.is_earlier_train(&self.results, self.phase);
            self.read(|results| work(core, results, is_earlier))
        })
    }

    #[doc(hidden)]
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// The clients that have a reply, in the byte order of their names.
    pub fn clients(&self) -> Result<Vec<String>> {
        self.read_unnoised(WHO, |it| {
            it.in_name_order().into_iter().map(|at| it.names[at].clone()).collect()
        })
    }

    /// How many clients have a reply.
    pub fn count(&self) -> Result<usize> {
        self.read_unnoised(WHO, |it| {
            if it.sum.is_some() { it.in_name_order().len() } else { it.kept.len() }
        })
    }

    /// Whether `client` has a reply.
    pub fn contains(&self, client: &str) -> Result<bool> {
        self.read_unnoised(WHO, |results| results.find(client).is_some())
    }

    fn reply(&self, client: &str, phase: Phase) -> Result<Option<Update>> {
        if phase != self.phase {
            let (own, other) = (self.phase.name(), phase.name());
            return Err(Error::Invalid(format!("these are replies to {own}, not to {other}")));
        }
        self.read(|results| {
            results.check_visible("single replies")?;
            if results.sum.is_some() {
                let why = "secure hides single replies: these have only their sum, their aggregate and their metrics";
                return Err(Error::Invalid(why.into()));
            }
            results.find(client).map(|at| results.update(at, true)).transpose()
        })
    }

    /// The update of `client`, if these are the replies to `train`.
    pub fn update(&self, client: &str) -> Result<Option<Update>> {
        self.reply(client, Phase::Train)
    }

    /// The score of `client`, if these are the replies to `evaluate`.
    pub fn score(&self, client: &str) -> Result<Option<Score>> {
        Ok(self.reply(client, Phase::Evaluate)?.map(|reply| {
            let mut score = Score::new(reply.samples);
            (score.metrics, score.pooled) = (reply.metrics, reply.pooled);
            score
        }))
    }

    /// The value of `client`, if these are the replies to a query.
    pub fn value(&self, client: &str) -> Result<Option<Value>> {
        Ok(self.reply(client, Phase::Query)?.map(|reply| reply.extra))
    }

    /// Whether any update has an extra.
    pub(crate) fn has_extras(&self) -> Result<bool> {
        let is_none = |extra: &KeptValue| matches!(extra, KeptValue::Decoded(Value::None));
        self.read(|results| {
            let in_sum = results.summed().is_some_and(|it| !matches!(it.extra, Value::None));
            Ok(in_sum || results.kept.values().any(|kept| !is_none(&kept.extra)))
        })
    }

    /// How many clients the roster has, where a site that has replied counts as its own clients.
    pub(crate) fn clients_behind(&self) -> Result<u64> {
        let more = |results: &CallResults| {
            let each = results.kept.values().map(|it| it.site_clients);
            each.chain(results.summed().map(|it| it.site_clients))
                .map(|count| count - 1)
                .sum::<u64>()
        };
        self.read(|results| Ok(results.names.len() as u64 + more(results)))
    }

    /// The cause for each client that failed. Under privacy it is empty.
    pub fn failures(&self) -> Result<BTreeMap<String, String>> {
        self.read(|it| Ok(it.check_visible("failures").map(|()| it.failures()).unwrap_or_default()))
    }

    /// The samples of all replies together. A query's have none.
    pub fn samples(&self) -> Result<u64> {
        self.read_unnoised("samples", |results| results.samples())
    }

    /// Each metric's mean, weighted by samples, and the headline of each that pools.
    pub fn metrics(&self) -> Result<Metrics> {
        self.read(|results| Ok(results.metrics()?.metrics.clone()))
    }

    /// Each pooled metric in full.
    pub fn pooled(&self) -> Result<PooledMetrics> {
        self.read(|results| Ok(results.metrics()?.pooled.clone()))
    }

    /// The new model, by the run's strategy, which steps from the model that the call sent. If there
    /// are no updates, it is that model.
    pub fn aggregate(&self) -> Result<Model> {
        self.combine(None)
    }

    /// As [`Replies::aggregate`], by another strategy. Its state is checkpointed too. One that has
    /// state can aggregate only once in a round.
    pub fn aggregate_by(&self, strategy: &Strategy) -> Result<Model> {
        self.combine(Some(strategy))
    }

    fn combine(&self, strategy: Option<&Strategy>) -> Result<Model> {
        let RepliesOwner::Round(core) = &self.owner else {
            return Err(Error::Invalid("only the replies of train can be aggregated".into()));
        };
        self.in_round(core, |core, results, is_earlier| {
            let settings = core.start.plan.settings.clone();
            core.aggregate(results, is_earlier, strategy.unwrap_or(&settings.strategy))
        })
    }

    /// The sum of the updates' extras, or of a query's values, with no weights; 0 if there are no replies.
    ///
    /// A reply is refused if its structure differs from that of most replies, or if it has a NaN or an
    /// infinity. Its client then counts as failed, and the sum fails if the other clients lack the
    /// quorum.
    pub fn sum(&self) -> Result<Value> {
        match &self.owner {
            RepliesOwner::Round(core) => self.in_round(core, ServerCore::sum),
            RepliesOwner::Nobody(warn) => self.read(|results| {
                let (total, refusals) = combine::sum(results)?;
                let has_refused = !refusals.is_empty();
                refusals.into_iter().for_each(|(index, cause)| results.refuse(index, cause));
                results.check_quorum()?;
                if has_refused {
                    let failures = describe_failures(&results.failures());
                    warn(&format!("the sum of {} is without:{failures}", results.subject));
                }
                Ok(total)
            }),
        }
    }
}
