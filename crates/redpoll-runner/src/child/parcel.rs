//! An encoded value on its way to a child.

use std::io::{BufWriter, Write};
use std::path::Path;

use redpoll_sys::{IoContext, Result};
use redpoll_tensor::codec::Encoded;
use redpoll_tensor::{Data, Value};
use tempfile::TempPath;

use super::path_value;

/// Where the value lies.
pub enum Parcel {
    /// In a file that nobody changes, which children map.
    File(TempPath),
    /// In memory, since it is too short to be worth a file.
    Short(Data),
}

impl Parcel {
    /// The most bytes that are worth sending as they are.
    pub const SHORT: usize = 32 << 10;

    /// Puts `value` in a file in `folder`.
    pub(crate) fn of(value: &Value, folder: &Path) -> Result<Self> {
        stage(&Encoded::new(value)?, folder).map(Self::File)
    }

    /// Its bytes.
    pub fn open(&self) -> Result<Data> {
        match self {
            Self::File(path) => Data::open(path),
            Self::Short(data) => Ok(data.clone()),
        }
    }

    /// Its field in a call.
    pub(super) fn field(&self) -> (&'static str, Value) {
        match self {
            Self::File(path) => ("file", path_value(path)),
            Self::Short(data) => ("short", Value::Bytes(data.clone())),
        }
    }
}

/// Writes `value` to a new file in `folder`.
pub(super) fn stage(value: &Encoded<'_>, folder: &Path) -> Result<TempPath> {
    let write = || {
        let file = tempfile::Builder::new().prefix("value-").tempfile_in(folder)?;
        let mut writer = BufWriter::with_capacity(64 << 10, file.as_file());
        value.write_to(&mut writer)?;
        writer.flush()?;
        drop(writer);
        Ok(file.into_temp_path())
    };
    write().cannot("write a temporary file in", folder)
}
