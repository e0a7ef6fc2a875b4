//! What a simulation's clock reads.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Seconds since the run began.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct SimulatedTime {
    /// When the round began.
    began: f64,
    pub(crate) now: f64,
}

impl SimulatedTime {
    /// The reading at the start of the round after `last`, which is at least `interval` after its start.
    pub(crate) fn after(last: Option<Self>, interval: Option<Duration>) -> Self {
        let interval = interval.unwrap_or_default().as_secs_f64();
        let now = last.map_or(0.0, |last| last.now.max(last.began + interval));
        Self { began: now, now }
    }
}
