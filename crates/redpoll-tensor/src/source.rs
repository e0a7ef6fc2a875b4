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

use crate::file_pool::PooledFile;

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
    User(FileVersion),
    /// A pool's file, which returns to the pool after its last use.
    Pool(#[expect(dead_code, reason = "it is held until it is dropped")] PooledFile),
    /// A file without a name.
    Nobody,
}

#[derive(PartialEq)]
struct FileVersion(u64, u64, i64, i64);

impl FileVersion {
    fn of(file: &Metadata) -> Self {
        Self(file.ino(), file.len(), file.mtime(), file.mtime_nsec())
    }
}

impl Source {
    /// Opens `path`, which is `pooled` or else somebody else's, and gives its length.
    pub(crate) fn open(path: &Path, pooled: Option<PooledFile>) -> Result<(Self, u64)> {
        // Opening a pipe would wait for a writer.
        if !fs::metadata(path).cannot("open", path)?.is_file() {
            return Err(Error::invalid("not a regular file").in_file(path));
        }
        let file = File::open(path).cannot("open", path)?;
        let metadata = file.metadata().cannot("open", path)?;
        let owner = pooled.map_or_else(|| Owner::User(FileVersion::of(&metadata)), Owner::Pool);
        let held = (HELD.load(Ordering::Relaxed) < MOST_HELD).then_some(file);
        let path = std::path::absolute(path).cannot("open", path)?;
        Ok((Self::new(path, held, owner), metadata.len()))
    }

    /// Takes a file that has no name; errors show `folder` as its path.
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

    /// The file's path, if it belongs to a pool.
    pub(crate) fn pooled_path(&self) -> Option<&Path> {
        matches!(self.owner, Owner::Pool(_)).then_some(&self.path)
    }

    pub(crate) fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        self.with_file(|file| file.read_exact_at(into, offset))
    }

    /// Adds the `len` bytes at `offset` to the end of `bytes`, without clearing the room first.
    pub(crate) fn append(&self, offset: u64, len: usize, bytes: &mut Vec<u8>) -> Result<()> {
        bytes.reserve(len);
        self.with_file(|file| {
            let mut done = 0;
            while done < len {
                let room = &mut bytes.spare_capacity_mut()[..len - done];
                let count = match rustix::io::pread(file, room, offset + done as u64) {
                    Ok(([], _)) => return Err(io::ErrorKind::UnexpectedEof.into()),
                    Ok((read, _)) => read.len(),
                    Err(rustix::io::Errno::INTR) => 0,
                    Err(error) => return Err(error.into()),
                };
                // SAFETY: the read has initialised the first `count` bytes of the spare capacity.
                unsafe { bytes.set_len(bytes.len() + count) };
                done += count;
            }
            Ok(())
        })
    }

    fn with_file(&self, read: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
        let reopened;
        let file = match &self.held {
            Some(file) => file,
            None => {
                reopened = File::open(&self.path).cannot("open", &self.path)?;
                &reopened
            }
        };
        let read = read(file);
        if let Owner::User(version) = &self.owner
            && *version != FileVersion::of(&file.metadata().cannot("read", &self.path)?)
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
    }
}
