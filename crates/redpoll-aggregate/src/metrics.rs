//! The numbers that come with an update or a score: reading them, their limits, and showing them.

use redpoll_sys::text;
use redpoll_tensor::Value;

use crate::Metrics;
use crate::pooled::{Pooled, PooledMetrics};

/// The most metrics in one result of a hook.
const MAX_METRICS: usize = 10_000;
/// The most bytes of their names together. With these limits, metrics fit a fleet's reply.
const MAX_NAME_BYTES: usize = 512 << 10;

/// What a hook has reported, sorted by what can be done with it.
#[derive(Default)]
pub struct Reported {
    /// The numbers.
    pub metrics: Metrics,
    /// The metrics that pool.
    pub pooled: PooledMetrics,
    /// Why the rest is left out.
    pub skipped: Vec<String>,
}

/// Adds `value` to `reported` as `name`, or a list's items as `name.0`, `name.1` and so on.
pub fn add(reported: &mut Reported, name: String, value: &Value) {
    let Reported { metrics, pooled, skipped } = reported;
    match (value, value.as_f64()) {
        (_, Some(number)) => drop(metrics.insert(name, number)),
        (Value::List(items) | Value::Tuple(items), _) => {
            for (index, item) in items.iter().enumerate() {
                add(reported, format!("{name}.{index}"), item);
            }
        }
        (Value::Dict(entries), _) if Pooled::is_marked(entries) => {
            match Pooled::from_value(value.clone()) {
                Ok(metric) => drop(pooled.insert(name, metric)),
                Err(why) => skipped.push(not_a_number(&name, &why.to_string())),
            }
        }
        (Value::Tensor(_), _) => {
            skipped.push(not_a_number(&name, "an array") + ": use its .item() or .tolist()")
        }
        _ => skipped.push(not_a_number(&name, value.kind())),
    }
}

/// Says that the metric `name` is of that `kind`.
pub fn not_a_number(name: &str, kind: &str) -> String {
    format!("metric {} is {kind}, not a number or a list of numbers", text::line(name))
}

/// Why metrics with these `names` are past a limit, if they are.
pub fn past_limits<'a>(names: impl Iterator<Item = &'a String>) -> Option<String> {
    match names.fold((0, 0), |(count, bytes), name| (count + 1, bytes + name.len())) {
        (count, _) if count > MAX_METRICS => {
            Some(format!("there are {count} metrics, and the limit is {MAX_METRICS}"))
        }
        (_, bytes) if bytes > MAX_NAME_BYTES => Some(format!(
            "the metrics' names take {bytes} bytes, and the limit is {MAX_NAME_BYTES}"
        )),
        _ => None,
    }
}

/// The names of the metrics that are NaN or infinite, which a mean leaves out.
pub fn not_finite(metrics: &Metrics) -> impl Iterator<Item = &str> {
    metrics.iter().filter(|(_, value)| !value.is_finite()).map(|(name, _)| name.as_str())
}

/// Up to `most` of `metrics`, in order. Numbered names, such as a list's, are the first to be left out.
pub fn first_metrics(metrics: &Metrics, most: usize) -> Vec<(&String, &f64)> {
    let mut chosen: Vec<_> = metrics.iter().collect();
    if chosen.len() > most {
        chosen.sort_by_cached_key(|(name, _)| (name.contains(char::is_numeric), name.len()));
        chosen.truncate(most);
        chosen.sort_unstable_by_key(|(name, _)| *name);
    }
    chosen
}
