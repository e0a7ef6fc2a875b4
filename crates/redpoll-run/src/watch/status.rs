//! What a live run is doing: one line in a file that it has locked.
//!
//! The lock is not the folder's own, which a look at the wrong moment would keep a new run from taking.

use std::fs::{File, TryLockError};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use redpoll_sys::notice::Notify;
use redpoll_sys::process::lock;
use serde::{Deserialize, Serialize};

use crate::folder::{RESUME, SCRATCH};

const FILE: &str = "status";

/// Where a live run is.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Status {
    pub(crate) round: u64,
    pub(crate) phase: String,
    /// How many of the phase's `calls` have ended.
    pub(crate) done: usize,
    pub(crate) calls: usize,
    /// The clients that have not answered, once they are few.
    pub(crate) out: Vec<String>,
    /// The first line of its last notice, if that came after the last answer.
    pub(crate) notice: String,
}

/// `None` unless a process is playing the run in `out`.
pub fn status(out: &Path) -> Option<Status> {
    let path = out.join(RESUME).join(SCRATCH).join(FILE);
    let file = path.is_file().then(|| File::open(path))?.ok()?;
    let Err(TryLockError::WouldBlock) = file.try_lock_shared() else { return None };
    let mut line = Vec::new();
    BufReader::new(file.take(1 << 20)).read_until(b'\n', &mut line).ok()?;
    // The run may be rewriting the line just now, so a torn one counts as empty.
    Some(serde_json::from_slice(&line).unwrap_or_default())
}

/// The run's side of the file. Nothing depends on it, so it ignores errors.
#[derive(Clone)]
pub(crate) struct StatusFile {
    open: Arc<Mutex<(Option<File>, Status)>>,
    /// Whether the run protects clients, so that the file says only that it is live.
    is_private: bool,
}

impl StatusFile {
    pub(crate) fn new(is_private: bool) -> Self {
        Self { open: Arc::default(), is_private }
    }

    /// The run counts as live until `scratch` is removed, or this process ends.
    pub(crate) fn open(&self, scratch: &Path) {
        let file = File::create(scratch.join(FILE)).ok().filter(|file| file.lock().is_ok());
        *lock(&self.open) = (file, Status::default());
    }

    pub(crate) fn change(&self, change: impl FnOnce(&mut Status)) {
        let (Some(file), status) = &mut *lock(&self.open) else { return };
        if !self.is_private {
            change(status);
        }
        let line = serde_json::to_string(status).unwrap_or_default() + "\n";
        let _ = file.write_all_at(line.as_bytes(), 0);
    }

    /// Shows each notice in the file, and passes it on to `notify`.
    pub(crate) fn also_to(&self, notify: Notify) -> Notify {
        let file = self.clone();
        Arc::new(move |notice| {
            file.change(|status| {
                notice.lines().next().unwrap_or_default().clone_into(&mut status.notice)
            });
            notify(notice);
        })
    }
}
