//! The file server's time, which all of its clients can agree on.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use redpoll_sys::process::PerProcess;

use crate::Id;

/// How long a reading of the server's clock is used.
const MAX_AGE: Duration = Duration::from_secs(60);
/// Files' times are coarse, so a smaller difference between the clocks counts as none.
const TOLERANCE_MS: u64 = 1500;

pub(super) struct Clock {
    folder: PathBuf,
    last: PerProcess<Option<ClockReading>>,
}

struct ClockReading {
    at: Instant,
    /// This machine's time at the reading.
    local: u64,
    /// How far the server was ahead.
    lead: i64,
}

/// Unix milliseconds.
pub(super) fn millis(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}

impl Clock {
    pub(super) fn new(folder: PathBuf) -> Self {
        Self { folder, last: PerProcess::new() }
    }

    pub(super) fn now(&self) -> u64 {
        let mut last = self.last.lock();
        let local = millis(SystemTime::now());
        let is_fresh = |reading: &ClockReading| {
            // This machine's clock may have been set since the reading.
            let expected = reading.local + reading.at.elapsed().as_millis() as u64;
            reading.at.elapsed() < MAX_AGE && expected.abs_diff(local) < TOLERANCE_MS
        };
        if !last.as_ref().is_some_and(is_fresh) {
            *last = self.lead().map(|lead| ClockReading { at: Instant::now(), local, lead });
        }
        local.saturating_add_signed(last.as_ref().map_or(0, |reading| reading.lead))
    }

    /// How far the server's clock is ahead, from the time of a new file. `None` if the folder is
    /// missing or read-only.
    fn lead(&self) -> Option<i64> {
        let path = self.folder.join(format!(".clock-{}", Id::new().ok()?));
        let before = millis(SystemTime::now());
        let made = File::create_new(&path).ok()?.metadata().and_then(|file| file.modified());
        let after = millis(SystemTime::now());
        let _ = fs::remove_file(path);
        let server = millis(made.ok()?);
        let lead = server as i64 - server.clamp(before.min(after), after) as i64;
        Some(if lead.unsigned_abs() < TOLERANCE_MS { 0 } else { lead })
    }
}
