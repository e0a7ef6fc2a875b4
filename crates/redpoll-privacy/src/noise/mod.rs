//! The Gaussian mechanism in integers: clipping, exact noise, secret lots, and the steps of DP-SGD.
//!
//! Noise in floats leaks through its low bits. So the noise is always a discrete Gaussian of one width,
//! and the data is scaled to that width.

mod clients;
mod keys;
mod records;
mod sampler;
mod table;
#[cfg(test)]
mod tests;

pub use clients::{ClientMechanism, ClientRelease, FIRST_AUTO_CLIP};
pub use keys::PrivacyKey;
pub use records::{DpSgd, PrivateSteps, PrivateTraining, RecordUse};
