//! What a worker is told of the run that calls it.

use std::time::Instant;

use redpoll_tensor::Value;

/// A run, as a worker hears of it.
pub struct RunInfo {
    /// The run's id, which stays the same when the run is resumed.
    pub id: String,
    /// Changes each time that the run starts or resumes.
    pub coordinator: String,
    /// The version of the coordinator's app.
    pub version: String,
    /// When the coordinator began. An app that was loaded earlier may be older than its file.
    pub began: Option<Instant>,
    /// What the app hears before its first call.
    pub opening: Value,
}

/// Why a worker whose app has the version `own` can't serve a run whose app has the `other`.
pub fn version_mismatch(own: &str, other: &str) -> Option<String> {
    (own != other).then(|| format!("its app has version {own:?}, and the run's has {other:?}"))
}
