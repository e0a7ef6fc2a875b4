//! The error for files and for the values in them, which users know as `DataError`.

use std::io;
use std::path::{Path, PathBuf};

use crate::text;

/// What can go wrong with a model, a value or a file that holds one.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The system refused to read or write a file.
    #[error("cannot {action} {}: {cause}", text::path(path))]
    #[non_exhaustive]
    Io {
        /// What was tried, as a verb.
        action: &'static str,
        /// The file.
        path: PathBuf,
        /// The system's reason.
        cause: io::Error,
    },
    /// A file was read, but is not what it should be.
    #[error("{}: {reason}", text::path(path))]
    #[non_exhaustive]
    BadFile {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// A tensor, model or value breaks a rule or a limit.
    #[error("{0}")]
    Invalid(String),
    /// The user asked to stop.
    #[error("interrupted")]
    Interrupted,
}

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    #[doc(hidden)]
    pub fn invalid(reason: impl Into<String>) -> Self {
        Self::Invalid(reason.into())
    }

    /// Adds `path` to an error that names no file yet.
    #[doc(hidden)]
    pub fn in_file(self, path: &Path) -> Self {
        match self {
            Self::Invalid(reason) => Self::BadFile { path: path.to_owned(), reason },
            other => other,
        }
    }
}

/// Whether a write failed for lack of room: on the disk, in a quota, or under a limit on files' size.
pub fn is_full(error: &io::Error) -> bool {
    use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge)
}

/// Adds the action and the path to an I/O error.
pub trait IoContext<T> {
    /// Reads as "cannot `action` `path`".
    fn cannot(self, action: &'static str, path: &Path) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn cannot(self, action: &'static str, path: &Path) -> Result<T> {
        // An error from reading the source of a copy arrives wrapped here, and keeps its own path.
        self.map_err(|error| match error.downcast::<Error>() {
            Ok(inner) => inner,
            Err(cause) => Error::Io { action, path: path.to_owned(), cause },
        })
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}
