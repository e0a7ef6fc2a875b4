//! Seconds that a user gives, as a `Duration`.

use std::time::{Duration, SystemTime};

/// Why a number of seconds is not a valid duration.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BadSeconds {
    /// It is below 0, or NaN.
    Negative,
    /// It is 2^64 or more.
    TooLong,
}

/// The duration of `seconds`. A positive number never rounds to zero.
pub fn duration(seconds: f64) -> Result<Duration, BadSeconds> {
    match Duration::try_from_secs_f64(seconds) {
        Ok(time) if seconds > 0.0 => Ok(time.max(Duration::from_nanos(1))),
        Ok(time) => Ok(time),
        Err(_) if seconds > 0.0 => Err(BadSeconds::TooLong),
        Err(_) => Err(BadSeconds::Negative),
    }
}

/// The time now, in Unix seconds with three decimals.
pub fn unix_now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as f64 / 1e3
}
