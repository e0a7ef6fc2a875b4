//! serde's serializer into a [`Value`].

use serde::ser::{
    Error, Impossible, Serialize, SerializeMap, SerializeSeq, SerializeStruct, SerializeTuple,
    Serializer,
};

use super::error::RecordError;
use super::raw;
use crate::{Dict, Key, Value};

type Result<T = Value> = std::result::Result<T, RecordError>;
type Unsupported = Impossible<Value, RecordError>;

pub(super) struct ValueSerializer;

macro_rules! scalars {
    ($($method:ident($name:ident: $type:ty) => $value:expr;)*) => {$(
        fn $method(self, $name: $type) -> Result {
            Ok($value)
        }
    )*};
}

macro_rules! unsupported {
    ($($method:ident$(<$generic:ident>)?($($type:ty),*) -> $result:ty;)*) => {$(
        fn $method$(<$generic: ?Sized + Serialize>)?(self, $(_: $type),*) -> Result<$result> {
            Err(Error::custom(concat!("no record uses ", stringify!($method))))
        }
    )*};
}

impl Serializer for ValueSerializer {
    type Ok = Value;
    type Error = RecordError;
    type SerializeSeq = ListBuilder;
    type SerializeTuple = ListBuilder;
    type SerializeMap = DictBuilder;
    type SerializeStruct = DictBuilder;
    type SerializeTupleStruct = Unsupported;
    type SerializeTupleVariant = Unsupported;
    type SerializeStructVariant = Unsupported;

    scalars! {
        serialize_bool(truth: bool) => truth.into();
        serialize_i8(number: i8) => Value::Int(number.into());
        serialize_i16(number: i16) => Value::Int(number.into());
        serialize_i32(number: i32) => Value::Int(number.into());
        serialize_i64(number: i64) => Value::Int(number);
        serialize_u8(number: u8) => Value::Int(number.into());
        serialize_u16(number: u16) => Value::Int(number.into());
        serialize_u32(number: u32) => Value::Int(number.into());
        serialize_u64(number: u64) => Value::Int(number.try_into().unwrap_or(i64::MAX));
        serialize_f32(number: f32) => Value::Float(number.into());
        serialize_f64(number: f64) => number.into();
        serialize_char(letter: char) => letter.to_string().into();
        serialize_str(text: &str) => text.into();
        serialize_bytes(bytes: &[u8]) => Value::Bytes(bytes.to_vec().into());
    }

    unsupported! {
        serialize_unit_variant(&'static str, u32, &'static str) -> Value;
        serialize_newtype_variant<T>(&'static str, u32, &'static str, &T) -> Value;
        serialize_tuple_struct(&'static str, usize) -> Unsupported;
        serialize_tuple_variant(&'static str, u32, &'static str, usize) -> Unsupported;
        serialize_struct_variant(&'static str, u32, &'static str, usize) -> Unsupported;
    }

    fn serialize_none(self) -> Result {
        Ok(Value::None)
    }

    fn serialize_some<T: ?Sized + Serialize>(self, inner: &T) -> Result {
        inner.serialize(self)
    }

    fn serialize_unit(self) -> Result {
        Ok(Value::None)
    }

    fn serialize_unit_struct(self, name: &str) -> Result {
        Ok(if name == raw::NAME { raw::SLOT.take() } else { Value::None })
    }

    fn serialize_newtype_struct<T: ?Sized + Serialize>(self, _: &str, inner: &T) -> Result {
        inner.serialize(self)
    }

    fn serialize_seq(self, len: Option<usize>) -> Result<ListBuilder> {
        Ok(ListBuilder(Vec::with_capacity(len.unwrap_or(0))))
    }

    fn serialize_tuple(self, len: usize) -> Result<ListBuilder> {
        self.serialize_seq(Some(len))
    }

    fn serialize_map(self, len: Option<usize>) -> Result<DictBuilder> {
        Ok(DictBuilder { entries: Dict::with_capacity(len.unwrap_or(0)), key: Key::Int(0) })
    }

    fn serialize_struct(self, _: &str, len: usize) -> Result<DictBuilder> {
        self.serialize_map(Some(len))
    }
}

pub(super) struct ListBuilder(Vec<Value>);

macro_rules! list_builder {
    ($($trait:ident),*) => {$(
        impl $trait for ListBuilder {
            type Ok = Value;
            type Error = RecordError;

            fn serialize_element<T: ?Sized + Serialize>(&mut self, item: &T) -> Result<()> {
                item.serialize(ValueSerializer).map(|item| self.0.push(item))
            }

            fn end(self) -> Result {
                Ok(Value::List(self.0))
            }
        }
    )*};
}

list_builder!(SerializeSeq, SerializeTuple);

pub(super) struct DictBuilder {
    entries: Dict,
    /// The key of the value that comes next.
    key: Key,
}

impl SerializeMap for DictBuilder {
    type Ok = Value;
    type Error = RecordError;

    fn serialize_key<T: ?Sized + Serialize>(&mut self, key: &T) -> Result<()> {
        let Value::Str(key) = key.serialize(ValueSerializer)? else {
            return Err(Error::custom("a record's keys are strings"));
        };
        self.key = key.into();
        Ok(())
    }

    fn serialize_value<T: ?Sized + Serialize>(&mut self, value: &T) -> Result<()> {
        let key = std::mem::replace(&mut self.key, Key::Int(0));
        value.serialize(ValueSerializer).map(|value| drop(self.entries.insert(key, value)))
    }

    fn end(self) -> Result {
        Ok(self.entries.into())
    }
}

impl SerializeStruct for DictBuilder {
    type Ok = Value;
    type Error = RecordError;

    fn serialize_field<T: ?Sized + Serialize>(&mut self, name: &str, value: &T) -> Result<()> {
        self.serialize_entry(name, value)
    }

    fn end(self) -> Result {
        SerializeMap::end(self)
    }
}
