//! The stage that leaves out metrics which are past their limits, so that the update still gets through.

use redpoll_aggregate::pooled::PooledMetrics;
use redpoll_aggregate::{Metrics, metrics};
use redpoll_sys::text;
use redpoll_tensor::Value;

use super::stage::Stage;
use crate::Fault;
use crate::client::answer::Answer;

pub(super) struct MetricLimits;

impl Stage for MetricLimits {
    fn apply(&mut self, _: &Value, answer: &mut Answer) -> Result<(), Fault> {
        limit_answer(answer);
        Ok(())
    }
}

/// [`limit_metrics`] for an answer. The run applies it again, since it trusts no client.
pub fn limit_answer(answer: &mut Answer) {
    match &mut answer.score {
        Some(score) => limit_metrics(&mut score.metrics, &mut score.pooled, &mut answer.skipped),
        None => answer.skipped.clear(),
    }
}

/// Leaves out the metrics that are past a limit, and cuts the reasons for all that are `skipped`
/// down to a few short ones.
pub fn limit_metrics(metrics: &mut Metrics, pooled: &mut PooledMetrics, skipped: &mut Vec<String>) {
    const MOST_REASONS: usize = 5;
    const LONGEST_REASON: usize = 200;
    if let Some(why) = metrics::past_limits(metrics.keys().chain(pooled.keys())) {
        (*metrics, *pooled) = Default::default();
        skipped.insert(0, why);
    }
    skipped.truncate(MOST_REASONS);
    for reason in skipped {
        *reason = text::line(&reason.chars().take(LONGEST_REASON).collect::<String>());
    }
}
