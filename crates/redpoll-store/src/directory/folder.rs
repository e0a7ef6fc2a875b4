//! The files of one space.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use redpoll_sys::names::file_name;
use redpoll_sys::wait::Wait;
use redpoll_sys::{IoContext, text};

use super::clock::millis;
use super::draft::DraftFile;
use super::file::ValueFile;
use crate::{Error, Id, Result};

/// The milliseconds after its last write at which a draft counts as abandoned.
pub(super) const ABANDONED_MS: u64 = 10 * 60 * 1000;
/// The lock is held only for a check and a rename; whoever keeps it this long has been stopped.
const LOCK_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a reader waits for the lock before it lists the folder without it.
const READER_LOCK_TIMEOUT: Duration = Duration::from_millis(300);
const EXTENSION: &str = ".value";

/// The names in `folder` that are not hidden. A folder that is missing has none.
pub(super) fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        other => other.and_then(Iterator::collect::<io::Result<Vec<_>>>).cannot("list", folder)?,
    };
    let names = entries.into_iter().filter_map(|entry| entry.file_name().into_string().ok());
    Ok(names.filter(|name| !name.starts_with('.')).collect())
}

pub(super) struct SpaceFolder {
    pub(super) path: PathBuf,
}

impl SpaceFolder {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path }
    }

    pub(super) fn path_of(&self, key: &str) -> PathBuf {
        self.path.join(file_name(key) + EXTENSION)
    }

    /// An NFS client caches a folder's names until the folder is opened.
    pub(super) fn refresh_nfs_cache(&self) {
        let _ = File::open(&self.path);
    }

    pub(super) fn open(&self, key: &str) -> Result<Option<ValueFile>> {
        let path = self.path_of(key);
        match ValueFile::open(&path)? {
            Some(file) if file.entry.key != key => Err(super::file::damaged(&path)),
            found => Ok(found),
        }
    }

    /// The values' files. A copy under another name, as sync tools make them, is not one.
    pub(super) fn files(&self) -> Result<impl Iterator<Item = Result<ValueFile>>> {
        // Without the lock, a listing may miss a name or have it twice during a rename. Such a
        // listing is still better than none, where the lock can't be taken, as on a read-only
        // mount.
        let mut names =
            self.locked_within(READER_LOCK_TIMEOUT, || self.names()).or_else(|_| self.names())?;
        names.sort_unstable();
        names.dedup();
        Ok(names.into_iter().filter_map(|name| {
            let path = self.path.join(name);
            let is_own = |file: &ValueFile| self.path_of(&file.entry.key) == path;
            ValueFile::open(&path).map(|file| file.filter(is_own)).transpose()
        }))
    }

    fn names(&self) -> Result<Vec<String>> {
        let mut names = names_in(&self.path)?;
        names.retain(|name| name.ends_with(EXTENSION));
        Ok(names)
    }

    /// Removes the file of `key`, and returns whether there was one.
    pub(super) fn remove(&self, key: &str) -> Result<bool> {
        remove(&self.path_of(key))
    }

    pub(super) fn clear(&self) -> Result<()> {
        if !self.path.exists() {
            return Ok(());
        }
        self.remove_drafts(u64::MAX);
        self.locked(|| {
            self.names()?.iter().try_for_each(|name| remove(&self.path.join(name)).map(drop))
        })
    }

    pub(super) fn draft(&self, id: Id) -> Result<DraftFile> {
        let drafts = self.path.join("drafts");
        let path = drafts.join(id.to_string());
        let file = File::create_new(&path)
            .or_else(|_| fs::create_dir_all(&drafts).and_then(|()| File::create_new(&path)));
        Ok(DraftFile { file: file.cannot("write in", &self.path)?, path })
    }

    /// Removes the drafts that were last written `before`. A failure only wastes space.
    pub(super) fn remove_drafts(&self, before: u64) {
        for draft in fs::read_dir(self.path.join("drafts")).into_iter().flatten().flatten() {
            if draft.metadata().and_then(|file| file.modified()).is_ok_and(|at| millis(at) < before)
            {
                let _ = fs::remove_file(draft.path());
            }
        }
    }

    /// Runs `work` while nobody else changes the folder.
    pub(super) fn locked<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.locked_within(LOCK_TIMEOUT, work)
    }

    pub(super) fn locked_within<T>(
        &self,
        most: Duration,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let path = self.path.join("lock");
        // Another user's lock file can be locked through a reading handle, though not over NFS.
        let lock = File::options().append(true).create(true).open(&path);
        let lock = lock.or_else(|error| File::open(&path).or(Err(error))).cannot("open", &path)?;
        let wait = Wait::start();
        // Where the file system has no locks, renames still keep each value whole.
        while let Err(TryLockError::WouldBlock) = lock.try_lock() {
            if wait.elapsed() > most {
                let (path, seconds) = (text::path(&path), most.as_secs());
                return Err(Error::Unreachable(format!(
                    "another process has held {path} for {seconds} s"
                )));
            }
            wait.pause_at_most(Duration::from_millis(5))?;
        }
        self.refresh_nfs_cache();
        let result = work();
        // Closing is not enough if this process has forked meanwhile.
        let _ = lock.unlock();
        result
    }
}

fn remove(path: &Path) -> Result<bool> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        other => Ok(other.map(|()| true).cannot("remove", path)?),
    }
}
