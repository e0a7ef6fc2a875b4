//! A value's file: a header and the chunks, as `docs/formats.md` describes them.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;

use redpoll_sys::{IoContext, text};
use redpoll_tensor::codec::Encoded;
use rustix::fs::{Mode, OFlags};

use super::draft::DraftFile;
use crate::{Entry, Error, Id, Result, chunk};

const MAGIC: &[u8; 3] = b"RPS";
const VERSION: u8 = 1;
/// The header up to the space's name and the key.
const FIXED: usize = 48;

fn header_len(space_len: usize, key_len: usize) -> usize {
    FIXED + space_len + key_len + 4
}

/// Writes the chunks, and leaves room for the header.
pub(super) fn write(
    draft: &DraftFile,
    space: &str,
    value: &Encoded<'_>,
    id: Id,
    key_len: usize,
) -> Result<()> {
    let start = header_len(space.len(), key_len) as u64;
    chunk::cut(value, id, |index, stored| {
        let written = draft.file.write_all_at(stored, start + index as u64 * chunk::STORED as u64);
        Ok(written.cannot("write", &draft.path)?)
    })
}

/// Writes the header, and waits for the disk.
pub(super) fn write_header(draft: &DraftFile, space: &str, entry: &Entry) -> Result<()> {
    let mut header = [&MAGIC[..], &[VERSION], &entry.id.0.to_le_bytes()].concat();
    let words = [entry.size as u64, entry.written, entry.expires.unwrap_or(0)];
    header.extend(words.iter().flat_map(|word| word.to_le_bytes()));
    header.extend([space, &entry.key].iter().flat_map(|text| (text.len() as u16).to_le_bytes()));
    header.extend(space.bytes().chain(entry.key.bytes()));
    header.extend(crc32fast::hash(&header).to_le_bytes());
    let sealed = draft.file.write_all_at(&header, 0).and_then(|()| draft.file.sync_all());
    Ok(sealed.cannot("write", &draft.path)?)
}

pub(super) fn damaged(path: &Path) -> Error {
    Error::Damaged(format!("{} is damaged: write its value again, or remove it", text::path(path)))
}

/// Over NFS, an open file is lost when another machine replaces it.
fn is_lost(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::StaleNetworkFileHandle)
}

pub(super) struct ValueFile {
    pub(super) space: String,
    pub(super) entry: Entry,
    file: File,
}

impl ValueFile {
    pub(super) fn open(path: &Path) -> Result<Option<Self>> {
        let mut tries = 0..10;
        loop {
            return match Self::try_open(path) {
                Ok(file) => file.map(Some),
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
                Err(error) if is_lost(&error) && tries.next().is_some() => continue,
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => Err(damaged(path)),
                Err(error) => Ok(Err(error).cannot("read", path)?),
            };
        }
    }

    fn try_open(path: &Path) -> io::Result<Result<Self>> {
        // A pipe in its place would otherwise wait for a writer.
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
        let mut header = vec![0; FIXED];
        file.read_exact_at(&mut header, 0)?;
        if header.starts_with(MAGIC) && header[3] > VERSION {
            return Ok(Err(Error::too_new(&text::path(path), header[3])));
        }
        let [space_len, key_len] = [44, 46].map(|at| number(&header[at..at + 2]) as usize);
        header.resize(header_len(space_len, key_len), 0);
        file.read_exact_at(&mut header[FIXED..], FIXED as u64)?;
        let found = parse(&header, space_len).map(|(space, entry)| Self { space, entry, file });
        Ok(found.ok_or_else(|| damaged(path)))
    }

    pub(super) fn is_live(&self, now: u64) -> bool {
        self.entry.expires.is_none_or(|expires| now < expires)
    }

    /// Reads chunk `index` into `buffer`, unless the file no longer has it.
    pub(super) fn chunk<'a>(
        &self,
        index: usize,
        buffer: &'a mut Vec<u8>,
    ) -> io::Result<Option<&'a [u8]>> {
        buffer.resize(chunk::stored_len(self.entry.size, index), 0);
        let start = header_len(self.space.len(), self.entry.key.len()) as u64;
        match self.file.read_exact_at(buffer, start + index as u64 * chunk::STORED as u64) {
            Err(error) if is_lost(&error) || error.kind() == ErrorKind::UnexpectedEof => Ok(None),
            other => other.map(|()| Some(&buffer[..])),
        }
    }
}

fn number(little_endian: &[u8]) -> u128 {
    little_endian.iter().rfold(0, |number, byte| number << 8 | u128::from(*byte))
}

fn parse(header: &[u8], space_len: usize) -> Option<(String, Entry)> {
    let (header, stated) = header.split_last_chunk()?;
    let [size, written, expires] = [20, 28, 36].map(|at| number(&header[at..at + 8]) as u64);
    if *stated != crc32fast::hash(header).to_le_bytes() || !(1..=chunk::MAX_SIZE).contains(&size) {
        return None;
    }
    let (space, key) = str::from_utf8(&header[FIXED..]).ok()?.split_at_checked(space_len)?;
    let (id, size) = (Id(number(&header[4..20])), size.try_into().ok()?);
    let expires = (expires != 0).then_some(expires);
    Some((space.into(), Entry { key: key.into(), id, size, written, expires }))
}
