//! Immutable bytes that lie in memory or in a file, and are read in chunks.

use std::fmt;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use redpoll_sys::memory::reserved;
use redpoll_sys::{Error, IoContext, Result, interrupt};

use crate::source::Source;

/// Bytes read at a time: few system calls, and still within a core's cache.
const CHUNK: usize = 128 << 10;

/// Immutable bytes, in memory or in a file. Clones and slices share them.
#[derive(Clone)]
pub struct Data(Place);

#[derive(Clone)]
enum Place {
    Memory(Bytes),
    File {
        source: Arc<Source>,
        offset: u64,
        len: usize,
    },
    /// In an encoding that is not at hand.
    Elsewhere {
        offset: usize,
        len: usize,
    },
}

impl Data {
    /// Lends the bytes of `owner`, without a copy.
    pub fn from_owner(owner: impl AsRef<[u8]> + Send + 'static) -> Self {
        Self(Place::Memory(Bytes::from_owner(owner)))
    }

    /// The bytes of the file at `path`, read when they are needed.
    #[doc(hidden)]
    pub fn open(path: &Path) -> Result<Self> {
        Self::whole(path, false)
    }

    /// As [`Data::open`], for a file that nobody else will touch. It is removed after its last use.
    #[doc(hidden)]
    pub fn adopt(path: &Path) -> Result<Self> {
        Self::whole(path, true)
    }

    /// The bytes that `file` has now. It needs no name; errors speak of `place`.
    #[doc(hidden)]
    pub fn of_temporary(file: std::fs::File, place: &Path) -> Result<Self> {
        let len = file.metadata().cannot("read", place)?.len();
        Self::of_source(Source::anonymous(file, place), len, place)
    }

    fn whole(path: &Path, adopted: bool) -> Result<Self> {
        let (source, len) = Source::open(path, adopted)?;
        Self::of_source(source, len, path)
    }

    fn of_source(source: Source, len: u64, path: &Path) -> Result<Self> {
        let too_large = |_| Error::invalid("too large for this processor").in_file(path);
        Ok(Self::in_file(Arc::new(source), 0, len.try_into().map_err(too_large)?))
    }

    pub(crate) fn in_file(source: Arc<Source>, offset: u64, len: usize) -> Self {
        Self(Place::File { source, offset, len })
    }

    pub(crate) fn elsewhere(len: usize) -> Self {
        Self(Place::Elsewhere { offset: 0, len })
    }

    /// For the data of an [outline](crate::codec::outline), where it starts in the encoding.
    #[doc(hidden)]
    pub fn offset(&self) -> usize {
        if let Place::Elsewhere { offset, .. } = self.0 { offset } else { 0 }
    }

    /// How many bytes there are.
    pub fn len(&self) -> usize {
        match &self.0 {
            Place::Memory(bytes) => bytes.len(),
            Place::File { len, .. } | Place::Elsewhere { len, .. } => *len,
        }
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The bytes, if they are in memory.
    pub fn in_memory(&self) -> Option<&[u8]> {
        match &self.0 {
            Place::Memory(bytes) => Some(bytes),
            Place::File { .. } | Place::Elsewhere { .. } => None,
        }
    }

    /// A share in the `len` bytes from `start`, if there are that many and they are in memory.
    #[doc(hidden)]
    pub fn lend(&self, start: usize, len: usize) -> Option<Bytes> {
        if let Place::Memory(bytes) = self.slice(start, len)?.0 { Some(bytes) } else { None }
    }

    /// Whether the bytes are in a file of this process's own, so that keeping them needs no copy.
    #[doc(hidden)]
    pub fn is_in_private_file(&self) -> bool {
        matches!(&self.0, Place::File { source, .. } if source.is_private())
    }

    /// The `len` bytes from `start`, if there are that many.
    #[doc(hidden)]
    pub fn slice(&self, start: usize, len: usize) -> Option<Self> {
        let end = start.checked_add(len).filter(|end| *end <= self.len())?;
        Some(match &self.0 {
            Place::Memory(bytes) => Self(Place::Memory(bytes.slice(start..end))),
            Place::File { source, offset, .. } => {
                Self::in_file(source.clone(), offset + start as u64, len)
            }
            Place::Elsewhere { offset, .. } => {
                Self(Place::Elsewhere { offset: offset + start, len })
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
        self.for_each_chunk(|_, chunk| {
            bytes.extend_from_slice(chunk);
            Ok(())
        })
    }

    /// Adds `range`, which must be in bounds, to the end of `bytes`.
    #[doc(hidden)]
    pub fn append_range(&self, range: Range<usize>, bytes: &mut Vec<u8>) -> Result<()> {
        if let Place::Memory(own) = &self.0 {
            bytes.extend_from_slice(&own[range]);
            return Ok(());
        }
        let start = bytes.len();
        bytes.resize(start + range.len(), 0);
        self.read_at(range.start, &mut bytes[start..])
    }

    /// Lends `range`, which must be in bounds. Bytes from a file are read into `scratch`.
    #[doc(hidden)]
    pub fn view<'a>(&'a self, range: Range<usize>, scratch: &'a mut Vec<u8>) -> Result<&'a [u8]> {
        if let Place::Memory(bytes) = &self.0 {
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
            Place::Memory(bytes) => into.copy_from_slice(&bytes[start..][..into.len()]),
            Place::File { source, offset, .. } => source.read(offset + start as u64, into)?,
            Place::Elsewhere { .. } => return Err(Error::invalid("an outline has no contents")),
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
        self.for_each_chunk(|_, chunk| writer.write_all(chunk))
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
            Place::Memory(bytes) if bytes.is_unique() => Ok(bytes.into()),
            _ => self.to_vec(),
        }
    }

    pub(crate) fn reader(&self) -> Reader<'_> {
        Reader { data: self, position: 0 }
    }
}

impl From<Vec<u8>> for Data {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Place::Memory(bytes.into()))
    }
}

/// Equal when the bytes are; bytes that can't be read equal nothing.
impl PartialEq for Data {
    fn eq(&self, other: &Self) -> bool {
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

pub(crate) struct Reader<'a> {
    data: &'a Data,
    position: u64,
}

impl Read for Reader<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let start = self.position.min(self.data.len() as u64) as usize;
        let count = into.len().min(self.data.len() - start);
        self.data.read_at(start, &mut into[..count])?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for Reader<'_> {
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
