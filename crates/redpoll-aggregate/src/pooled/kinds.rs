//! `Pooled`: a pooled metric of any kind, and its form as a value.

use std::collections::BTreeMap;

use redpoll_sys::text;
use redpoll_tensor::{Dict, Value};

use super::fields::{Poolable, invalid};
use super::{Auc, Confusion, Counts, Histogram, Moments, Sum, Survival};
use crate::{Error, Result};

/// The key whose entry makes a dict a pooled metric, and names its kind.
const KIND: &str = "redpoll.metrics";

/// Pooled metrics by name.
pub type PooledMetrics = BTreeMap<String, Pooled>;

macro_rules! kinds {
    ($($kind:ident $name:literal),*) => {
        /// A metric that pools. It can stand in an update, in a score and, as a [`Value`], anywhere
        /// in a query's result or an extra.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        #[allow(missing_docs)]
        pub enum Pooled {
            $($kind($kind),)*
        }

        $(impl From<$kind> for Pooled {
            fn from(metric: $kind) -> Self {
                Self::$kind(metric)
            }
        }

        impl From<$kind> for Value {
            fn from(metric: $kind) -> Self {
                Pooled::from(metric).to_value()
            }
        })*

        impl Pooled {
            /// The one number that stands for the metric among a round's metrics.
            pub fn headline(&self) -> f64 {
                match self { $(Self::$kind(it) => it.headline(),)* }
            }

            /// The name of its class in Python.
            #[doc(hidden)]
            pub fn kind(&self) -> &'static str {
                match self { $(Self::$kind(_) => $name,)* }
            }

            /// The results that users read, by name.
            #[doc(hidden)]
            pub fn summary(&self) -> Vec<(&'static str, Value)> {
                match self { $(Self::$kind(it) => it.summary(),)* }
            }

            /// The form in which it travels and is stored: a dict that names its kind.
            pub fn to_value(&self) -> Value {
                let fields = match self { $(Self::$kind(it) => it.fields(),)* };
                Value::dict([(KIND, self.kind().into())].into_iter().chain(fields))
            }

            fn from_fields(kind: &str, fields: &mut Value) -> Result<Self> {
                match kind {
                    $($name => $kind::from_fields(fields).map(Self::$kind),)*
                    _ => invalid("its kind is unknown: upgrade Redpoll"),
                }
            }

            pub(crate) fn is_finite(&self) -> bool {
                match self { $(Self::$kind(it) => it.is_finite(),)* }
            }

            /// How it differs from `expected`, if the two can't be added.
            pub(crate) fn difference_from(&self, expected: &Self) -> Option<String> {
                match (self, expected) {
                    $((Self::$kind(it), Self::$kind(expected)) => it.difference_from(expected),)*
                    _ => Some(format!("is of the kind {}, expected {}", self.kind(), expected.kind())),
                }
            }

            /// Adds `other`, for which `difference_from` is `None`.
            pub(crate) fn add_alike(&mut self, other: &Self) {
                match (self, other) {
                    $((Self::$kind(it), Self::$kind(other)) => it.add(other),)*
                    _ => unreachable!("the kinds have been compared"),
                }
            }
        }
    };
}

kinds!(
    Sum "Sum", Moments "Moments", Histogram "Histogram", Counts "Counts", Confusion "Confusion",
    Auc "AUC", Survival "Survival"
);

impl Pooled {
    /// Adds `other`, which gives the metric of both sets of data together. Fails if their kinds or
    /// bins differ.
    pub fn add(&mut self, other: &Self) -> Result<()> {
        if let Some(how) = other.difference_from(self) {
            return invalid(format!("the metrics can't be pooled: the second {how}"));
        }
        self.add_alike(other);
        Ok(())
    }

    /// Whether the metric is a `Counts` without categories, whose labels alone reveal something of
    /// the data.
    #[doc(hidden)]
    pub fn has_labels_from_data(&self) -> bool {
        matches!(self, Self::Counts(counts) if !counts.has_categories)
    }

    /// How many samples the metric rests on. For a table it is the lowest count of a column that is
    /// not empty, and for a `Sum` it is `None`.
    #[doc(hidden)]
    pub fn samples(&self) -> Option<u64> {
        let total = |counts: &[u64]| counts.iter().fold(0, |sum: u64, n| sum.saturating_add(*n));
        Some(match self {
            Self::Sum(_) => return None,
            Self::Moments(it) => it.count().iter().copied().filter(|n| *n > 0).min().unwrap_or(0),
            Self::Histogram(it) => total(&[total(it.counts()), it.below(), it.above()]),
            Self::Counts(it) => it.counts().fold(0, |sum, (_, n)| sum.saturating_add(n)),
            Self::Confusion(it) => total(it.matrix()),
            Self::Auc(it) => total(&[total(&it.positives), total(&it.negatives)]),
            Self::Survival(it) => total(&[total(&it.events), total(&it.censored)]),
        })
    }

    /// Whether `entries` claim to be a pooled metric.
    #[doc(hidden)]
    pub fn is_marked(entries: &Dict) -> bool {
        entries.contains_key(KIND)
    }

    /// Reads what [`Pooled::to_value`] gave, such as an entry of a query's sum.
    pub fn from_value(mut value: Value) -> Result<Self> {
        let Ok(kind) = value.take::<String>(KIND) else {
            return invalid(format!("{} is no pooled metric", value.kind()));
        };
        Self::from_fields(&kind, &mut value).map_err(|error| match error {
            Error::Invalid(why) | Error::Data(redpoll_sys::Error::Invalid(why)) => {
                let kind: String = kind.chars().take(20).collect();
                Error::Invalid(format!("a damaged {}: {why}", text::line(&kind)))
            }
            other => other,
        })
    }

    /// `metrics` as a dict of values, or None if there are none.
    #[doc(hidden)]
    pub fn all_to_value(metrics: &PooledMetrics) -> Value {
        let entries = metrics.iter().map(|(name, metric)| (name.as_str(), metric.to_value()));
        (!metrics.is_empty()).then(|| Value::dict(entries)).into()
    }

    /// Reads what [`Pooled::all_to_value`] gave.
    #[doc(hidden)]
    pub fn all_from_value(value: Value) -> Result<PooledMetrics> {
        match value {
            Value::None => Ok(PooledMetrics::new()),
            Value::Dict(entries) => (entries.into_iter())
                .map(|(name, metric)| Ok((name.to_string(), Self::from_value(metric)?)))
                .collect(),
            other => invalid(format!("pooled metrics can't be {}", other.kind())),
        }
    }
}
