//! A model's coded difference from another: the form in which it travels, and the model that it gives.

use redpoll_sys::{Error, Result, text};
use redpoll_tensor::{Data, Model, Spec, Tensor, Value};

use super::decode::decoded;
use super::scheme::Compression;

/// A model's coded difference from another model, its *base*. It has an entry for each tensor, in
/// the base's order.
#[derive(Clone, Debug)]
pub struct CodedDifference {
    pub(super) compression: Compression,
    pub(super) tensors: Vec<CodedTensor>,
}

#[derive(Clone, Debug)]
pub(super) enum CodedTensor {
    /// The new tensor itself.
    Exact(Tensor),
    /// The blocks of its difference.
    Blocks(Data),
    /// The tensor has the same bytes as the earlier tensor with this index.
    Tied(usize),
}

impl CodedDifference {
    /// The difference as a value to send. The value does not name the scheme.
    pub fn to_value(&self) -> Value {
        let entry = |tensor: &CodedTensor| match tensor {
            CodedTensor::Exact(tensor) => tensor.clone().into(),
            CodedTensor::Blocks(data) => data.clone().into(),
            CodedTensor::Tied(first) => Value::Int(*first as i64),
        };
        Value::List(self.tensors.iter().map(entry).collect())
    }

    /// Reads what [`CodedDifference::to_value`] gave. The value is untrusted.
    pub fn from_value(compression: Compression, value: Value) -> Result<Self> {
        let misplaced =
            |value: &Value| Error::invalid(format!("{} is no compressed tensor", value.kind()));
        let Value::List(entries) = value else { return Err(misplaced(&value)) };
        let tensors = entries.into_iter().map(|entry| match entry {
            Value::Tensor(tensor) => Ok(CodedTensor::Exact(tensor)),
            Value::Bytes(data) => Ok(CodedTensor::Blocks(data)),
            Value::Int(first) => Ok(CodedTensor::Tied(first.try_into().unwrap_or(usize::MAX))),
            other => Err(misplaced(&other)),
        });
        Ok(Self { compression, tensors: tensors.collect::<Result<_>>()? })
    }

    /// Its scheme.
    pub fn compression(&self) -> Compression {
        self.compression
    }

    /// The bytes of its tensors.
    pub fn bytes(&self) -> usize {
        self.parts().map(Data::len).sum()
    }

    fn parts(&self) -> impl Iterator<Item = &Data> {
        self.tensors.iter().filter_map(|tensor| match tensor {
            CodedTensor::Exact(tensor) => Some(tensor.data()),
            CodedTensor::Blocks(data) => Some(data),
            CodedTensor::Tied(_) => None,
        })
    }

    /// The same difference over the copies of its bytes that `copy` makes.
    pub fn copied_by(mut self, copy: impl FnOnce(&[Data]) -> Result<Vec<Data>>) -> Result<Self> {
        let copies = copy(&self.parts().cloned().collect::<Vec<_>>())?;
        let with_bytes = self.tensors.iter_mut().filter(|it| !matches!(it, CodedTensor::Tied(_)));
        for (tensor, copy) in with_bytes.zip(copies) {
            *tensor = match &*tensor {
                CodedTensor::Exact(old) => {
                    CodedTensor::Exact(Tensor::from_data(old.spec().clone(), copy)?)
                }
                _ => CodedTensor::Blocks(copy),
            };
        }
        Ok(self)
    }

    /// The new model. Its coded tensors take no memory: each block is decoded when it is read. Fails if
    /// the difference does not fit `base`, or is damaged.
    pub fn applied_to(&self, base: &Model) -> Result<Model> {
        let specs: Vec<_> = base.layout().iter().collect();
        if self.tensors.len() != specs.len() {
            let (found, expected) = (self.tensors.len(), specs.len());
            return Err(Error::invalid(format!(
                "it has {found} compressed tensors, expected {expected}"
            )));
        }
        let mut data: Vec<Data> = Vec::with_capacity(specs.len());
        for ((tensor, (name, spec)), old) in self.tensors.iter().zip(&specs).zip(base.data()) {
            let like = |own: &Spec, bytes: &Data| match own.difference_from(spec) {
                Some(how) => Err(Error::Invalid(how)),
                None => Ok(bytes.clone()),
            };
            let new = match tensor {
                CodedTensor::Exact(tensor) => like(tensor.spec(), tensor.data()),
                CodedTensor::Blocks(blocks) => decoded(self.compression.0, spec, old, blocks),
                CodedTensor::Tied(first) => match data.get(*first) {
                    Some(bytes) => like(specs[*first].1, bytes),
                    None => Err(Error::invalid("is tied to no earlier tensor")),
                },
            };
            data.push(new.map_err(|error| match error {
                Error::Invalid(how) => Error::invalid(format!("tensor {} {how}", text::line(name))),
                other => other,
            })?);
        }
        Ok(base.with_data(data))
    }
}
