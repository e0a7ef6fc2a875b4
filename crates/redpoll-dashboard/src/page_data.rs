//! The JSON that the page gets of a run: its row in the table, and its curves.

use std::collections::BTreeMap;

use redpoll_aggregate::metrics::first_metrics;
use redpoll_run::watch::{Record, RunOverview};
use serde_json::{Value as Json, json};

/// The most metrics to show for a run. Clients name them, so there could be any number.
pub(crate) const MAX_METRICS: usize = 200;

/// JSON has no NaN, and null stands for a round that lacks the value.
fn number(value: f64) -> Json {
    if value.is_finite() { value.into() } else { "NaN".into() }
}

pub(crate) fn row(name: &str, run: &RunOverview) -> Json {
    let last = run.last.as_ref().ok().and_then(Option::as_ref);
    let metrics = last.into_iter().flat_map(|last| first_metrics(&last.metrics, MAX_METRICS));
    json!({
        "name": name,
        "state": run.state,
        "cause": run.cause,
        "failures": run.failures,
        "failure_count": run.failure_count,
        "round": last.map(|last| last.round),
        "last_round": run.last_round,
        "time": last.filter(|last| !last.is_private()).map(|last| last.time),
        "stamp": last.map(Record::stamp),
        "metrics": metrics.map(|(name, value)| (name.clone(), number(*value))).collect::<Json>(),
        "error": run.last.as_ref().err(),
        "live": run.live,
        "settings": run.settings,
        "is_private": run.is_private,
        "epsilon": run.epsilon,
        "epsilon_budget": run.epsilon_budget,
    })
}

/// The rounds after the one with the stamp `after`, as columns. If `all` has no such round, because another
/// run has taken the folder, they are all rounds and `is_whole` says so.
pub(crate) fn curves(all: &[Record], after: Option<&str>) -> Json {
    let known = after.and_then(|stamp| all.iter().rposition(|record| record.stamp() == stamp));
    let new = &all[known.map_or(0, |index| index + 1)..];
    let (mut metrics, mut counts) = (BTreeMap::<&str, _>::new(), BTreeMap::new());
    let empty = || vec![Json::Null; new.len()];
    for (index, record) in new.iter().enumerate() {
        for (name, value) in first_metrics(&record.metrics, MAX_METRICS) {
            if metrics.len() < MAX_METRICS || metrics.contains_key(name.as_str()) {
                metrics.entry(name).or_insert_with(empty)[index] = number(*value);
            }
        }
        for (name, value) in record.counts() {
            counts.entry(name).or_insert_with(empty)[index] = number(value);
        }
    }
    json!({
        "is_whole": known.is_none(),
        "stamp": all.last().map(Record::stamp),
        "rounds": new.iter().map(|record| record.round).collect::<Vec<_>>(),
        "metrics": metrics,
        "counts": counts,
    })
}
