//! A value in a file, with the name and version of its format, and a checksum at the end.

use std::io::{self, Write};
use std::path::Path;

use redpoll_sys::{Error, Result, atomic};

use super::{Encoded, decode};
use crate::{Data, Value};

/// One kind of stored value.
pub struct Format {
    /// What it holds, in the words of error messages.
    pub name: &'static str,
    /// The version that this code writes. It reads that one, and all before it.
    pub version: i64,
}

impl Format {
    /// Streams `content` into `writer`.
    pub fn write_to(&self, content: Value, writer: &mut impl Write) -> io::Result<()> {
        let value = Value::dict([
            ("format", self.name.into()),
            ("version", self.version.into()),
            ("content", content),
        ]);
        let mut writer = Checksummed::new(writer);
        Encoded::new(&value)?.write_to(&mut writer)?;
        let checksum = writer.checksum();
        writer.write_all(&checksum.to_le_bytes())
    }

    /// Writes `content` to `path`, atomically.
    pub fn save(&self, content: Value, path: &Path) -> Result<()> {
        atomic::write(path, |writer| self.write_to(content, writer))
    }

    /// As [`Format::save`], for a file that only its owner may read.
    pub fn save_private(&self, content: Value, path: &Path) -> Result<()> {
        atomic::write_private(path, |writer| self.write_to(content, writer))
    }

    /// Verifies `data` and gives its content.
    pub fn read(&self, data: &Data) -> Result<Value> {
        let name = self.name;
        let damaged = || Error::invalid(format!("not a Redpoll {name}, or a damaged one"));
        let len = data.len().checked_sub(4).ok_or_else(damaged)?;
        let body = data.slice(0, len).ok_or_else(damaged)?;
        let mut stated = [0; 4];
        data.read_at(len, &mut stated)?;
        if checksum(&body)? != u32::from_le_bytes(stated) {
            return Err(damaged());
        }
        let mut value = decode(&body)?;
        if value.take::<String>("format")? != name {
            return Err(damaged());
        }
        match value.take::<i64>("version")? {
            version if (1..=self.version).contains(&version) => value.take("content"),
            version => Err(Error::invalid(format!(
                "the {name} has version {version}, and this Redpoll reads {}: upgrade it",
                self.version
            ))),
        }
    }

    /// Verifies the file at `path` and gives its content, whose tensors stay in the file.
    pub fn open(&self, path: &Path) -> Result<Value> {
        self.read(&Data::open(path)?).map_err(|error| error.in_file(path))
    }
}

/// The CRC-32 of `data`.
pub fn checksum(data: &Data) -> Result<u32> {
    let mut hasher = crc32fast::Hasher::new();
    data.for_each_chunk(|_, chunk| {
        hasher.update(chunk);
        Ok::<_, Error>(())
    })?;
    Ok(hasher.finalize())
}

/// The checksum of a file, or of the names and contents of a folder's files.
pub fn checksum_of_path(path: &Path) -> Result<u32> {
    if !path.is_dir() {
        return checksum(&Data::open(path)?);
    }
    let mut listing = Vec::new();
    for file in redpoll_sys::folder::files_in(path)? {
        listing.extend(file.as_os_str().as_encoded_bytes());
        listing.extend(checksum_of_path(&path.join(file))?.to_le_bytes());
    }
    checksum(&listing.into())
}

/// A writer that keeps the CRC-32 of what passes through it.
pub struct Checksummed<W> {
    writer: W,
    hasher: crc32fast::Hasher,
}

impl<W> Checksummed<W> {
    /// Wraps `writer`.
    pub fn new(writer: W) -> Self {
        Self { writer, hasher: crc32fast::Hasher::new() }
    }

    /// The checksum so far.
    pub fn checksum(&self) -> u32 {
        self.hasher.clone().finalize()
    }
}

impl<W: Write> Write for Checksummed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.writer.write(bytes)?;
        self.hasher.update(&bytes[..count]);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}
