//! The errors of stores and of the Mapper.

use std::fmt;
use std::time::Duration;

use redpoll_sys::text;

/// What can go wrong with a store, sorted by what can be done about it. No text holds a password.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A URL, a name or an argument is not valid.
    #[error("{0}")]
    Invalid(String),
    /// The store does not answer, or can't serve for now, as during a failover. Later it may.
    #[error("{0}")]
    Unreachable(String),
    /// The store refuses the request: for example, it is full or the password is wrong.
    #[error("{0}")]
    Refused(String),
    /// A value has been evicted or damaged, and must be written again.
    #[error("{0}")]
    Damaged(String),
    /// Other writers kept interfering with a read or a write. It can be tried again.
    #[error("{0}")]
    Contended(String),
    /// Another live device has registered the key.
    #[error("{} is in use by {}", text::line(key), text::line(holder))]
    #[non_exhaustive]
    KeyInUse {
        /// The key.
        key: String,
        /// The holder's process and host.
        holder: String,
    },
    /// A value can't be reduced with the others.
    #[error(transparent)]
    Misfit(#[from] Misfit),
    /// A reduction has no result: there are no values, or an integer overflows.
    #[error("{0}")]
    Reduce(String),
    /// Too few peers came to a step of `all_reduce`.
    #[error(
        "step {step} timed out after {} s: {} of {peers} peers arrived ({}){}{}",
        timeout.as_secs_f64(), arrived.len(), text::first_of(arrived, 100),
        if elsewhere.is_empty() { "" } else { "; seen elsewhere: " }, text::some_of(elsewhere)
    )]
    #[non_exhaustive]
    Timeout {
        /// The step.
        step: u64,
        /// How many peers it needs.
        peers: usize,
        /// The keys of the peers that came.
        arrived: Vec<String>,
        /// The peers that are at other steps, each as "KEY at step N".
        elsewhere: Vec<String>,
        /// How long it waited.
        timeout: Duration,
    },
    /// A value or a file could not be read or written.
    #[error(transparent)]
    Data(#[from] redpoll_sys::Error),
}

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// The error for `what`, whose format has a `version` that this code does not know.
    pub(crate) fn too_new(what: &str, version: impl fmt::Display) -> Self {
        let version = text::line(&version.to_string());
        Self::Refused(format!("{what} has version {version}, and this Redpoll reads 1: upgrade it"))
    }
}

/// A value that does not fit a reduction.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{headline}\n  {cause}")]
pub struct Misfit {
    pub(crate) key: String,
    pub(crate) headline: String,
    pub(crate) cause: String,
}

impl Misfit {
    /// The value's key.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// What is wrong, and where in the value.
    pub fn cause(&self) -> &str {
        &self.cause
    }
}
