//! An open file that tensors are read from, a slice at a time.
//!
//! Files are read, not mapped: mapped pages count as the process's memory, and a mapped file that
//! shrinks kills the process.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use redpoll_sys::{Error, IoContext, Result};

/// Files past this many are opened anew for each read, so any number fit a process's limit.
const MOST_HELD: usize = 128;
static HELD: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct Source {
    path: PathBuf,
    held: Option<File>,
    owner: Owner,
}

enum Owner {
    /// Somebody else's file, which must stay as it was when opened.
    User(Stamp),
    /// A file handed over to the process with this id, which removes it after its last use.
    Process(u32),
    /// A file without a name.
    Nobody,
}

#[derive(PartialEq)]
struct Stamp(u64, u64, i64, i64);

impl Stamp {
    fn of(file: &Metadata) -> Self {
        Self(file.ino(), file.len(), file.mtime(), file.mtime_nsec())
    }
}

impl Source {
    /// Opens `path` and gives its length. An `adopted` file is removed when the source is dropped.
    pub(crate) fn open(path: &Path, adopted: bool) -> Result<(Self, u64)> {
        // Opening a pipe would wait for a writer.
        if !fs::metadata(path).cannot("open", path)?.is_file() {
            return Err(Error::invalid("not a regular file").in_file(path));
        }
        let file = File::open(path).cannot("open", path)?;
        let metadata = file.metadata().cannot("open", path)?;
        let owner = match adopted {
            true => Owner::Process(std::process::id()),
            false => Owner::User(Stamp::of(&metadata)),
        };
        let held = (HELD.load(Ordering::Relaxed) < MOST_HELD).then_some(file);
        let path = std::path::absolute(path).cannot("open", path)?;
        Ok((Self::new(path, held, owner), metadata.len()))
    }

    /// Takes a file that has no name; errors speak of its `folder`.
    pub(crate) fn anonymous(file: File, folder: &Path) -> Self {
        Self::new(folder.to_owned(), Some(file), Owner::Nobody)
    }

    fn new(path: PathBuf, held: Option<File>, owner: Owner) -> Self {
        HELD.fetch_add(usize::from(held.is_some()), Ordering::Relaxed);
        Self { path, held, owner }
    }

    pub(crate) fn is_private(&self) -> bool {
        !matches!(self.owner, Owner::User(_))
    }

    pub(crate) fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let reopened;
        let file = match &self.held {
            Some(file) => file,
            None => {
                reopened = File::open(&self.path).cannot("open", &self.path)?;
                &reopened
            }
        };
        let read = file.read_exact_at(into, offset);
        if let Owner::User(stamp) = &self.owner
            && *stamp != Stamp::of(&file.metadata().cannot("read", &self.path)?)
        {
            let cause = io::Error::other("it changed while it was being read");
            return Err(cause).cannot("read", &self.path);
        }
        read.cannot("read", &self.path)
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        HELD.fetch_sub(usize::from(self.held.is_some()), Ordering::Relaxed);
        // A forked copy of the process leaves the file to its parent.
        if matches!(self.owner, Owner::Process(id) if id == std::process::id()) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
