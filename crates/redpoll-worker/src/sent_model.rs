//! The model in a call's shared value, and how much of it a worker needs: all, a step, or nothing.
//!
//! A worker keeps the last model that it was sent, under a hash of its tensors. If that is the call's
//! model or the one before it, the worker gets an *abridged* shared value, which lacks the tensors.

use std::sync::Arc;

use redpoll_aggregate::compression::CodedDifference;
use redpoll_aggregate::threads;
use redpoll_sys::{Error, Result};
use redpoll_tensor::codec::Encoded;
use redpoll_tensor::{Data, Value};

use crate::client::messages::entry;

pub(crate) const TENSORS: &str = "tensors";
/// The entry of an abridged model that holds the step.
pub(crate) const STEP: &str = "step";

/// What a runner knows of the model in a shared value.
pub struct SentModel {
    /// The hash of the model's tensors.
    pub hash: Arc<str>,
    /// The bytes of its tensors.
    pub bytes: usize,
    /// How it follows from the model before it, under `compress_down`.
    pub step: Option<Arc<ModelStep>>,
}

/// What turns one model into the next.
pub struct ModelStep {
    /// The hash of the model that the step starts from.
    pub base: Arc<str>,
    #[allow(missing_docs)]
    pub difference: CodedDifference,
}

/// How much of a model travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum ModelTransfer {
    Whole,
    Step,
    Nothing,
}

impl SentModel {
    /// What a worker needs that holds the model with the hash `held`.
    pub fn transfer_for(&self, held: Option<&str>) -> ModelTransfer {
        match (held, &self.step) {
            (Some(held), _) if held == &*self.hash => ModelTransfer::Nothing,
            (Some(held), Some(step)) if held == &*step.base => ModelTransfer::Step,
            _ => ModelTransfer::Whole,
        }
    }

    /// The bytes of tensors that `transfer` takes.
    pub fn bytes_of(&self, transfer: ModelTransfer) -> usize {
        match transfer {
            ModelTransfer::Whole => self.bytes,
            ModelTransfer::Step => self.step.as_ref().map_or(0, |step| step.difference.bytes()),
            ModelTransfer::Nothing => 0,
        }
    }

    /// A copy of `shared`, which holds this model, with only as much of the model as `transfer` says.
    pub fn abridge(&self, shared: &Value, transfer: ModelTransfer) -> Value {
        let mut shared = shared.clone();
        if let Value::Dict(model) = model_record_mut(&mut shared)
            && transfer != ModelTransfer::Whole
        {
            model.insert(TENSORS.into(), Value::None);
            if let Some(step) = self.step.as_ref().filter(|_| transfer == ModelTransfer::Step) {
                let scheme = step.difference.compression().to_string().into();
                let step = Value::dict([("scheme", scheme), (TENSORS, step.difference.to_value())]);
                model.insert(STEP.into(), step);
            }
        }
        shared
    }
}

/// The record of the model in `shared`. What workers hear at a run's end is that record itself.
pub(crate) fn model_record(shared: &Value) -> &Value {
    entry(shared, "model").unwrap_or(shared)
}

pub(crate) fn model_record_mut(shared: &mut Value) -> &mut Value {
    let has_entry = entry(shared, "model").is_some();
    match (shared, has_entry) {
        (Value::Dict(entries), true) => &mut entries["model"],
        (record, _) => record,
    }
}

/// The tensors of the model in `shared`, or the value that stands in their place.
pub fn tensors_in(shared: &Value) -> &Value {
    entry(model_record(shared), TENSORS).unwrap_or(&Value::None)
}

/// A hash of `value`: BLAKE3 over the BLAKE3 hashes of its structure and of each tensor's bytes.
pub fn hash_of(value: &Value) -> Result<String> {
    let parts = Encoded::new(value)?.into_parts();
    let mut hashes = vec![[0; blake3::OUT_LEN]; parts.len()];
    let threads = threads::count(None, parts.iter().map(Data::len).sum());
    threads::run(threads, parts.iter().zip(&mut hashes).collect(), |(): &mut (), (part, hash)| {
        let mut hasher = blake3::Hasher::new();
        part.for_each_chunk(|_, chunk| {
            hasher.update(chunk);
            Ok::<_, Error>(())
        })?;
        *hash = hasher.finalize().into();
        Ok::<_, Error>(())
    })?;
    Ok(blake3::hash(hashes.as_flattened()).to_hex().to_string())
}
