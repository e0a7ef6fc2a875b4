//! Immutable bytes that lie in memory or in a file, or are computed, and are read in chunks.

use std::fmt;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use redpoll_sys::memory::reserved;
use redpoll_sys::{Error, IoContext, Result, interrupt};

use crate::file_pool::PooledFile;
use crate::source::Source;

/// Bytes read at a time: few system calls, and still within a core's cache.
const CHUNK: usize = 128 << 10;

/// Immutable bytes, in memory or in a file. Clones and slices share them.
#[derive(Clone)]
pub struct Data(Location);

#[derive(Clone)]
enum Location {
    Memory(Bytes),
    File {
        source: Arc<Source>,
        offset: u64,
        len: usize,
    },
    Computed {
        source: Arc<dyn ComputedBytes>,
        offset: usize,
        len: usize,
    },
    /// Bytes of an outline: only their position in the encoding is known.
    Absent {
        offset: usize,
        len: usize,
    },
}

/// Bytes that are made anew each time that they are read, such as those of a compressed tensor.
pub trait ComputedBytes: Send + Sync {
    /// Fills `into` with the bytes from `start`. That range is in bounds.
    fn read_at(&self, start: usize, into: &mut [u8]) -> Result<()>;
}

impl Data {
    /// Lends the bytes of `owner`, without a copy.
    pub fn from_owner(owner: impl AsRef<[u8]> + Send + 'static) -> Self {
        Self(Location::Memory(Bytes::from_owner(owner)))
    }

    /// The `len` bytes that `source` makes.
    #[doc(hidden)]
    pub fn computed(source: impl ComputedBytes + 'static, len: usize) -> Self {
        Self(Location::Computed { source: Arc::new(source), offset: 0, len })
    }

    /// The bytes of the file at `path`, read when they are needed.
    #[doc(hidden)]
    pub fn open(path: &Path) -> Result<Self> {
        let (source, len) = Source::open(path, None)?;
        Self::of_source(source, len, path)
    }

    /// The first `len` bytes of `file`, which goes back to its pool after their last use.
    #[doc(hidden)]
    pub fn in_pooled_file(file: PooledFile, len: usize) -> Result<Self> {
        let path = file.path().to_owned();
        match Source::open(&path, Some(file))? {
            (source, found) if found >= len as u64 => Ok(Self::in_file(Arc::new(source), 0, len)),
            _ => Err(Error::invalid("it is truncated").in_file(&path)),
        }
    }

    /// If the bytes are in a pool's file: its path, and their offset. Another process can read them there.
    #[doc(hidden)]
    pub fn pooled_location(&self) -> Option<(&Path, u64)> {
        let Location::File { source, offset, .. } = &self.0 else { return None };
        Some((source.pooled_path()?, *offset))
    }

    /// The bytes that `file` has now. The file needs no name; errors show `place` as its path.
    #[doc(hidden)]
    pub fn of_temporary(file: std::fs::File, place: &Path) -> Result<Self> {
        let len = file.metadata().cannot("read", place)?.len();
        Self::of_source(Source::anonymous(file, place), len, place)
    }

    fn of_source(source: Source, len: u64, path: &Path) -> Result<Self> {
        let too_large = |_| Error::invalid("too large for this processor").in_file(path);
        Ok(Self::in_file(Arc::new(source), 0, len.try_into().map_err(too_large)?))
    }

    pub(crate) fn in_file(source: Arc<Source>, offset: u64, len: usize) -> Self {
        Self(Location::File { source, offset, len })
    }

    pub(crate) fn absent(len: usize) -> Self {
        Self(Location::Absent { offset: 0, len })
    }

    /// For the data of an [outline](crate::codec::outline), where it starts in the encoding.
    #[doc(hidden)]
    pub fn offset(&self) -> usize {
        if let Location::Absent { offset, .. } = self.0 { offset } else { 0 }
    }

    /// How many bytes there are.
    pub fn len(&self) -> usize {
        match &self.0 {
            Location::Memory(bytes) => bytes.len(),
            Location::File { len, .. }
            | Location::Computed { len, .. }
            | Location::Absent { len, .. } => *len,
        }
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes, if they are in memory.
    pub fn in_memory(&self) -> Option<&[u8]> {
        match &self.0 {
            Location::Memory(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// The `len` bytes from `start`, without a copy, if there are that many and they are in memory.
    #[doc(hidden)]
    pub fn lend(&self, start: usize, len: usize) -> Option<Bytes> {
        if let Location::Memory(bytes) = self.slice(start, len)?.0 { Some(bytes) } else { None }
    }

    /// Whether the bytes are in one of this process's temporary files, so that keeping them needs
    /// no copy.
    pub(crate) fn is_in_private_file(&self) -> bool {
        matches!(&self.0, Location::File { source, .. } if source.is_private())
    }

    /// The `len` bytes from `start`, if there are that many.
    #[doc(hidden)]
    pub fn slice(&self, start: usize, len: usize) -> Option<Self> {
        let end = start.checked_add(len).filter(|end| *end <= self.len())?;
        Some(match &self.0 {
            Location::Memory(bytes) => Self(Location::Memory(bytes.slice(start..end))),
            Location::File { source, offset, .. } => {
                Self::in_file(source.clone(), offset + start as u64, len)
            }
            Location::Computed { source, offset, .. } => {
                Self(Location::Computed { source: source.clone(), offset: offset + start, len })
            }
            Location::Absent { offset, .. } => {
                Self(Location::Absent { offset: offset + start, len })
            }
        })
    }

    /// Consecutive slices, as long as each of `parts`.
    pub(crate) fn cut_like(&self, parts: &[Self]) -> Vec<Self> {
        let slices = parts.iter().scan(0, |start, part| {
            *start += part.len();
            self.slice(*start - part.len(), part.len())
        });
        slices.collect()
    }

    /// A copy of each of `parts`, all in one block of memory.
    #[doc(hidden)]
    pub fn copy_all(parts: &[Self]) -> Result<Vec<Self>> {
        let mut bytes = reserved(parts.iter().map(Self::len).sum())?;
        parts.iter().try_for_each(|part| part.append_to(&mut bytes))?;
        Ok(Self::from(bytes).cut_like(parts))
    }

    pub(crate) fn append_to(&self, bytes: &mut Vec<u8>) -> Result<()> {
        // Long reads, with a check for Ctrl-C between them.
        const STEP: usize = 8 << 20;
        (0..self.len()).step_by(STEP).try_for_each(|start| {
            interrupt::check()?;
            self.append_range(start..self.len().min(start + STEP), bytes)
        })
    }

    /// Adds `range`, which must be in bounds, to the end of `bytes`.
    #[doc(hidden)]
    pub fn append_range(&self, range: Range<usize>, bytes: &mut Vec<u8>) -> Result<()> {
        assert!(range.end <= self.len(), "a read past the end of the data");
        match &self.0 {
            Location::Memory(own) => bytes.extend_from_slice(&own[range]),
            Location::File { source, offset, .. } => {
                source.append(offset + range.start as u64, range.len(), bytes)?;
            }
            Location::Computed { .. } => {
                let end = bytes.len();
                bytes.resize(end + range.len(), 0);
                self.read_at(range.start, &mut bytes[end..])?;
            }
            Location::Absent { .. } => return Err(Error::invalid("an outline has no contents")),
        }
        Ok(())
    }

    /// Lends `range`, which must be in bounds. Bytes from a file are read into `scratch`.
    #[doc(hidden)]
    pub fn view<'a>(&'a self, range: Range<usize>, scratch: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        if let Location::Memory(bytes) = &self.0 {
            return Ok(&bytes[range]);
        }
        if scratch.len() < range.len() {
            scratch.resize(range.len(), 0);
        }
        let into = &mut scratch[..range.len()];
        self.read_at(range.start, into)?;
        Ok(into)
    }

    /// Fills `into` from `start`; that range must be in bounds.
    #[doc(hidden)]
    pub fn read_at(&self, start: usize, into: &mut [u8]) -> Result<()> {
        assert!(start + into.len() <= self.len(), "a read past the end of the data");
        match &self.0 {
            Location::Memory(bytes) => into.copy_from_slice(&bytes[start..][..into.len()]),
            Location::File { source, offset, .. } => source.read(offset + start as u64, into)?,
            Location::Computed { source, offset, .. } => source.read_at(offset + start, into)?,
            Location::Absent { .. } => return Err(Error::invalid("an outline has no contents")),
        }
        Ok(())
    }

    /// Calls `visit` with each piece's offset and bytes. Pieces hold whole elements of any dtype.
    #[doc(hidden)]
    pub fn for_each_chunk<E: From<Error>>(
        &self,
        mut visit: impl FnMut(usize, &[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut scratch = Vec::new();
        for start in (0..self.len()).step_by(CHUNK) {
            interrupt::check()?;
            visit(start, self.view(start..self.len().min(start + CHUNK), &mut scratch)?)?;
        }
        Ok(())
    }

    /// Streams the bytes into `writer`.
    pub fn write_to(&self, writer: &mut (impl Write + ?Sized)) -> io::Result<()> {
        // The page cache takes long writes in larger pages, which are quicker to fill and to read.
        const STEP: usize = 8 << 20;
        let Location::Memory(bytes) = &self.0 else {
            return self.for_each_chunk(|_, chunk| writer.write_all(chunk));
        };
        bytes.chunks(STEP).try_for_each(|piece| {
            interrupt::check()?;
            writer.write_all(piece)
        })
    }

    /// A copy of the bytes.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let mut bytes = reserved(self.len())?;
        self.append_to(&mut bytes)?;
        Ok(bytes)
    }

    /// The bytes, moved out if nothing shares them and copied otherwise.
    pub fn into_vec(self) -> Result<Vec<u8>> {
        match self.0 {
            Location::Memory(bytes) if bytes.is_unique() => Ok(bytes.into()),
            _ => self.to_vec(),
        }
    }

    pub(crate) fn reader(&self) -> DataReader<'_> {
        DataReader { data: self, position: 0 }
    }
}

impl From<Vec<u8>> for Data {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Location::Memory(bytes.into()))
    }
}

/// Equal when the bytes are; bytes that can't be read equal nothing.
impl PartialEq for Data {
    fn eq(&self, other: &Self) -> bool {
        if let Some((ours, theirs)) = self.in_memory().zip(other.in_memory()) {
            return std::ptr::eq(ours, theirs) || ours == theirs;
        }
        let mut scratch = Vec::new();
        let same = |at: usize, ours: &[u8]| match other.view(at..at + ours.len(), &mut scratch) {
            Ok(theirs) if theirs == ours => Ok(()),
            _ => Err(Error::invalid("they differ")),
        };
        self.len() == other.len() && self.for_each_chunk(same).is_ok()
    }
}

impl fmt::Debug for Data {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.in_memory() {
            Some(bytes) if bytes.len() <= 64 => write!(f, "{bytes:02x?}"),
            _ => write!(f, "<{} bytes>", self.len()),
        }
    }
}

pub(crate) struct DataReader<'a> {
    data: &'a Data,
    position: u64,
}

impl Read for DataReader<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let start = self.position.min(self.data.len() as u64) as usize;
        let count = into.len().min(self.data.len() - start);
        self.data.read_at(start, &mut into[..count])?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for DataReader<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(step) => (self.data.len() as u64).checked_add_signed(step),
            SeekFrom::Current(step) => self.position.checked_add_signed(step),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
