//! Plain data, as functions take it and clients keep it.

use std::fmt;

use indexmap::{Equivalent, IndexMap};
use redpoll_sys::{Error, Result};

use crate::{Data, Tensor};

/// What functions take and return, and what clients keep: plain data that is never pickled.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Value {
    #[default]
    None,
    Bool(bool),
    Int(i64),
    /// An integer that does not fit `i64`, in little-endian two's complement.
    BigInt(Vec<u8>),
    Float(f64),
    Str(String),
    Bytes(Data),
    Tensor(Tensor),
    List(Vec<Value>),
    Tuple(Vec<Value>),
    Dict(Dict),
}

/// The start of the key by which a dict stands for a [named tuple](crate::Typed).
pub(crate) const NAMED_TUPLE: &str = "redpoll.named_tuple ";

/// Values by key, in the order of insertion.
pub type Dict = IndexMap<Key, Value>;

/// A dict's key. A `&str` finds a string key.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Key {
    Str(String),
    Int(i64),
}

impl std::hash::Hash for Key {
    fn hash<H: std::hash::Hasher>(&self, hasher: &mut H) {
        match self {
            Self::Str(key) => key.hash(hasher),
            Self::Int(key) => key.hash(hasher),
        }
    }
}

impl Equivalent<Key> for str {
    fn equivalent(&self, key: &Key) -> bool {
        matches!(key, Key::Str(key) if key == self)
    }
}

impl Key {
    /// A path through nested dicts and lists as Python writes it, such as `["a"][0]`.
    #[doc(hidden)]
    pub fn path(keys: &[Self]) -> String {
        let step = |key: &Self| match key {
            Self::Str(key) if key.starts_with(NAMED_TUPLE) => String::new(),
            Self::Str(key) => format!("[{key:?}]"),
            Self::Int(key) => format!("[{key}]"),
        };
        keys.iter().map(step).collect()
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Str(key) => key.fmt(f),
            Self::Int(key) => key.fmt(f),
        }
    }
}

macro_rules! conversions {
    ($($from:ty => $to:ident::$variant:ident),*) => {$(
        impl From<$from> for $to {
            fn from(value: $from) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

conversions!(
    &str => Key::Str, String => Key::Str, i64 => Key::Int,
    &str => Value::Str, String => Value::Str, i64 => Value::Int, f64 => Value::Float,
    bool => Value::Bool, Data => Value::Bytes, Tensor => Value::Tensor, Dict => Value::Dict
);

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::None, Into::into)
    }
}

impl Value {
    /// A dict of `entries`.
    pub fn dict<K: Into<Key>>(entries: impl IntoIterator<Item = (K, Self)>) -> Self {
        Self::Dict(entries.into_iter().map(|(key, value)| (key.into(), value)).collect())
    }

    /// The value as a number, if it is a bool, an integer, a float, or a tensor without dimensions.
    pub fn as_f64(&self) -> Option<f64> {
        match self {
            Self::Bool(value) => Some(f64::from(*value)),
            Self::Int(value) => Some(*value as f64),
            Self::Float(value) => Some(*value),
            Self::Tensor(tensor) if tensor.spec().shape().is_empty() => tensor.to_f64().ok()?.pop(),
            _ => None,
        }
    }

    /// What kind of value this is, for messages.
    #[doc(hidden)]
    pub fn kind(&self) -> &'static str {
        match self {
            Self::None => "None",
            Self::Bool(_) => "a bool",
            Self::Int(_) | Self::BigInt(_) => "an int",
            Self::Float(_) => "a float",
            Self::Str(_) => "a string",
            Self::Bytes(_) => "bytes",
            Self::Tensor(_) => "an array",
            Self::List(_) => "a list",
            Self::Tuple(_) => "a tuple",
            Self::Dict(_) => "a dict",
        }
    }

    /// The value with its bytes and tensors copied to memory, so that it depends on no file and on
    /// nobody else's array.
    #[doc(hidden)]
    pub fn copied(mut self) -> Result<Self> {
        for data in self.data_mut() {
            *data = data.to_vec()?.into();
        }
        Ok(self)
    }

    /// The values in this one that hold no others, in the order of the encoding.
    #[doc(hidden)]
    pub fn leaves_mut(&mut self) -> Vec<&mut Self> {
        let (mut leaves, mut stack) = (Vec::new(), vec![self]);
        while let Some(value) = stack.pop() {
            match value {
                Self::List(items) | Self::Tuple(items) => stack.extend(items.iter_mut().rev()),
                Self::Dict(entries) => stack.extend(entries.values_mut().rev()),
                leaf => leaves.push(leaf),
            }
        }
        leaves
    }

    /// Its tensors, in the order of the encoding.
    #[doc(hidden)]
    pub fn tensors_mut(&mut self) -> impl Iterator<Item = &mut Tensor> {
        let leaves = self.leaves_mut().into_iter();
        leaves.filter_map(|leaf| if let Self::Tensor(tensor) = leaf { Some(tensor) } else { None })
    }

    /// Whether it is or holds a tensor.
    #[doc(hidden)]
    pub fn has_tensors(&self) -> bool {
        match self {
            Self::List(items) | Self::Tuple(items) => items.iter().any(Self::has_tensors),
            Self::Dict(entries) => entries.values().any(Self::has_tensors),
            other => matches!(other, Self::Tensor(_)),
        }
    }

    /// The bytes of its tensors, bytes, strings and numbers, without its keys and its structure.
    #[doc(hidden)]
    pub fn payload_bytes(&self) -> usize {
        match self {
            Self::None => 0,
            Self::Bool(_) => 1,
            Self::Int(_) | Self::Float(_) => 8,
            Self::BigInt(bytes) => bytes.len(),
            Self::Str(text) => text.len(),
            Self::Bytes(data) | Self::Tensor(Tensor { data, .. }) => data.len(),
            Self::List(items) | Self::Tuple(items) => items.iter().map(Self::payload_bytes).sum(),
            Self::Dict(entries) => entries.values().map(Self::payload_bytes).sum(),
        }
    }

    /// The contents of its bytes and tensors. A replacement must have the same length.
    #[doc(hidden)]
    pub fn data_mut(&mut self) -> Vec<&mut Data> {
        let contents = self.leaves_mut().into_iter().filter_map(|leaf| match leaf {
            Self::Bytes(data) | Self::Tensor(Tensor { data, .. }) => Some(data),
            _ => None,
        });
        contents.collect()
    }

    /// The value with any bytes and tensors that lie in files read into memory.
    #[doc(hidden)]
    pub fn loaded(mut self) -> Result<Self> {
        for data in self.data_mut().into_iter().filter(|data| data.in_memory().is_none()) {
            *data = data.to_vec()?.into();
        }
        Ok(self)
    }

    /// Whether the two have the same bits. Unlike under `==`, the order of keys counts, −0 differs
    /// from 0, and a NaN equals itself.
    #[doc(hidden)]
    pub fn is_identical(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Float(a), Self::Float(b)) => a.to_bits() == b.to_bits(),
            (Self::List(a), Self::List(b)) | (Self::Tuple(a), Self::Tuple(b)) => {
                a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.is_identical(b))
            }
            (Self::Dict(a), Self::Dict(b)) => Self::are_identical_dicts(a, b),
            _ => self == other,
        }
    }

    /// [`Value::is_identical`] for dicts.
    #[doc(hidden)]
    pub fn are_identical_dicts(a: &Dict, b: &Dict) -> bool {
        a.keys().eq(b.keys()) && a.values().zip(b.values()).all(|(a, b)| a.is_identical(b))
    }

    /// [`Value::copied`] for each of `entries`.
    #[doc(hidden)]
    pub fn copied_dict(entries: Dict) -> Result<Dict> {
        entries.into_iter().map(|(key, value)| Ok((key, value.copied()?))).collect()
    }

    /// Takes the entry `name` out of a dict, as a `T`. An absent entry counts as `None`.
    #[doc(hidden)]
    pub fn take<T: FromValue>(&mut self, name: &str) -> Result<T> {
        let Self::Dict(entries) = self else {
            return Err(Error::invalid(format!("expected a dict, found {}", self.kind())));
        };
        let value = entries.get_mut(name).map(std::mem::take).unwrap_or_default();
        let kind = value.kind();
        T::from_value(value).ok_or_else(|| Error::invalid(format!("{name} can't be {kind}")))
    }
}

/// A type that [`Value::take`] can give.
pub trait FromValue: Sized {
    /// `None` if the value is of another kind.
    fn from_value(value: Value) -> Option<Self>;
}

macro_rules! extractions {
    ($($type:ty: $pattern:pat => $result:expr;)*) => {$(
        impl FromValue for $type {
            fn from_value(value: Value) -> Option<Self> {
                #[allow(irrefutable_let_patterns)]
                if let $pattern = value { $result } else { None }
            }
        }
    )*};
}

extractions! {
    Value: value => Some(value);
    bool: Value::Bool(value) => Some(value);
    i64: Value::Int(value) => Some(value);
    u64: Value::Int(value) => value.try_into().ok();
    usize: Value::Int(value) => value.try_into().ok();
    f64: Value::Float(value) => Some(value);
    String: Value::Str(value) => Some(value);
    Data: Value::Bytes(value) => Some(value);
    Tensor: Value::Tensor(value) => Some(value);
    Dict: Value::Dict(value) => Some(value);
}

impl<T: FromValue> FromValue for Option<T> {
    fn from_value(value: Value) -> Option<Self> {
        match value {
            Value::None => Some(None),
            value => T::from_value(value).map(Some),
        }
    }
}

impl<T: FromValue> FromValue for Vec<T> {
    fn from_value(value: Value) -> Option<Self> {
        let Value::List(items) = value else { return None };
        items.into_iter().map(T::from_value).collect()
    }
}

impl<T: FromValue> FromValue for std::collections::BTreeMap<String, T> {
    fn from_value(value: Value) -> Option<Self> {
        let entries = Dict::from_value(value)?.into_iter();
        entries.map(|(key, value)| Some((key.to_string(), T::from_value(value)?))).collect()
    }
}
