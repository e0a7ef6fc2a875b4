//! Python's types that a plain value would forget: named tuples, state dicts and sparse tensors.
//!
//! Each is a dict with one entry, whose key names the type and whose value is plain. So whatever stores
//! or sends values needs to know nothing of them. `docs/formats.md` lists the keys.

use std::borrow::Cow;

use crate::value::NAMED_TUPLE;
use crate::{Dict, Key, Tensor, Value};

const ORDERED_DICT: &str = "redpoll.ordered_dict";
const SPARSE: &str = "redpoll.sparse ";

/// A value that stands for a named tuple, a state dict or a sparse tensor.
#[allow(missing_docs)]
pub enum Typed<'a> {
    /// `fields` has the names of the items, with commas between them.
    NamedTuple { class: &'a str, fields: &'a str, items: &'a [Value] },
    /// `metadata` is a state dict's `_metadata`, or None.
    OrderedDict { entries: &'a Dict, metadata: &'a Value },
    /// The tensor is dense, and `layout` says how to make it sparse again.
    Sparse { layout: &'a str, tensor: &'a Tensor },
}

impl<'a> Typed<'a> {
    /// What `value` stands for, unless it is plain.
    pub fn of(value: &'a Value) -> Option<Self> {
        let Value::Dict(entries) = value else { return None };
        let (Key::Str(key), content) = entries.first().filter(|_| entries.len() == 1)? else {
            return None;
        };
        match content {
            Value::Tensor(tensor) => {
                Some(Self::Sparse { layout: key.strip_prefix(SPARSE)?, tensor })
            }
            Value::Tuple(parts) if key == ORDERED_DICT => match parts.as_slice() {
                [Value::Dict(entries), metadata] if !metadata.has_tensors() => {
                    Some(Self::OrderedDict { entries, metadata })
                }
                _ => None,
            },
            Value::Tuple(items) => {
                let (class, fields) = key.strip_prefix(NAMED_TUPLE)?.rsplit_once('(')?;
                let fields = fields.strip_suffix(')')?;
                let fits = fields.split_terminator(',').count() == items.len();
                fits.then_some(Self::NamedTuple { class, fields, items })
            }
            _ => None,
        }
    }

    /// The value for a named tuple of this `class`.
    pub fn named_tuple(class: &str, fields: &[String], items: Vec<Value>) -> Value {
        Value::dict([(format!("{NAMED_TUPLE}{class}({})", fields.join(",")), Value::Tuple(items))])
    }

    /// The value for an `OrderedDict`.
    pub fn ordered_dict(entries: Dict, metadata: Value) -> Value {
        Value::dict([(ORDERED_DICT, Value::Tuple(vec![entries.into(), metadata]))])
    }

    /// The value for a sparse tensor.
    pub fn sparse(layout: &str, dense: Tensor) -> Value {
        Value::dict([(format!("{SPARSE}{layout}"), dense.into())])
    }
}

impl Value {
    /// The plain tuple, dict or tensor if the value is [`Typed`], or else the value itself.
    #[doc(hidden)]
    pub fn untyped(&self) -> Cow<'_, Self> {
        Cow::Owned(match Typed::of(self) {
            Some(Typed::NamedTuple { items, .. }) => Self::Tuple(items.to_vec()),
            Some(Typed::OrderedDict { entries, .. }) => entries.clone().into(),
            Some(Typed::Sparse { tensor, .. }) => tensor.clone().into(),
            None => return Cow::Borrowed(self),
        })
    }

    /// As [`Value::untyped`], without a copy of a value that is plain already.
    #[doc(hidden)]
    pub fn into_untyped(self) -> Self {
        if Typed::of(&self).is_some() { self.untyped().into_owned() } else { self }
    }
}
