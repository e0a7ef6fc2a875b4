//! Turns a struct into a [`Value`] and back through serde, for messages and stored records.
//!
//! A struct is a dict with its fields in order, `None` stands for an absent field, and unknown keys
//! are ignored. A field that is itself a [`Value`], a [`Dict`](crate::Dict) or [`Data`](crate::Data)
//! takes `#[serde(with = "record::raw")]`, so that its tensors pass through without a copy.

mod de;
mod error;
pub mod raw;
mod ser;
#[cfg(test)]
mod tests;

use redpoll_sys::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Value;

/// `record` as a value. A count above `i64::MAX` is clamped to `i64::MAX`.
///
/// # Panics
/// If the type has a form that no record uses, such as an enum with fields or a map with list keys.
pub fn to_value(record: &impl Serialize) -> Value {
    record.serialize(ser::ValueSerializer).expect("a record has only plain fields")
}

/// The record in `value`, which may come from anyone. An error names the field at fault.
pub fn from_value<T: DeserializeOwned>(value: Value) -> Result<T> {
    let kind = value.kind();
    T::deserialize(de::ValueDeserializer(value)).map_err(|error| match error {
        error::RecordError::InField(message) => Error::Invalid(message),
        error::RecordError::WrongKind => Error::invalid(format!("expected a dict, found {kind}")),
    })
}

/// For `#[serde(with)]`: a path as bytes, since it need not be UTF-8.
pub mod path {
    use std::ffi::OsString;
    use std::os::unix::ffi::OsStringExt;
    use std::path::{Path, PathBuf};

    use serde::{Deserializer, Serializer, de};

    /// Writes the path.
    pub fn serialize<S: Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(path.as_os_str().as_encoded_bytes())
    }

    /// Reads the path.
    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
        let data: crate::Data = super::raw::deserialize(deserializer)?;
        Ok(OsString::from_vec(data.to_vec().map_err(de::Error::custom)?).into())
    }
}

/// For `#[serde(with)]`: a `u64` of which every bit counts, such as a seed, kept as a signed integer.
pub mod all_bits {
    use serde::{Deserialize, Deserializer, Serializer};

    /// Writes the number.
    pub fn serialize<S: Serializer>(number: &u64, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_i64(*number as i64)
    }

    /// Reads the number.
    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
        i64::deserialize(deserializer).map(|number| number as u64)
    }
}
