//! Metrics that pool: counts or sums that each client makes of its own data, and that add up to
//! those of all the data.
//!
//! A mean of sites' AUCs is not the AUC, but the sum of their counts of scores gives it.

mod auc;
mod confusion;
mod counts;
mod fields;
mod histogram;
mod kinds;
mod moments;
mod sum;
mod survival;

pub use auc::Auc;
pub use confusion::Confusion;
pub use counts::{Counts, labels_from_value};
pub use histogram::Histogram;
pub use kinds::{Pooled, PooledMetrics};
pub use moments::Moments;
pub use sum::Sum;
pub use survival::Survival;
