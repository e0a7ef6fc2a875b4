//! A worker's folder, which one worker has at a time.

use std::fs;
use std::path::PathBuf;

use redpoll_sys::lock::Lock;
use redpoll_sys::names::file_name;
use redpoll_sys::{IoContext, atomic, text};

use crate::{Error, Result, Worker};

pub(super) struct WorkerFolder {
    pub(super) dir: PathBuf,
    /// For temporary files. It is removed when the worker stops.
    pub(super) scratch: PathBuf,
    _lock: Lock,
}

impl WorkerFolder {
    pub(super) fn take(worker: &Worker) -> Result<Self> {
        let dir = std::path::absolute(&worker.dir).cannot("use the folder", &worker.dir)?;
        fs::create_dir_all(&dir).cannot("make the folder", &dir)?;
        let Some(_lock) = Lock::try_take(&dir.join("redpoll.lock"))? else {
            let dir = text::path(&dir);
            return Err(Error::InUse(format!(
                "{dir} is in use by another worker: give this one another name or dir"
            )));
        };
        let scratch = worker.scratch();
        let _ = fs::remove_dir_all(&scratch);
        atomic::make_private_folder(&scratch)?;
        Ok(Self { dir, scratch, _lock })
    }

    /// Where the client keeps its state for the run with this `id`.
    pub(super) fn state_of(&self, id: &str) -> PathBuf {
        self.dir.join("state").join(file_name(id))
    }
}

impl Drop for WorkerFolder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.scratch);
    }
}
