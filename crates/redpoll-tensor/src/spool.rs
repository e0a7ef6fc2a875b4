//! Temporary files that keep large values out of memory.

use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::Arc;

use redpoll_sys::{IoContext, Result};

use crate::Data;
use crate::source::Source;

/// A temporary file that takes bytes off the heap.
///
/// It is made on first use and has no name, so it goes away with the last [`Data`] that it gave
/// out, even if the process is killed.
pub struct Spool {
    folder: PathBuf,
    file: Option<SpoolFile>,
}

struct SpoolFile {
    writer: File,
    source: Arc<Source>,
    len: u64,
    process: u32,
}

impl Default for Spool {
    fn default() -> Self {
        Self::new(std::env::temp_dir())
    }
}

impl Spool {
    /// A spool in `folder`.
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, file: None }
    }

    /// Keeps what `fill` writes. If `fill` fails, the next append takes the same space.
    pub fn append(&mut self, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<Data> {
        self.try_append(fill).cannot("write a temporary file in", &self.folder)
    }

    /// Keeps a copy of each of `parts`.
    pub(crate) fn append_all(&mut self, parts: &[Data]) -> Result<Vec<Data>> {
        let whole =
            self.append(|writer| parts.iter().try_for_each(|part| part.write_to(writer)))?;
        Ok(whole.cut_like(parts))
    }

    /// Starts a new file with the next append, so that the current file is freed after its last
    /// use.
    pub fn reset(&mut self) {
        self.file = None;
    }

    fn try_append(
        &mut self,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> io::Result<Data> {
        // A forked process would write over what its parent appends.
        let process = std::process::id();
        let open = match &mut self.file {
            Some(open) if open.process == process => open,
            slot => {
                let writer = tempfile::tempfile_in(&self.folder)?;
                let source = Arc::new(Source::anonymous(writer.try_clone()?, &self.folder));
                slot.insert(SpoolFile { writer, source, len: 0, process })
            }
        };
        let start = open.writer.seek(SeekFrom::Start(open.len))?;
        let mut writer = BufWriter::new(&open.writer);
        fill(&mut writer)?;
        open.len = writer.stream_position()?;
        Ok(Data::in_file(open.source.clone(), start, (open.len - start) as usize))
    }
}
