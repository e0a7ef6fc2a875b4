//! Waiting by looking again, since neither NFS nor Redis delivers every notification.

use std::time::{Duration, Instant};

use redpoll_tensor::{Result, interrupt};

/// A wait whose pauses grow with it, so it overshoots by a tenth at most.
pub struct Wait {
    start: Instant,
}

impl Wait {
    /// The longest pause.
    pub const LONGEST: Duration = Duration::from_millis(200);

    /// One that starts now.
    pub fn start() -> Self {
        Self { start: Instant::now() }
    }

    /// How long it has lasted.
    pub fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }

    /// The time until the next look.
    pub fn next_pause(&self) -> Duration {
        (self.elapsed() / 10).clamp(Duration::from_micros(500), Self::LONGEST)
    }

    /// Sleeps until the next look. Fails on Ctrl-C.
    pub fn pause(&self) -> Result<()> {
        std::thread::sleep(self.next_pause());
        interrupt::check()
    }
}
