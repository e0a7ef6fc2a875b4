//! Waiting by looking again, since neither NFS nor Redis delivers every notification.

use std::time::{Duration, Instant};

use crate::{Result, interrupt};

const SHORTEST: Duration = Duration::from_micros(500);
const LONGEST: Duration = Duration::from_millis(200);

/// A wait whose pauses grow with it, so it overshoots by a tenth at most.
pub struct Wait {
    start: Instant,
}

impl Wait {
    /// One that starts now.
    pub fn start() -> Self {
        Self { start: Instant::now() }
    }

    /// How long it has lasted.
    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// Sleeps until the next look. Fails on Ctrl-C.
    pub fn pause(&self) -> Result<()> {
        self.pause_at_most(Duration::MAX)
    }

    /// As [`Wait::pause`], for one who must look again within `most`.
    pub fn pause_at_most(&self, most: Duration) -> Result<()> {
        std::thread::sleep((self.elapsed() / 10).clamp(SHORTEST, LONGEST).min(most));
        interrupt::check()
    }
}
