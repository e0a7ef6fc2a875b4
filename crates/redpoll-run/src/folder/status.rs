//! `status.json`: the round that a run is to reach, and whether it is running, or how it has ended.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use redpoll_sys::{atomic, interrupt};
use serde::{Deserialize, Serialize};

use crate::Error;

const FILE: &str = "status.json";
const FORMAT: u64 = 1;
const MAX_BYTES: u64 = 16 << 20;
/// The most clients whose failures it holds.
const MOST_FAILURES: usize = 100;

/// How the latest start of a run has gone.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RunCondition {
    /// A process is running it.
    Running,
    /// It has had its last round, or has ended early by its own rule.
    Finished,
    /// Its user has stopped it, or its privacy budget has.
    Stopped,
    /// An error has ended it.
    Failed,
    /// Its process ended without a word. No file says this: it follows from a `Running` without a process.
    Killed,
    /// Its folder does not say, as with a backup or a run of the first release.
    #[default]
    Unknown,
}

/// The content of the file.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(crate) struct StatusRecord {
    pub(crate) format: u64,
    pub(crate) state: RunCondition,
    pub(crate) last_round: Option<u64>,
    pub(crate) cause: Option<String>,
    /// The causes of the first clients that have made a round fail, and how many those are in all.
    pub(crate) failures: BTreeMap<String, String>,
    pub(crate) failure_count: usize,
    /// This field and the next two are for readers that have no checkpoint to read them from.
    pub(crate) settings: BTreeMap<String, String>,
    pub(crate) is_private: bool,
    pub(crate) epsilon_budget: Option<f64>,
}

impl StatusRecord {
    /// That of the run in `out`, unless it has none that this release can read.
    pub(crate) fn of(out: &Path) -> Option<Self> {
        let (path, mut bytes) = (Some(out.join(FILE)).filter(|it| it.is_file())?, Vec::new());
        File::open(path).ok()?.take(MAX_BYTES).read_to_end(&mut bytes).ok()?;
        serde_json::from_slice(&bytes).ok().filter(|record: &Self| record.format == FORMAT)
    }
}

/// Keeps the file true while a run has its folder. When this is dropped, it records how the run has ended.
pub(crate) struct StatusWriter {
    path: PathBuf,
    record: StatusRecord,
    process: u32,
}

impl StatusWriter {
    /// Says that the run in `out` is running, with the rest of `record`.
    pub(crate) fn begin(out: &Path, record: StatusRecord) -> Self {
        let record = StatusRecord { format: FORMAT, state: RunCondition::Running, ..record };
        let writer = Self { path: out.join(FILE), record, process: std::process::id() };
        writer.write();
        writer
    }

    /// Opens the record in `out` to correct it. `None` unless it has this `state`, and `last` as its last round.
    pub(crate) fn reopen(out: &Path, state: RunCondition, last: u64) -> Option<Self> {
        let record =
            StatusRecord::of(out).filter(|it| (it.state, it.last_round) == (state, Some(last)))?;
        Some(Self { path: out.join(FILE), record, process: std::process::id() })
    }

    pub(crate) fn set_last_round(&mut self, last: u64) {
        if self.record.last_round.replace(last) != Some(last) {
            self.write();
        }
    }

    /// The run ends after `round`. `early` says why, if it has stopped itself.
    pub(crate) fn on_end(&mut self, round: u64, early: Option<String>) {
        let is_at_last = self.record.last_round.is_some_and(|last| round >= last);
        if is_at_last || early.is_some() {
            (self.record.state, self.record.cause) =
                (RunCondition::Finished, early.filter(|_| !is_at_last));
        }
    }

    /// The run ends with `error`. Under privacy its text stays out, since it may name clients.
    pub(crate) fn on_error(&mut self, error: &Error) {
        let record = &mut self.record;
        (record.state, record.cause) = match error {
            _ if interrupt::check().is_err() => (RunCondition::Stopped, None),
            Error::BudgetSpent(_) if record.is_private => {
                (RunCondition::Stopped, Some("a privacy budget is spent".into()))
            }
            _ if record.is_private => (RunCondition::Failed, None),
            Error::BudgetSpent(why) => (RunCondition::Stopped, Some(why.clone())),
            Error::RoundFailed(failed) => {
                record.failures = failed.failures.clone().into_iter().take(MOST_FAILURES).collect();
                record.failure_count = failed.failures.len();
                (RunCondition::Failed, Some(failed.headline()))
            }
            other => (RunCondition::Failed, Some(other.to_string())),
        };
    }

    /// A failure to write, as on a full disk, does not stop the run. The old file is then removed, since it
    /// would give a wrong state.
    fn write(&self) {
        let text = serde_json::to_string_pretty(&self.record).unwrap_or_default();
        if atomic::write(&self.path, |file| writeln!(file, "{text}")).is_err() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl Drop for StatusWriter {
    fn drop(&mut self) {
        if self.record.state == RunCondition::Running {
            self.record.state = RunCondition::Stopped;
        }
        // A fork leaves the file to its parent.
        if self.process == std::process::id() {
            self.write();
        }
    }
}
