//! Codes a model as its difference from another, in a fraction of its bytes.
//!
//! A `scheme` says how each block of a tensor is coded. `encode` codes a whole model with the `kernels`,
//! and gives a `difference`. A difference is read back through `decode`, a block at a time.

mod decode;
mod difference;
mod encode;
mod kernels;
#[cfg(test)]
mod scalar;
mod scheme;
#[cfg(test)]
mod tests;

pub use difference::CodedDifference;
pub use encode::{Feedback, encode, feedback_from_value, feedback_to_value};
pub use scheme::Compression;
