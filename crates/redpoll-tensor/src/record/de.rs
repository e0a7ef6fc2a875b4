//! serde's deserializer over a [`Value`].

use serde::de::value::SeqDeserializer;
use serde::de::{DeserializeSeed, Deserializer, IntoDeserializer, MapAccess, Visitor};

use super::error::RecordError;
use super::raw;
use crate::{Key, Value};

type Result<T> = std::result::Result<T, RecordError>;

pub(super) struct ValueDeserializer(pub(super) Value);

impl IntoDeserializer<'_, RecordError> for ValueDeserializer {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for ValueDeserializer {
    type Error = RecordError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.0 {
            Value::None => visitor.visit_unit(),
            Value::Bool(truth) => visitor.visit_bool(truth),
            Value::Int(number) => visitor.visit_i64(number),
            Value::Float(number) => visitor.visit_f64(number),
            Value::Str(text) => visitor.visit_string(text),
            Value::List(items) => {
                SeqDeserializer::new(items.into_iter().map(Self)).deserialize_any(visitor)
            }
            Value::Dict(entries) => {
                visitor.visit_map(DictAccess { entries: entries.into_iter(), current: None })
            }
            _ => Err(RecordError::WrongKind),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.0 {
            Value::None => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, name: &str, visitor: V) -> Result<V::Value> {
        if name == raw::NAME {
            raw::SLOT.set(self.0);
        }
        visitor.visit_unit()
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value> {
        // A derived visitor would also take a list, by position.
        match self.0 {
            Value::Dict(_) => self.deserialize_any(visitor),
            _ => Err(RecordError::WrongKind),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit seq tuple
        tuple_struct map enum identifier
    }
}

struct DictAccess {
    entries: indexmap::map::IntoIter<Key, Value>,
    current: Option<(Key, Value)>,
}

impl<'de> MapAccess<'de> for DictAccess {
    type Error = RecordError;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>> {
        self.current = self.entries.next();
        let read = |(key, _): &(Key, Value)| match key {
            Key::Str(name) => seed.deserialize(name.as_str().into_deserializer()),
            Key::Int(number) => seed.deserialize(number.to_string().into_deserializer()),
        };
        self.current.as_ref().map(read).transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value> {
        let (key, value) = self.current.take().ok_or(RecordError::WrongKind)?;
        let kind = value.kind();
        seed.deserialize(ValueDeserializer(value)).map_err(|error| error.in_field(key, kind))
    }
}
