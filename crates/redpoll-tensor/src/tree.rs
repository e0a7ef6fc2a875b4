//! Takes a nested value apart into named tensors and the tree that held them, and puts it together again.

use std::fmt::{Display, Write};

use redpoll_sys::{Error, Result, text};

use crate::codec::Encoded;
use crate::container::flat_container;
use crate::{Container, DType, Spec, Tensor, Typed, Value};

/// The most bytes of a tree's encoding, and of all its leaves' names.
const MAX_BYTES: usize = 32 << 20;
/// The most leaves that are not tensors.
const MAX_CONSTANTS: usize = 100_000;

type NamedTensors = Vec<(String, Tensor)>;

/// A model's containers, with an empty tensor in the place of each real one.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Tree {
    pub(crate) value: Value,
    /// The other leaves, by their names.
    pub(crate) constants: Vec<(String, Value)>,
    /// Whether the model is more than one container of tensors. A flat model has a tree only for
    /// `_metadata` or sparse tensors, and is usable without the tree.
    pub(crate) is_nested: bool,
}

/// The empty tensor that stands for one whose bytes are stored elsewhere.
pub(crate) fn placeholder() -> Tensor {
    let spec = Spec::new(DType::U8, &[0]).expect("the shape is small");
    Tensor { spec, data: Vec::new().into() }
}

/// Finds the leaves of a value, and names each by its path, joined with dots.
#[derive(Default)]
struct LeafNames {
    path: String,
    bytes: usize,
    tensors: Vec<String>,
    constants: Vec<(String, Value)>,
}

impl LeafNames {
    fn visit(&mut self, value: &Value) -> Result<()> {
        match (value, Typed::of(value)) {
            (_, Some(Typed::NamedTuple { fields, items, .. })) => {
                self.visit_all(fields.split(',').zip(items))
            }
            (_, Some(Typed::OrderedDict { entries, .. })) | (Value::Dict(entries), None) => {
                self.visit_all(entries.iter())
            }
            (Value::List(items) | Value::Tuple(items), _) => self.visit_all((0..).zip(items)),
            (Value::Tensor(_), _) | (_, Some(Typed::Sparse { .. })) => {
                self.name().map(|name| self.tensors.push(name))
            }
            _ if self.constants.len() == MAX_CONSTANTS => Err(Error::invalid(format!(
                "the model has more than {MAX_CONSTANTS} entries that are not arrays"
            ))),
            _ => self.name().map(|name| self.constants.push((name, value.clone()))),
        }
    }

    fn visit_all<'a>(
        &mut self,
        items: impl Iterator<Item = (impl Display, &'a Value)>,
    ) -> Result<()> {
        let len = self.path.len();
        for (key, item) in items {
            let _ = write!(self.path, ".{key}");
            self.visit(item)?;
            self.path.truncate(len);
        }
        Ok(())
    }

    fn name(&mut self) -> Result<String> {
        self.bytes += self.path.len();
        check_size(self.bytes)?;
        // A tensor that is the whole model has no path.
        Ok(self.path.strip_prefix('.').unwrap_or("0").to_owned())
    }
}

fn check_size(bytes: usize) -> Result<()> {
    if bytes > MAX_BYTES {
        return Err(Error::invalid(format!(
            "the model's names, and its entries that are not arrays, take more than {} MiB",
            MAX_BYTES >> 20
        )));
    }
    Ok(())
}

impl Tree {
    /// The tree of `value`, its container if it is flat, and its tensors with their names.
    pub(crate) fn split(mut value: Value) -> Result<(Self, Container, NamedTensors)> {
        let container = flat_container(&value, |item| {
            matches!(item, Value::Tensor(_))
                || matches!(Typed::of(item), Some(Typed::Sparse { .. }))
        });
        let mut names = LeafNames::default();
        names.visit(&value)?;
        let tensors = value.tensors_mut().map(|tensor| std::mem::replace(tensor, placeholder()));
        let tensors: Vec<_> = names.tensors.into_iter().zip(tensors).collect();
        check_size(Encoded::new(&value)?.size())?;
        // Bytes may lie in a file that is about to be used again.
        let constants = names.constants.into_iter().map(|(name, it)| Ok((name, it.copied()?)));
        let constants = constants.collect::<Result<_>>()?;
        let tree = Self { value: value.copied()?, constants, is_nested: container.is_none() };
        Ok((tree, container.unwrap_or_default(), tensors))
    }

    /// The value with `tensors`, in order, in the places of the empty ones.
    pub(crate) fn filled(&self, tensors: impl Iterator<Item = Tensor>) -> Value {
        let mut value = self.value.clone();
        value.tensors_mut().zip(tensors).for_each(|(place, tensor)| *place = tensor);
        value
    }
}

/// Why `value`, which holds no tensor, is no model.
pub(crate) fn without_tensors(value: &Value) -> Error {
    let plain = value.untyped();
    let first = match &*plain {
        Value::Dict(entries) => entries.first().map(|(key, item)| (key.to_string(), item)),
        Value::List(items) | Value::Tuple(items) => items.first().map(|item| ("0".into(), item)),
        _ => None,
    };
    Error::invalid(match first {
        Some((name, item)) => format!(
            "tensor {} is {}, not an array, and the model holds no other",
            text::line(&name),
            item.kind()
        ),
        None => format!(
            "a model is a mapping of names to arrays, any other nesting of them, or one array, not {}",
            value.kind()
        ),
    })
}
