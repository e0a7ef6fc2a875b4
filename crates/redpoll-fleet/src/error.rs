//! The errors of a fleet.

use redpoll_sys::text;
use redpoll_worker::{CallError, Fault};
use tonic::{Code, Status};

use crate::wire::Failure;
use crate::wire::failure::Cause;

/// What can go wrong in a fleet. No text here holds a token.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting or a request breaks a rule or a limit.
    #[error("{0}")]
    Invalid(String),
    /// The token, or the worker, does not allow it.
    #[error("{0}")]
    AccessDenied(String),
    /// The other end's certificate is not the one expected.
    #[error("{0}")]
    Untrusted(String),
    /// There is no connection.
    #[error("{0}")]
    Unreachable(String),
    /// The session's worker, or the connection to it, is gone.
    #[error("{0}")]
    Lost(String),
    /// No worker came in time, or the lease has run out.
    #[error("{0}")]
    Timeout(String),
    /// The scratch folder has no such file.
    #[error("{0}")]
    NoSuchFile(String),
    /// A function gave no result.
    #[error(transparent)]
    Call(#[from] CallError),
    /// The other end has trouble of its own, or breaks the protocol.
    #[error("{0}")]
    Other(String),
    /// This process's worker can't go on.
    #[error(transparent)]
    Runner(redpoll_runner::Error),
    /// A file or a value could not be read or written here.
    #[error(transparent)]
    Data(#[from] redpoll_sys::Error),
}

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn garbled(what: &str) -> Self {
        Self::Other(format!("the other end breaks the protocol: {what}"))
    }

    /// Whether a new connection may work. A wrong certificate after a right one can be a network's
    /// login page.
    pub(crate) fn is_transient(&self, has_connected: bool) -> bool {
        matches!(self, Self::Unreachable(_) | Self::Other(_))
            || has_connected && matches!(self, Self::Untrusted(_))
    }

    pub(crate) fn is_interrupted(&self) -> bool {
        matches!(self, Self::Data(redpoll_sys::Error::Interrupted))
    }
}

impl From<redpoll_runner::Error> for Error {
    fn from(error: redpoll_runner::Error) -> Self {
        match error {
            redpoll_runner::Error::Call(error) => Self::Call(error),
            redpoll_runner::Error::Data(error) => Self::Data(error),
            other => Self::Runner(other),
        }
    }
}

impl From<redpoll_worker::Error> for Error {
    fn from(error: redpoll_worker::Error) -> Self {
        redpoll_runner::Error::from(error).into()
    }
}

impl From<Error> for redpoll_runner::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Runner(error) => error,
            Error::Data(error) => Self::Data(error),
            other => Self::Fleet(other.into()),
        }
    }
}

/// The innermost cause, which says the most.
pub(crate) fn cause(mut error: &dyn std::error::Error) -> String {
    while let Some(inner) = error.source() {
        error = inner;
    }
    let message = error.to_string();
    // rustls and hyper use these words when the peer has closed, and they sound like local faults.
    let is_an_end = ["close_notify", "channel closed"].iter().any(|words| message.contains(words));
    if is_an_end { "the other end has closed it".into() } else { text::line(&message) }
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        let message = text::block(status.message());
        if let Some(source) = std::error::Error::source(&status) {
            return Self::Unreachable(format!("the connection is lost: {}", cause(source)));
        }
        match status.code() {
            Code::InvalidArgument | Code::ResourceExhausted => Self::Invalid(message),
            Code::Unauthenticated | Code::PermissionDenied | Code::AlreadyExists => {
                Self::AccessDenied(message)
            }
            Code::Unimplemented => Self::Invalid(
                "the other end is no Redpoll, or speaks another protocol: upgrade the older".into(),
            ),
            Code::FailedPrecondition | Code::OutOfRange => Self::Other(message),
            _ if message.contains("channel closed") => {
                Self::Unreachable("the connection is closed".into())
            }
            _ => Self::Unreachable(format!("the connection is lost: {message}")),
        }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        match error {
            Error::Invalid(message) => Self::invalid_argument(message),
            Error::AccessDenied(message) => Self::permission_denied(message),
            other => Self::failed_precondition(other.to_string()),
        }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        let message = text::block(&Fault::new("", &failure.message).detail);
        match failure.cause() {
            Cause::Other => Self::Other(message),
            Cause::Invalid => Self::Invalid(message),
            Cause::Denied => Self::AccessDenied(message),
            Cause::NoSuchFile => Self::NoSuchFile(message),
            Cause::Raised => CallError::from(Fault::new(failure.kind, &message)).into(),
            Cause::Crashed => CallError::Crashed(message).into(),
            Cause::CallTimeout => CallError::Timeout(message).into(),
            Cause::Timeout => Self::Timeout(message),
            Cause::Lost => Self::Lost(message),
            Cause::TurnedAway => redpoll_runner::Error::TurnedAway(message).into(),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let mut message = Fault::new("", &error.to_string()).detail;
        let (cause, kind) = match error {
            Error::Invalid(_) | Error::Data(redpoll_sys::Error::Invalid(_)) => {
                (Cause::Invalid, None)
            }
            Error::AccessDenied(_) => (Cause::Denied, None),
            Error::NoSuchFile(_) => (Cause::NoSuchFile, None),
            Error::Call(CallError::Raised { type_name, .. }) => (Cause::Raised, Some(type_name)),
            Error::Call(CallError::Crashed(_)) => (Cause::Crashed, None),
            Error::Call(CallError::Timeout(_)) => (Cause::CallTimeout, None),
            Error::Timeout(_) => (Cause::Timeout, None),
            Error::Lost(_) => (Cause::Lost, None),
            Error::Runner(redpoll_runner::Error::TurnedAway(why)) => {
                message = why;
                (Cause::TurnedAway, None)
            }
            _ => (Cause::Other, None),
        };
        Self { cause: cause.into(), message, kind: kind.unwrap_or_default() }
    }
}
