//! Secure aggregation and differential privacy, without I/O. `docs/privacy-design.md` has the design.
//!
//! A run's [`terms`] say what is protected. A reply becomes integer [`words`], which get [`noise`],
//! [`masking`], or both. [`accounting`] turns the noise that has been used into an ε. Callers draw the
//! secrets, and must store what these types give them before they send anything that depends on it.

pub mod accounting;
mod bytes;
mod error;
mod hashing;
mod keystream;
#[cfg(test)]
mod known_answers;
pub mod masking;
pub mod noise;
pub mod terms;
mod word;
pub mod words;

pub use bytes::{ByteArray, Digest};
pub use error::{Error, Result};
pub use hashing::FieldHasher;
