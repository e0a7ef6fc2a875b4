//! Finds the runs in a folder, and keeps what has been read of each.

use std::collections::{BTreeMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use redpoll_run::watch::{self, History, RunOverview, RunWatcher};
use redpoll_sys::process::lock;

/// How deep runs are looked for, and in how many folders.
const MAX_DEPTH: usize = 3;
const MAX_FOLDERS: usize = 10_000;

pub(crate) struct Runs {
    root: PathBuf,
    /// A request can only pick one of these, so its text never becomes a path.
    found: Mutex<BTreeMap<String, Arc<WatchedRun>>>,
}

/// Each part has its own lock, so that reading a long history does not hold up the list of runs.
pub(crate) struct WatchedRun {
    watcher: Mutex<RunWatcher>,
    pub(crate) history: Mutex<History>,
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
            let new = || {
                let (watcher, history) = (RunWatcher::new(&out).into(), History::of(&out).into());
                Arc::new(WatchedRun { watcher, history })
            };
            let run = found.remove(&name).unwrap_or_else(new);
            (name, run)
        });
        *found = runs.collect();
        found.clone()
    }

    /// How each run stands, by its name.
    pub(crate) fn overviews(&self) -> BTreeMap<String, RunOverview> {
        self.refresh()
            .into_iter()
            .map(|(name, run)| (name, lock(&run.watcher).overview()))
            .collect()
    }

    pub(crate) fn get(&self, name: &str) -> Option<Arc<WatchedRun>> {
        let known = lock(&self.found).get(name).cloned();
        known.or_else(|| self.refresh().remove(name))
    }
}
