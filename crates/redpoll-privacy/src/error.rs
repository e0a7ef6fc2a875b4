//! Why a setting, a request or a reply is refused.

/// Why a privacy setting, or a request under it, is refused.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting or a request breaks a rule. The text says nothing of anyone's data.
    #[error("{0}")]
    Invalid(String),
    /// One more release would exceed the budget.
    #[error("{0}")]
    BudgetSpent(String),
    /// A reply can't go into a sum, as when it holds a NaN. The text may depend on private data.
    #[error("{0}")]
    #[doc(hidden)]
    BadReply(String),
    /// A value could not be read.
    #[error(transparent)]
    Data(#[from] redpoll_sys::Error),
}

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

pub(crate) fn invalid<T>(reason: impl Into<String>) -> Result<T> {
    Err(Error::Invalid(reason.into()))
}

pub(crate) fn bad_reply<T>(reason: impl Into<String>) -> Result<T> {
    Err(Error::BadReply(reason.into()))
}

impl From<redpoll_aggregate::Error> for Error {
    fn from(error: redpoll_aggregate::Error) -> Self {
        match error {
            redpoll_aggregate::Error::Data(error) => Self::Data(error),
            other => Self::Invalid(other.to_string()),
        }
    }
}
