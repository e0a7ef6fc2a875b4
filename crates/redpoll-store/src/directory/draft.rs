//! A value's file while it is being written, before it is renamed into place.

use std::fs::{self, File};
use std::path::PathBuf;

/// A file that is removed unless it has been renamed.
pub(super) struct DraftFile {
    pub(super) file: File,
    pub(super) path: PathBuf,
}

impl Drop for DraftFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
