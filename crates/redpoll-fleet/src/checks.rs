//! Checks the times and names that come in messages.

use std::time::Duration;

use crate::{Error, Result};

/// Converts seconds from a message. 10^9 seconds or more give `None`, which means no limit.
pub(crate) fn duration(seconds: Option<f64>) -> Result<Option<Duration>> {
    match seconds {
        Some(seconds) if seconds.is_nan() || seconds < 0.0 => {
            Err(Error::Invalid(format!("{seconds} is no number of seconds")))
        }
        _ => Ok(seconds.filter(|seconds| *seconds < 1e9).map(Duration::from_secs_f64)),
    }
}

/// Fails unless `text` has the length of a name.
pub(crate) fn check_name(what: &str, text: &str) -> Result<()> {
    redpoll_sys::names::check_name(what, text).map_err(Error::Invalid)
}
