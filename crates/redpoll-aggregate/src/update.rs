//! A client's update: its model, its samples and its metrics.

use std::collections::BTreeMap;
use std::fmt;

use redpoll_tensor::{DType, Data, Model, Value};

use crate::Label;
use crate::pooled::{Pooled, PooledMetrics};

/// Every count up to here is exact in `f64`.
const MAX_SAMPLES: u64 = 1 << 53;

/// Numbers by name, such as a loss.
pub type Metrics = BTreeMap<String, f64>;

/// A trained model, with the count of samples that weights it in a mean.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Update {
    /// The tensors.
    pub model: Model,
    /// How many samples it was trained on: from 1 to 2^53.
    pub samples: u64,
    /// The numbers that training measured. An aggregate has the means of the finite values,
    /// weighted by samples.
    pub metrics: Metrics,
    /// The metrics that pool. An aggregate has their sums.
    pub pooled: PooledMetrics,
    /// Any value that travels beside the model.
    pub extra: Value,
    /// The name of the run's client or the aggregator's peer that sent the update, if any.
    pub client: Option<String>,
    /// If a site made the update, the count of clients on that site's roster. Otherwise 1.
    #[doc(hidden)]
    pub site_clients: u64,
}

impl Update {
    /// What errors call it, as the update of a run's client.
    pub(crate) fn client_label(&self) -> Label {
        Label::Peer(self.client.clone().unwrap_or_default())
    }

    /// An update without metrics.
    pub fn new(model: Model, samples: u64) -> Self {
        let (metrics, pooled, extra, client) = Default::default();
        Self { model, samples, metrics, pooled, extra, client, site_clients: 1 }
    }

    /// The update with one more metric that pools.
    pub fn with_pooled(mut self, name: impl Into<String>, metric: impl Into<Pooled>) -> Self {
        self.pooled.insert(name.into(), metric.into());
        self
    }

    /// The update with this extra.
    pub fn with_extra(self, extra: impl Into<Value>) -> Self {
        Self { extra: extra.into(), ..self }
    }

    /// The update with one more metric.
    pub fn with_metric(mut self, name: impl Into<String>, value: f64) -> Self {
        self.metrics.insert(name.into(), value);
        self
    }
}

/// An update whose tensors are paired with the reference's.
#[derive(Clone)]
pub(crate) struct Peer {
    pub(crate) label: Label,
    pub(crate) data: Vec<Data>,
    pub(crate) samples: u64,
    pub(crate) metrics: Metrics,
    pub(crate) pooled: PooledMetrics,
    pub(crate) extra: Value,
    pub(crate) client: Option<String>,
    pub(crate) site_clients: u64,
}

impl Peer {
    /// The update, in the layout of `reference`.
    pub(crate) fn to_update(&self, reference: &Model) -> Update {
        let Self { data, samples, metrics, pooled, extra, client, site_clients, .. } = self.clone();
        let model = reference.with_data(data);
        Update { model, samples, metrics, pooled, extra, client, site_clients }
    }
}

/// The count of samples in `value`, or why `value` is no valid count.
pub fn samples_from_value(value: &Value) -> Result<u64, String> {
    let refuse = |found: &dyn fmt::Display| {
        Err(format!("samples must be a positive integer, at most 2^53, not {found}"))
    };
    let count = match value {
        Value::Int(count) => Some(*count),
        Value::Tensor(tensor) => match (tensor.spec().dtype(), value.as_f64()) {
            (dtype, Some(count)) if !dtype.is_float() && dtype != DType::Bool => Some(count as i64),
            _ => None,
        },
        Value::BigInt(_) => return refuse(&"an integer of over 64 bits"),
        _ => None,
    };
    match (count, value) {
        (Some(count), _) if (1..=MAX_SAMPLES as i64).contains(&count) => Ok(count as u64),
        (Some(0), _) => refuse(
            &"0: leave out a client without samples; in a run, its hook returns None to sit out",
        ),
        (Some(count), _) => refuse(&count),
        (None, Value::Float(number)) => refuse(&format_args!("{number:?}")),
        (None, other) => refuse(&other.kind()),
    }
}

/// Each metric's mean over the reports that have it, weighted by their samples. NaN and infinities
/// count only for a metric that has no other values.
pub fn weighted_metrics<'a>(reports: impl IntoIterator<Item = (u64, &'a Metrics)>) -> Metrics {
    // The weighted sum and the weight of the values that are not finite, and of those that are.
    let mut sums = BTreeMap::<&str, [(f64, f64); 2]>::new();
    for (samples, metrics) in reports {
        for (name, value) in metrics {
            let (sum, weight) = &mut sums.entry(name).or_default()[usize::from(value.is_finite())];
            *sum += value * samples as f64;
            *weight += samples as f64;
        }
    }
    let means = sums.into_iter().map(|(name, [other, finite])| {
        let (sum, weight) = if finite.1 > 0.0 { finite } else { other };
        (name.to_owned(), sum / weight)
    });
    means.collect()
}
