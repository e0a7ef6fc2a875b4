//! The pauses of a polling loop. Stores are polled, since NFS and Redis both lose notifications.

use std::time::{Duration, Instant};

use crate::{Result, interrupt};

const SHORTEST: Duration = Duration::from_micros(500);
const LONGEST: Duration = Duration::from_millis(200);

/// A polling wait. Each pause is a tenth of the time waited so far, from 0.5 ms to 200 ms.
pub struct Wait {
    start: Instant,
}

impl Wait {
    /// A wait that starts now.
    pub fn start() -> Self {
        Self { start: Instant::now() }
    }

    /// How long it has lasted.
    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// Sleeps until the next poll. Fails on Ctrl-C.
    pub fn pause(&self) -> Result<()> {
        self.pause_at_most(Duration::MAX)
    }

    /// As [`Wait::pause`], but sleeps no longer than `most`.
    pub fn pause_at_most(&self, most: Duration) -> Result<()> {
        std::thread::sleep((self.elapsed() / 10).clamp(SHORTEST, LONGEST).min(most));
        interrupt::check()
    }
}
