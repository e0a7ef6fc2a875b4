//! Pools many clients' metrics, name by name.

use std::collections::BTreeMap;

use redpoll_sys::text;

use super::majority::{Majority, Summand};
use crate::pooled::{Pooled, PooledMetrics};

impl Summand for Pooled {
    fn difference_from(&self, expected: &Self) -> Option<String> {
        self.difference_from(expected)
    }

    fn add(&mut self, other: Self) {
        self.add_alike(&other);
    }
}

/// The running totals of pooled metrics.
#[derive(Default)]
pub struct MetricPool(BTreeMap<String, Majority<Pooled>>);

impl MetricPool {
    /// Adds the metrics of the client with this `number`.
    pub fn add(&mut self, number: usize, metrics: PooledMetrics) {
        for (name, metric) in metrics {
            let metric = Some(metric).filter(Pooled::is_finite);
            let metric = metric.ok_or_else(|| "holds a NaN or an infinity".into());
            self.0.entry(name).or_default().add(number, metric);
        }
    }

    /// The totals, and for each metric that is left out its client's number and the reason.
    pub fn finish(self) -> (PooledMetrics, Vec<(usize, String)>) {
        let (mut totals, mut left_out) = (PooledMetrics::new(), Vec::new());
        for (name, majority) in self.0 {
            let (total, others) = majority.finish();
            let shown = text::line(&name);
            left_out
                .extend(others.into_iter().map(|(n, why)| (n, format!("metric {shown} {why}"))));
            totals.extend(total.map(|total| (name, total)));
        }
        (totals, left_out)
    }
}
