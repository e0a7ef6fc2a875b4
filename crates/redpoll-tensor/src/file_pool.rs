//! Temporary files that are overwritten round after round, instead of being made and removed.
//!
//! Overwriting a file that is in the page cache is a plain copy. A new file needs pages and blocks
//! allocated, and freed again, which takes several times as long.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, Weak};

use redpoll_sys::process::{fork_count, lock};

/// The files in one folder. Clones share them, and the idle ones are removed with the last clone.
#[derive(Clone)]
pub struct FilePool {
    folder: Arc<Path>,
    idle: Arc<Mutex<Vec<OwnedPath>>>,
}

/// A file of a pool, which may not exist yet, and may hold more bytes than its user has written.
pub struct PooledFile {
    /// `None` only while it is being dropped.
    path: Option<OwnedPath>,
    /// The pool's list of idle files, which the path joins on drop.
    idle: Weak<Mutex<Vec<OwnedPath>>>,
    /// The process's count of forks when the file was taken.
    forks: u64,
}

/// Removes its file when it is dropped, unless that happens in a fork.
struct OwnedPath {
    path: PathBuf,
    process: u32,
}

impl FilePool {
    /// A pool in `folder`, which only this user may write to.
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), idle: Arc::default() }
    }

    /// The folder of the pool's files.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// A file that is not in use. It returns to the pool when it is dropped.
    pub fn take(&self) -> PooledFile {
        let path = lock(&self.idle).pop().unwrap_or_else(|| self.new_path());
        PooledFile { path: Some(path), idle: Arc::downgrade(&self.idle), forks: fork_count() }
    }

    /// A new file that is removed when it is dropped, and never used again.
    pub fn single_use(&self) -> PooledFile {
        PooledFile { path: Some(self.new_path()), idle: Weak::new(), forks: fork_count() }
    }

    /// Removes the files that are not in use.
    pub fn clear(&self) {
        drop(std::mem::take(&mut *lock(&self.idle)));
    }

    fn new_path(&self) -> OwnedPath {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let (process, number) = (std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        OwnedPath { path: self.folder.join(format!("value-{process}-{number}")), process }
    }
}

impl PooledFile {
    /// The file's path. Another process may write the file, through [`overwrite`].
    pub fn path(&self) -> &Path {
        self.path.as_ref().map_or(Path::new(""), |owned| &owned.path)
    }

    /// Removes the file to free its space, as after a write to a full disk.
    pub fn empty(&self) {
        let _ = fs::remove_file(self.path());
    }
}

/// Opens `path` for writing from its start, and keeps the pages that it has.
pub fn overwrite(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(false).mode(0o600).open(path)
}

impl Drop for PooledFile {
    fn drop(&mut self) {
        // A fork may still read the file, so it is then removed and not overwritten. The fork itself
        // must not touch the pool, whose lock may be held by a thread that it does not have.
        let unshared = self.path.take().filter(|_| self.forks == fork_count());
        if let Some((path, idle)) = unshared.zip(self.idle.upgrade()) {
            lock(&idle).push(path);
        }
    }
}

impl Drop for OwnedPath {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::Data;

    #[test]
    fn a_file_is_used_again_only_after_the_last_use_of_its_bytes() {
        let folder = tempfile::tempdir().unwrap();
        let (pool, files) = (FilePool::new(folder.path()), || folder.path().read_dir().unwrap());
        let written = |bytes: &[u8]| {
            let file = pool.take();
            overwrite(file.path()).unwrap().write_all(bytes).unwrap();
            Data::in_pooled_file(file, bytes.len()).unwrap()
        };
        let part = written(b"a longer one").slice(2, 6).unwrap();
        assert_eq!(written(b"second").to_vec().unwrap(), b"second");
        assert_eq!(part.to_vec().unwrap(), b"longer");
        drop(part);
        assert_eq!(written(b"short").to_vec().unwrap(), b"short");
        assert_eq!(files().count(), 2);
        let last = written(b"last");
        drop(pool);
        assert_eq!((files().count(), last.to_vec().unwrap()), (1, b"last".to_vec()));
        drop(last);
        assert_eq!(files().count(), 0);
    }
}
