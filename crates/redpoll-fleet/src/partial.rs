//! A body that is arriving, and that keeps what has come when its line is cut.

use std::fs::File;
use std::io::{Seek, SeekFrom, Write};

use redpoll_sys::{IoContext, atomic};
use redpoll_tensor::Data;
use redpoll_tensor::file_pool::{FilePool, PooledFile, overwrite};
use redpoll_worker::child::StagedValue;

use crate::Result;
use crate::wire::BodyPosition;

pub(crate) const WRITING: &str = "write a temporary file in";

/// A body that is arriving. Unless it is short it is kept in a file, so a size that its sender claims allocates
/// no memory.
pub(crate) struct PartialBody {
    id: String,
    size: u64,
    received: u64,
    short: Vec<u8>,
    file: Option<PooledFile>,
    /// `None` between tries, since thousands of bodies may wait at once.
    writer: Option<File>,
}

impl PartialBody {
    /// The body that is about to get `more` bytes from `start`: a new body at offset 0, or else `earlier`.
    /// `None` if those bytes don't continue `earlier`.
    pub(crate) fn at(
        start: BodyPosition,
        more: u64,
        earlier: Option<Self>,
        files: &FilePool,
    ) -> Option<Self> {
        if start.offset > 0 {
            return earlier.filter(|it| it.position() == start && it.size - it.received == more);
        }
        // Dropping the earlier body first lets the pool reuse its file.
        drop(earlier);
        let file = (more > StagedValue::SHORT as u64).then(|| files.take());
        Some(Self { id: start.id, size: more, received: 0, short: Vec::new(), file, writer: None })
    }

    /// The position after the last byte received.
    pub(crate) fn position(&self) -> BodyPosition {
        BodyPosition { id: self.id.clone(), offset: self.received }
    }

    /// Adds the next bytes. After a failure the body is empty, and takes no room.
    pub(crate) fn append(&mut self, piece: &[u8]) -> Result<()> {
        self.received += piece.len() as u64;
        let Some(file) = &self.file else {
            self.short.extend_from_slice(piece);
            return Ok(());
        };
        let mut write = || {
            if self.writer.is_none() {
                let offset = self.received - piece.len() as u64;
                self.writer.insert(overwrite(file.path())?).seek(SeekFrom::Start(offset))?;
            }
            self.writer.iter_mut().try_for_each(|writer| writer.write_all(piece))
        };
        let written = write().cannot(WRITING, atomic::folder_of(file.path()));
        Ok(written.inspect_err(|_| {
            (self.received, self.writer) = (0, None);
            file.empty();
        })?)
    }

    /// Closes the file until the next try.
    pub(crate) fn close(&mut self) {
        self.writer = None;
    }

    /// The body, once all of it has come.
    pub(crate) fn into_data(self) -> Result<Data> {
        match self.file {
            Some(file) => {
                Ok(Data::in_pooled_file(file, self.size.try_into().unwrap_or(usize::MAX))?)
            }
            None => Ok(self.short.into()),
        }
    }
}
