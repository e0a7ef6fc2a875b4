//! The error messages that several file formats share.

use std::io;

use redpoll_sys::{Error, text};

/// Says that a problem is in the tensor `name`.
pub(super) fn in_tensor(name: &str) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::Invalid(reason) => Error::Invalid(format!("tensor {}: {reason}", text::line(name))),
        other => other,
    }
}

pub(super) fn truncated(needed: impl std::fmt::Display, len: impl std::fmt::Display) -> Error {
    Error::invalid(format!(
        "truncated: it needs {needed} bytes and has {len}; copy or download it again"
    ))
}

/// Tells a failure to read the file from a failure to unpack it.
pub(super) fn unreadable(error: io::Error) -> Error {
    error.downcast().unwrap_or_else(damaged_archive)
}

pub(super) fn damaged_archive(how: impl ToString) -> Error {
    Error::invalid(format!("the archive is truncated or damaged: {}", text::line(&how.to_string())))
}
