//! The result of a command, whose error is printed for the user.

pub(super) type Result<T = (), E = crate::UserError> = std::result::Result<T, E>;
