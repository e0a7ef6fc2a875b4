//! Writes a file that is about to be synced, and lets the disk start while the rest is being written.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};

/// Write-back to the disk is started after each run of this many bytes.
const STEP: u64 = 2 << 20;

/// A writer that starts a file's write-back early, so that the final sync has little left to do.
pub struct EagerWriter<'a> {
    /// The file, for code that must write to it or sync it directly.
    pub file: &'a File,
    position: u64,
    /// The offset up to which write-back has been started.
    started: u64,
}

impl<'a> EagerWriter<'a> {
    /// A writer for a new, empty `file`.
    pub(crate) fn new(file: &'a File) -> Self {
        Self { file, position: 0, started: 0 }
    }
}

impl Write for EagerWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.file.write(&bytes[..bytes.len().min(STEP as usize)])?;
        self.position += count as u64;
        let end = self.position / STEP * STEP;
        if end > self.started {
            // On this advice Linux starts to write dirty pages, and keeps them in its cache.
            #[cfg(target_os = "linux")]
            let _ = rustix::fs::fadvise(
                self.file,
                self.started,
                (end - self.started).try_into().ok(),
                rustix::fs::Advice::DontNeed,
            );
            self.started = end;
        }
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Seek for EagerWriter<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to).inspect(|position| self.position = *position)
    }
}
