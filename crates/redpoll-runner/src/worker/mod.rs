//! A process on a device that serves one client, however its calls reach it.

mod executor;

use std::path::{Path, PathBuf};

use redpoll_store::file_name;
use redpoll_tensor::Dict;

pub(crate) use executor::Executor;

/// A worker's settings. Make it with [`Worker::new`] and set what you need.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Worker {
    /// The client that it is.
    pub name: String,
    /// Where it keeps that client's state; by default `.redpoll/NAME`.
    pub dir: PathBuf,
    /// What it computes on.
    pub device: String,
    /// The threads of its math libraries, whose sums depend on it; by default all.
    pub threads: Option<usize>,
    /// Entries that override the run's config, and never leave the device.
    pub set: Dict,
    /// Whether the coordinator hears a failure's text, which may hold private data, or only its type.
    pub send_tracebacks: bool,
    /// Whether it stops once a run has ended.
    pub once: bool,
}

impl Worker {
    /// A worker on the CPU that serves run after run.
    pub fn new(name: impl Into<String>) -> Self {
        let name = name.into();
        let is_plain = (1..=100).contains(&name.len())
            && !name.starts_with('.')
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        Self {
            dir: Path::new(".redpoll").join(if is_plain { name.clone() } else { file_name(&name) }),
            name,
            device: "cpu".into(),
            threads: None,
            set: Dict::new(),
            send_tracebacks: false,
            once: false,
        }
    }
}
