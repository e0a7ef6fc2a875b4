//! What a running run is doing: one line in a file that it has locked.
//!
//! The lock is not the folder's own, since a reader that tested that lock could keep a new run from taking it.

use std::collections::BTreeMap;
use std::fs::{File, TryLockError};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use redpoll_sys::notice::Notify;
use redpoll_sys::process::{self, lock};
use redpoll_worker::apps::Obstacle;
use serde::{Deserialize, Serialize};

use crate::folder::{RESUME, SCRATCH};

const FILE: &str = "status";
const MAX_LINE: u64 = 4 << 20;
/// The most clients that each of the lists names.
const MOST_NAMED: usize = 10;
/// Finding the obstacles takes a look at every worker, so it is not done for each reply.
const OBSTACLES_INTERVAL: Duration = Duration::from_millis(200);

/// Where a running run is.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct LiveStatus {
    /// Whether the run protects whole clients. The run then fills in nothing else but `process`.
    pub is_private: bool,
    /// The run's process: its `id_space` and its id. A fork of it holds the lock too, and may outlive it.
    #[serde(skip_serializing_if = "Option::is_none")]
    process: Option<(String, u32)>,
    round: u64,
    /// The hook that is being called, or `mask` or `open` in a secure sum.
    phase: String,
    /// How many of the phase's `calls` have ended.
    done: usize,
    calls: usize,
    /// The first of the clients that have not answered.
    out: Vec<String>,
    /// The first line of the run's last notice, if that came after the last answer.
    notice: String,
    /// How many tries of the phase have failed, and why the last one did.
    retry: Option<(u64, String)>,
    /// The first of the clients that have failed in the phase, with the causes.
    failures: BTreeMap<String, String>,
    /// How many have failed in all.
    failure_count: usize,
    /// The first of the workers that don't serve the run: `approval`, `code` or `terms`, and the cause.
    obstacles: BTreeMap<String, (String, String)>,
}

/// `None` unless a process is running the run in `out`. Fails if this user may not find out.
pub(super) fn live_status(out: &Path) -> io::Result<Option<LiveStatus>> {
    let path = out.join(RESUME).join(SCRATCH).join(FILE);
    let opened = path.metadata().and_then(|it| it.is_file().then(|| File::open(path)).transpose());
    let mut file = match opened {
        Ok(Some(file)) => file,
        Err(error) if error.kind() == ErrorKind::PermissionDenied => return Err(error),
        _ => return Ok(None),
    };
    let Err(TryLockError::WouldBlock) = file.try_lock_shared() else { return Ok(None) };
    // The run may be rewriting the line just now.
    for _ in 0..3 {
        let mut line = Vec::new();
        file.rewind()?;
        BufReader::new((&file).take(MAX_LINE)).read_until(b'\n', &mut line)?;
        if let Ok(mut status) = serde_json::from_slice::<LiveStatus>(&line) {
            let is_gone = |(space, id): (String, u32)| {
                Some(space) == process::id_space() && process::is_gone(id.into())
            };
            return Ok((!status.process.take().is_some_and(is_gone)).then_some(status));
        }
    }
    Ok(Some(LiveStatus::default()))
}

/// The run's side of the file. Nothing depends on the file, so errors are ignored.
#[derive(Clone)]
pub(crate) struct LiveStatusFile {
    open: Arc<Mutex<Option<OpenStatusFile>>>,
    is_private: bool,
}

struct OpenStatusFile {
    file: File,
    status: LiveStatus,
    obstacles_at: Option<Instant>,
}

impl LiveStatusFile {
    pub(crate) fn new(is_private: bool) -> Self {
        Self { open: Arc::default(), is_private }
    }

    /// The run counts as running until `scratch` is removed, or this process ends.
    pub(crate) fn open(&self, scratch: &Path) {
        let process = process::id_space().map(|space| (space, std::process::id()));
        let status = LiveStatus { is_private: self.is_private, process, ..LiveStatus::default() };
        let open = File::create(scratch.join(FILE)).map(|file| OpenStatusFile {
            file,
            status,
            obstacles_at: None,
        });
        // The line comes before the lock, so that no reader takes a private run for a plain one.
        *lock(&self.open) = open.ok().inspect(write_line).filter(|it| it.file.lock().is_ok());
    }

    fn change(&self, change: impl FnOnce(&mut LiveStatus)) {
        if let Some(open) = lock(&self.open).as_mut().filter(|_| !self.is_private) {
            change(&mut open.status);
            write_line(open);
        }
    }

    /// Forgets the calls, the failures and the retries of the phase that has ended.
    pub(crate) fn on_phase_end(&self) {
        self.change(|status| {
            (status.calls, status.retry, status.failures, status.failure_count) = Default::default()
        });
    }

    /// `done` of the `calls` of this `phase` have ended. The clients that are `out` have not answered.
    pub(crate) fn on_progress<'a>(
        &self,
        round: u64,
        phase: &str,
        (done, calls): (usize, usize),
        out: impl Iterator<Item = &'a String>,
    ) {
        self.change(|status| {
            (status.round, status.done, status.calls) = (round, done, calls);
            phase.clone_into(&mut status.phase);
            status.out = out.take(MOST_NAMED).cloned().collect();
            status.notice.clear();
        });
    }

    /// Notes that the call of `client` has failed for `cause`, or has succeeded. `count` is how many clients
    /// have now failed. The file is not written until the next call of `on_progress`.
    pub(crate) fn on_result(&self, client: &str, cause: Option<&String>, count: usize) {
        if let Some(open) = lock(&self.open).as_mut().filter(|_| !self.is_private) {
            open.status.failure_count = count;
            let failures = &mut open.status.failures;
            failures.remove(client);
            let cause = cause.filter(|_| failures.len() < MOST_NAMED);
            failures.extend(cause.map(|cause| (client.to_owned(), cause.clone())));
        }
    }

    /// So many `tries` of the phase have failed, the last one for this `reason` and with these `failures`.
    pub(crate) fn on_retry(&self, tries: u64, reason: &str, failures: &BTreeMap<String, String>) {
        self.change(|status| {
            (status.retry, status.failure_count) =
                (Some((tries, reason.to_owned())), failures.len());
            let first = failures.iter().take(MOST_NAMED);
            status.failures =
                first.map(|(client, cause)| (client.clone(), cause.clone())).collect();
        });
    }

    /// Shows the workers that don't serve the run. If that has just been done, `all` is not even iterated.
    pub(crate) fn show_obstacles<'a>(&self, all: impl Iterator<Item = (&'a String, Obstacle)>) {
        match lock(&self.open).as_mut() {
            Some(open) if open.obstacles_at.is_none_or(|at| at.elapsed() > OBSTACLES_INTERVAL) => {
                open.obstacles_at = Some(Instant::now())
            }
            _ => return,
        }
        let described = |(name, obstacle): (&String, Obstacle)| {
            let kind = match obstacle {
                Obstacle::Unapproved(_) => "approval",
                Obstacle::Code(_) => "code",
                Obstacle::Terms(_) => "terms",
            };
            (name.clone(), (kind.to_owned(), obstacle.to_string()))
        };
        let obstacles = all.take(MOST_NAMED).map(described).collect();
        self.change(|status| status.obstacles = obstacles);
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

fn write_line(OpenStatusFile { file, status, .. }: &OpenStatusFile) {
    let line = serde_json::to_string(status).unwrap_or_default() + "\n";
    let _ = file.write_all_at(line.as_bytes(), 0);
}
