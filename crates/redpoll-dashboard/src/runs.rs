//! The runs in a folder, and what has been read of each.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use redpoll_aggregate::metrics::first_metrics;
use redpoll_run::watch::{self, History, Record, Status};
use redpoll_sys::process::lock;
use serde_json::{Value as Json, json};

use crate::http_error::HttpError;

/// How deep runs are looked for, and in how many folders.
const MAX_DEPTH: usize = 3;
const MAX_FOLDERS: usize = 10_000;
/// The most metrics to show for a run. Clients name them, so there could be any number.
pub(crate) const MAX_METRICS: usize = 200;

pub(crate) struct Runs {
    root: PathBuf,
    /// A request can only pick one of these, so its text never becomes a path.
    found: Mutex<BTreeMap<String, Arc<WatchedRun>>>,
}

pub(crate) struct WatchedRun {
    out: PathBuf,
    history: Mutex<History>,
}

/// A run's last round, and its status if it is playing.
pub(crate) struct RunOverview {
    pub(crate) name: String,
    pub(crate) last: Result<Option<Record>, String>,
    pub(crate) live: Option<Status>,
}

impl RunOverview {
    pub(crate) fn to_json(&self) -> Json {
        let last = self.last.as_ref().ok().and_then(Option::as_ref);
        json!({
            "name": self.name,
            "round": last.map_or(0, |last| last.round),
            "time": last.and_then(unless_private).map(|last| last.time),
            "stamp": last.map(stamp),
            "error": self.last.as_ref().err(),
            "live": self.live,
        })
    }
}

/// `record`, if it has times and counts.
pub(crate) fn unless_private(record: &Record) -> Option<&Record> {
    record.model_sha256.is_none().then_some(record)
}

/// What tells a round from the others, and from those of another run in the same folder.
fn stamp(record: &Record) -> Json {
    let private = record.model_sha256.as_ref().map(|hash| format!("{} {hash}", record.round));
    private.map_or(record.time.into(), Json::from)
}

fn search(root: &Path) -> Vec<(String, PathBuf)> {
    if watch::is_a_run(root) {
        let whole = root.canonicalize().unwrap_or_default();
        return vec![(whole.file_name().unwrap_or_default().to_string_lossy().into(), root.into())];
    }
    let (mut found, mut queue, mut room) =
        (Vec::new(), VecDeque::from([(PathBuf::new(), 1)]), MAX_FOLDERS);
    while let Some((folder, depth)) = queue.pop_front() {
        let entries = std::fs::read_dir(root.join(&folder)).into_iter().flatten().flatten();
        let shown = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
        let folders = shown.filter(|entry| !entry.file_type().is_ok_and(|kind| kind.is_file()));
        for entry in folders.take(room) {
            let name = folder.join(entry.file_name());
            room -= 1;
            if watch::is_a_run(&entry.path()) {
                found.push((name.to_string_lossy().into(), entry.path()));
            } else if depth < MAX_DEPTH {
                queue.push_back((name, depth + 1));
            }
        }
    }
    found
}

impl Runs {
    pub(crate) fn new(root: PathBuf) -> Self {
        Self { root, found: Mutex::default() }
    }

    fn refresh(&self) -> BTreeMap<String, Arc<WatchedRun>> {
        let (folders, mut found) = (search(&self.root), lock(&self.found));
        let runs = folders.into_iter().map(|(name, out)| {
            let new = || Arc::new(WatchedRun { history: History::of(&out).into(), out });
            let run = found.remove(&name).unwrap_or_else(new);
            (name, run)
        });
        *found = runs.collect();
        found.clone()
    }

    pub(crate) fn list(&self) -> Vec<RunOverview> {
        let overview = |(name, run): (String, Arc<WatchedRun>)| {
            // The status is read first, so that a run shown as ended has its last round too.
            let live = watch::status(&run.out);
            RunOverview {
                name,
                live,
                last: lock(&run.history).last().map_err(|error| error.to_string()),
            }
        };
        self.refresh().into_iter().map(overview).collect()
    }

    pub(crate) fn get(&self, name: &str) -> Option<Arc<WatchedRun>> {
        let known = lock(&self.found).get(name).cloned();
        known.or_else(|| self.refresh().remove(name))
    }
}

impl WatchedRun {
    /// The rounds after number `after`, or else all, as columns. `began` lets the page notice that a new run has
    /// replaced the one in the folder.
    pub(crate) fn curves(&self, after: Option<u64>) -> Result<Json, HttpError> {
        let mut history = lock(&self.history);
        let all = history.records()?;
        let new = &all[all.partition_point(|record| Some(record.round) <= after)..];
        let mut metrics = BTreeMap::<&str, Vec<Option<f64>>>::new();
        for (row, record) in new.iter().enumerate() {
            for (name, value) in first_metrics(&record.metrics, MAX_METRICS) {
                if metrics.len() < MAX_METRICS || metrics.contains_key(name.as_str()) {
                    metrics.entry(name).or_insert_with(|| vec![None; new.len()])[row] =
                        Some(*value);
                }
            }
        }
        let column = |field: fn(&Record) -> Json| new.iter().map(field).collect::<Json>();
        let mut counts = match all.first().and_then(unless_private) {
            Some(_) => json!({
                "seconds": column(|record| record.seconds.into()),
                "clients": column(|record| record.clients.into()),
                "failures": column(|record| record.failures.into()),
            }),
            None => json!({}),
        };
        if new.iter().any(|record| record.epsilon.is_some()) {
            counts["epsilon"] = column(|record| record.epsilon.into());
        }
        Ok(json!({
            "began": all.first().map(stamp),
            "rounds": column(|record| record.round.into()),
            "metrics": metrics,
            "counts": counts,
        }))
    }

    /// The round's line of JSON in the history.
    pub(crate) fn round(&self, number: u64) -> Result<String, HttpError> {
        lock(&self.history).line(number)?.ok_or(HttpError::missing("round"))
    }
}
