//! What a worker is told of the run that calls it.

use std::time::Instant;

use redpoll_tensor::Value;

use crate::apps::RunHeader;

/// A run, as a worker hears of it.
pub struct RunInfo {
    /// The run's id, which stays the same when the run is resumed.
    pub id: String,
    /// Changes each time that the run starts or resumes.
    pub coordinator: String,
    /// Its app, and what it asks of the worker's.
    pub header: RunHeader,
    /// When the coordinator began. An app that was loaded earlier may be older than its file.
    pub began: Option<Instant>,
    /// What the app hears before its first call.
    pub opening: Value,
}
