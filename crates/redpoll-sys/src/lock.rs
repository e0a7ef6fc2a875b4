//! Keeps two processes out of one folder.

use std::fs::{File, TryLockError};
use std::path::Path;

use crate::{IoContext, Result};

/// An exclusive lock on a file, until this is dropped or its process ends.
pub struct Lock {
    file: File,
    process: u32,
}

impl Lock {
    /// Takes the lock, or returns `None` if it is held already.
    pub fn try_take(path: &Path) -> Result<Option<Self>> {
        let file = File::options().append(true).create(true).open(path).cannot("open", path)?;
        match file.try_lock() {
            Ok(()) => Ok(Some(Self { file, process: std::process::id() })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).cannot("lock", path),
        }
    }

    /// Whether this process took the lock, and did not inherit it in a fork.
    pub fn is_own(&self) -> bool {
        std::process::id() == self.process
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while a fork of this process has the file open.
        if self.is_own() {
            let _ = self.file.unlock();
        }
    }
}
