//! A value that many calls share, such as a round's model, encoded once for a child to read.

use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use redpoll_sys::{IoContext, Result, atomic};
use redpoll_tensor::codec::{Encoded, decode};
use redpoll_tensor::file_pool::{FilePool, overwrite};
use redpoll_tensor::{Data, Value};

use super::messages::SharedBytes;

/// The encoding: in a pool's file, or in memory if it is short.
pub struct StagedValue {
    data: Data,
    /// Unique among staged values. The file is not, since a later value may reuse it.
    pub(super) serial: u64,
    decoded: OnceLock<Value>,
}

impl StagedValue {
    /// The most bytes that are not worth a file.
    pub const SHORT: usize = 32 << 10;

    /// Encodes `value`.
    pub fn new(value: &Value, files: &FilePool) -> Result<Self> {
        Self::of_parts(&Encoded::new(value)?.into_parts(), files)
    }

    /// Takes an encoding that comes in `parts`. One that is in a pool's file already is not copied.
    pub fn of_parts(parts: &[Data], files: &FilePool) -> Result<Self> {
        static COUNT: AtomicU64 = AtomicU64::new(1);
        let len = parts.iter().map(Data::len).sum();
        let data = match parts {
            [whole] if len <= Self::SHORT || whole.pooled_location().is_some() => whole.clone(),
            _ if len <= Self::SHORT => {
                let mut bytes = Vec::with_capacity(len);
                parts.iter().try_for_each(|part| part.append_range(0..part.len(), &mut bytes))?;
                bytes.into()
            }
            _ => {
                let file = files.take();
                write_parts(parts, file.path())?;
                Data::in_pooled_file(file, len)?
            }
        };
        Ok(Self { data, serial: COUNT.fetch_add(1, Ordering::Relaxed), decoded: OnceLock::new() })
    }

    /// The value. Its tensors stay where they are.
    pub fn value(&self) -> Result<&Value> {
        if let Some(value) = self.decoded.get() {
            return Ok(value);
        }
        decode(&self.data).map(|value| self.decoded.get_or_init(|| value))
    }

    pub(super) fn for_child(&self) -> SharedBytes {
        let located = SharedBytes { len: self.data.len(), ..SharedBytes::default() };
        match self.data.pooled_location() {
            Some((file, offset)) => {
                SharedBytes { file: file.into(), offset: offset as usize, ..located }
            }
            None => SharedBytes { inline: Some(self.data.clone()), ..located },
        }
    }
}

/// Writes `parts` over the start of the pool's file at `path`. After a failure the file takes no room.
pub(super) fn write_parts(parts: &[Data], path: &Path) -> Result<()> {
    let write = || {
        let mut writer = BufWriter::with_capacity(64 << 10, overwrite(path)?);
        parts.iter().try_for_each(|part| part.write_to(&mut writer))?;
        writer.flush()
    };
    let written = write().inspect_err(|_| drop(std::fs::remove_file(path)));
    written.cannot("write a temporary file in", atomic::folder_of(path))
}
