//! For `#[serde(with)]`: a field that is already a [`Value`], or a part of one.
//!
//! serde's data model has no tensors. So such a field is announced as a unit struct with a special
//! name, and the value itself is handed over in a thread-local slot.

use std::cell::Cell;

use serde::de::{Error, IgnoredAny};
use serde::{Deserializer, Serializer};

use crate::{FromValue, Value};

pub(super) const NAME: &str = "redpoll::Value";

thread_local! {
    pub(super) static SLOT: Cell<Value> = const { Cell::new(Value::None) };
}

/// Writes the field.
pub fn serialize<S: Serializer>(
    field: &(impl Clone + Into<Value>),
    serializer: S,
) -> Result<S::Ok, S::Error> {
    SLOT.set(field.clone().into());
    serializer.serialize_unit_struct(NAME)
}

/// Reads the field.
pub fn deserialize<'de, D: Deserializer<'de>, T: FromValue>(
    deserializer: D,
) -> Result<T, D::Error> {
    deserializer.deserialize_unit_struct(NAME, IgnoredAny)?;
    T::from_value(SLOT.take()).ok_or_else(|| Error::custom("the value is of another kind"))
}
