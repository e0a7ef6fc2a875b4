//! The errors of aggregation.

use std::fmt;

use redpoll_sys::text;
use redpoll_tensor::Mismatch;

use crate::Label;

/// An error from the user's own code.
pub type UserError = Box<dyn std::error::Error + Send + Sync>;

/// Why updates were not combined. The aggregator is as it was before the call.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An update was refused.
    #[error(transparent)]
    BadUpdate(#[from] BadUpdate),
    /// A strategy, an option or the given model is not valid.
    #[error("{0}")]
    Invalid(String),
    /// The round has too few updates, or no finite result.
    #[error("{0}")]
    Round(String),
    /// The user's own strategy failed.
    #[error("the strategy failed: {0}")]
    Strategy(UserError),
    /// A model could not be read or stored.
    #[error(transparent)]
    Data(#[from] redpoll_sys::Error),
}

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An update that was refused.
#[derive(Clone, Debug)]
pub struct BadUpdate {
    peer: String,
    tensor: Option<String>,
    headline: String,
    cause: String,
}

impl BadUpdate {
    #[doc(hidden)]
    pub fn new(peer: &Label, cause: impl ToString) -> Self {
        let headline = format!("{peer} is refused");
        Self { peer: peer.name(), tensor: None, headline, cause: cause.to_string() }
    }

    pub(crate) fn in_tensor(peer: &Label, tensor: &str, fault: &str) -> Self {
        let cause = format!("tensor {} {fault}", text::line(tensor));
        Self { tensor: Some(tensor.to_owned()), ..Self::new(peer, cause) }
    }

    pub(crate) fn mismatch(peer: &Label, reference: &Label, mismatch: &Mismatch) -> Self {
        let tensor = Some(mismatch.tensor().to_owned());
        Self { tensor, ..Self::new(peer, mismatch) }.beside(peer, reference)
    }

    /// The same refusal, with a headline that names the reference too.
    pub(crate) fn beside(self, peer: &Label, reference: &Label) -> Self {
        Self { headline: format!("{peer} does not match {reference}"), ..self }
    }

    /// Who sent it: a peer's name, a file's path, or an index in a list.
    pub fn peer(&self) -> &str {
        &self.peer
    }

    /// The tensor at fault, if one is.
    pub fn tensor(&self) -> Option<&str> {
        self.tensor.as_deref()
    }

    /// What is wrong.
    pub fn cause(&self) -> &str {
        &self.cause
    }
}

impl fmt::Display for BadUpdate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n  {}", self.headline, self.cause)
    }
}

impl std::error::Error for BadUpdate {}
