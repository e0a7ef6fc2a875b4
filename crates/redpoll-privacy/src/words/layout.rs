//! The form of a value without its numbers, which all sites of a sum must share.

use redpoll_sys::text;
use redpoll_tensor::{DType, Home, Key, Spec, Value, record};
use serde::{Deserialize, Serialize};

use super::wide::DIGITS;
use crate::bytes::Digest;
use crate::error::{Result, invalid};
use crate::hashing::FieldHasher;

/// One item of a value. The items of a list, a tuple or a dict follow it.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum LayoutItem {
    /// A wide number, and a word that counts the sites at which it is a float.
    Number,
    /// A word for each element.
    Array(Spec),
    /// A pooled metric's sums, which have two floats each: a wide number for each pair.
    Sums(Spec),
    /// What all sites have alike, such as None or a histogram's edges.
    Fixed(Value),
    List(usize),
    Tuple(usize),
    Dict(Vec<Key>),
}

/// The form of a reply beside its model: its metrics' names, and the structure of its extra or value.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ReplyLayout(pub(super) Vec<LayoutItem>);

/// A [`LayoutItem`] as it travels.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct LayoutRecord {
    kind: String,
    /// An array's shape, or the length of a list.
    shape: Vec<usize>,
    dtype: String,
    torch: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    jax: bool,
    /// What is fixed, or a dict's keys as a dict.
    #[serde(with = "record::raw")]
    value: Value,
}

impl LayoutItem {
    pub(super) fn words(&self) -> usize {
        match self {
            Self::Number => DIGITS + 1,
            Self::Array(spec) => spec.elements(),
            Self::Sums(spec) => (spec.elements() / 2).saturating_mul(DIGITS),
            _ => 0,
        }
    }

    fn to_record(&self) -> LayoutRecord {
        let of = |kind: &str| LayoutRecord { kind: kind.into(), ..LayoutRecord::default() };
        let array = |kind, spec: &Spec| LayoutRecord {
            shape: spec.outer_shape().into(),
            dtype: spec.outer_dtype().into(),
            jax: *spec.home() == Home::Jax,
            torch: matches!(spec.home(), Home::Torch(_)),
            ..of(kind)
        };
        match self {
            Self::Number => of("number"),
            Self::Array(spec) => array("array", spec),
            Self::Sums(spec) => array("sums", spec),
            Self::Fixed(value) => LayoutRecord { value: value.clone(), ..of("fixed") },
            Self::List(len) => LayoutRecord { shape: vec![*len], ..of("list") },
            Self::Tuple(len) => LayoutRecord { shape: vec![*len], ..of("tuple") },
            Self::Dict(keys) => {
                let keys = keys.iter().map(|key| (key.clone(), Value::None));
                LayoutRecord { value: Value::dict(keys), ..of("dict") }
            }
        }
    }

    fn from_record(
        LayoutRecord { kind, shape, dtype: name, torch, jax, value }: LayoutRecord,
    ) -> Result<Self> {
        let dtype = DType::ALL.iter().copied().find(|it| it.name() == name);
        let home = if torch {
            Home::Torch(None)
        } else if jax {
            Home::Jax
        } else {
            Home::NumPy
        };
        Ok(match (kind.as_str(), shape.as_slice(), dtype, value) {
            ("number", ..) => Self::Number,
            ("array", _, Some(dtype), _) if dtype.is_float() || dtype == DType::I64 => {
                Self::Array(Spec::new(dtype, &shape)?.at_home(home))
            }
            ("array", ..) if name == "complex64" => {
                Self::Array(Spec::complex(&shape)?.at_home(home))
            }
            ("sums", [.., 2], ..) => Self::Sums(Spec::new(DType::F64, &shape)?),
            ("fixed", .., value) => Self::Fixed(value.copied()?),
            ("list", [len], ..) => Self::List(*len),
            ("tuple", [len], ..) => Self::Tuple(*len),
            ("dict", .., Value::Dict(keys)) => Self::Dict(keys.into_keys().collect()),
            _ => return invalid("its layout is damaged"),
        })
    }

    fn describe(&self) -> String {
        match self {
            Self::Number => "a number".into(),
            Self::Array(spec) | Self::Sums(spec) => {
                format!("{} {:?}", spec.outer_dtype(), spec.outer_shape())
            }
            Self::Fixed(Value::None) => "None".into(),
            Self::Fixed(Value::Str(kind)) => text::line(kind),
            Self::Fixed(_) => "a metric's own bins or labels".into(),
            Self::List(len) => format!("a list of {len}"),
            Self::Tuple(len) => format!("a tuple of {len}"),
            Self::Dict(keys) => {
                format!(
                    "the names {{{}}}",
                    text::first_of(&keys.iter().map(Key::to_string).collect::<Vec<_>>(), 10)
                )
            }
        }
    }
}

impl ReplyLayout {
    /// How many words the value takes.
    pub fn words(&self) -> usize {
        self.0.iter().fold(0, |sum, item| sum.saturating_add(item.words()))
    }

    /// The form in which it travels.
    pub fn to_value(&self) -> Value {
        record::to_value(&self.0.iter().map(LayoutItem::to_record).collect::<Vec<_>>())
    }

    /// Reads what [`ReplyLayout::to_value`] gave, which may come from anyone.
    pub fn from_value(value: Value) -> Result<Self> {
        let records: Vec<LayoutRecord> = record::from_value(value)?;
        records.into_iter().map(LayoutItem::from_record).collect::<Result<_>>().map(Self)
    }

    /// What a ticket says of it.
    pub fn digest(&self) -> Result<Digest> {
        Ok(FieldHasher::new("layout").value(&self.to_value())?.digest())
    }

    /// Where it first differs from the layout of the `others`.
    pub fn difference_from(&self, others: &Self) -> Option<String> {
        let (own, other) = self.0.iter().zip(&others.0).find(|(own, other)| own != other)?;
        Some(format!("it has {}, where the others have {}", own.describe(), other.describe()))
    }
}
