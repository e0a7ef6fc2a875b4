//! `runs/` in a worker's folder: for each run, which code and config it has had, and how often it has trained.

use std::fs;
use std::path::{Path, PathBuf};

use redpoll_sys::names::file_name;
use redpoll_sys::seconds::unix_now;
use redpoll_sys::{IoContext, Result, atomic};
use redpoll_tensor::codec::sealed::Format;
use redpoll_tensor::record;
use serde::{Deserialize, Serialize};

use crate::apps::AppIdentity;
use crate::policy::WorkerPolicy;

const FORMAT: Format = Format { name: "record of a served run", version: 1 };
const RUNS: &str = "runs";
/// The most changes in a record. The oldest go first; the audit has them all.
const MAX_CHANGES: usize = 100;

/// What a worker has served a run with, from some time on.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ServedWith {
    /// The app.
    pub app: AppIdentity,
    /// Whether the app was shipped, and not the site's own.
    pub is_shipped: bool,
    /// The run's config, as JSON.
    pub config: String,
    /// The site's policy.
    pub policy: WorkerPolicy,
}

/// A model that a run has delivered.
#[derive(Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct DeliveredModel {
    pub round: u64,
    /// The hash that the run's history has for it.
    pub sha256: String,
    /// Where it was saved, or where it was moved to make room for a later model.
    pub path: String,
}

/// What a worker remembers of one run.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ServedRun {
    /// The run's id.
    pub id: String,
    /// Each change, with its Unix time.
    pub served_with: Vec<(f64, ServedWith)>,
    /// How often it has trained under `--max-rounds`.
    pub trainings: u64,
    #[allow(missing_docs)]
    pub delivered: Option<DeliveredModel>,
}

impl ServedRun {
    fn path(dir: &Path, id: &str) -> PathBuf {
        dir.join(RUNS).join(file_name(id))
    }

    fn open(path: &Path) -> Result<Self> {
        record::from_value(FORMAT.open(path)?.copied()?).map_err(|error| error.in_file(path))
    }

    /// The records in the worker's folder `dir`, the oldest first.
    pub fn all(dir: &Path) -> Result<Vec<Self>> {
        let entries = fs::read_dir(dir.join(RUNS)).into_iter().flatten().flatten();
        let entries = entries.filter(|it| !it.file_name().to_string_lossy().starts_with('.'));
        let mut runs = entries.map(|it| Self::open(&it.path())).collect::<Result<Vec<_>>>()?;
        let began = |run: &Self| run.served_with.first().map_or(0.0, |(time, _)| *time);
        runs.sort_by(|a, b| began(a).total_cmp(&began(b)));
        Ok(runs)
    }

    /// The record of the run with this `id`, or a new one.
    pub(crate) fn of(dir: &Path, id: &str) -> Result<Self> {
        let path = Self::path(dir, id);
        match path.try_exists().cannot("open", &path)? {
            true => Self::open(&path),
            false => Ok(Self { id: id.into(), ..Self::default() }),
        }
    }

    pub(crate) fn save(&self, dir: &Path) -> Result<()> {
        atomic::make_private_folder(&dir.join(RUNS))?;
        FORMAT.save_private(record::to_value(self), &Self::path(dir, &self.id))
    }

    /// Notes what the run is served with now, and gives whether that has changed.
    pub(crate) fn note(&mut self, now: ServedWith) -> bool {
        let is_news = self.served_with.last().is_none_or(|(_, last)| *last != now);
        if is_news {
            self.served_with.drain(..self.served_with.len().saturating_sub(MAX_CHANGES - 1));
            self.served_with.push((unix_now(), now));
        }
        is_news
    }
}
