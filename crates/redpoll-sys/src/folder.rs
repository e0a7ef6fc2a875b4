//! Replaces a folder as a whole with a draft that users' code has filled.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::atomic::{self, DRAFT};
use crate::{IoContext, Result};

/// A new, empty folder on the file system of the folder that it is to become.
pub struct DraftFolder {
    /// Holds the draft and, after the swap, the old folder. It is removed on drop.
    parent: TempDir,
    path: PathBuf,
}

impl DraftFolder {
    /// Makes a draft folder within `scratch`.
    pub fn within(scratch: &Path) -> Result<Self> {
        let scratch = &std::path::absolute(scratch).cannot("open", scratch)?;
        let parent = TempDir::with_prefix_in(DRAFT, scratch).cannot("make a folder in", scratch)?;
        let path = parent.path().join("export");
        fs::create_dir(&path).cannot("make the folder", &path)?;
        Ok(Self { parent, path })
    }

    /// Where to write.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Renames the draft to `target`, in the place of any folder there. After a crash, `target` is
    /// the old folder, the new one or missing, and never a part of one.
    pub fn replace(self, target: &Path) -> Result<()> {
        for file in files_in(&self.path)? {
            let file = self.path.join(file);
            File::open(&file).and_then(|file| atomic::sync(&file)).cannot("write", &file)?;
        }
        let old = self.parent.path().join("old");
        let swap = || {
            atomic::sync_folder(&self.path)?;
            match fs::rename(target, &old) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => {}
            }
            fs::rename(&self.path, target).inspect_err(|_| _ = fs::rename(&old, target))?;
            atomic::sync_folder(atomic::folder_of(target))
        };
        swap().cannot("write", target)
    }
}

/// The files in `folder` and below it, by their paths within it and in order. No link to a folder is followed.
pub fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let (mut files, mut waiting) = (Vec::new(), vec![PathBuf::new()]);
    while let Some(inner) = waiting.pop() {
        let path = folder.join(&inner);
        for entry in path.read_dir().cannot("open", &path)? {
            let entry = entry.cannot("open", &path)?;
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                waiting.push(inner.join(entry.file_name()));
            } else if entry.path().is_file() {
                files.push(inner.join(entry.file_name()));
            }
        }
    }
    files.sort_unstable();
    Ok(files)
}
