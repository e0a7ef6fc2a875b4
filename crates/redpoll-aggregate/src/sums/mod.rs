//! Adds up what clients send beside their models: values of any nesting, and pooled metrics.
//!
//! No model says what these must look like. So the form that most clients share counts as right,
//! and the other clients are left out and reported.

mod arrays;
mod majority;
mod named;
mod values;

pub(crate) use arrays::sum_arrays;
pub use named::MetricPool;
pub use values::{ValueSum, sum_values};
