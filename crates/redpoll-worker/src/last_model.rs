//! The last model that a real worker was sent, from which it completes an abridged shared value.

use redpoll_aggregate::compression::CodedDifference;
use redpoll_sys::{Error, Result};
use redpoll_tensor::file_pool::FilePool;
use redpoll_tensor::{Model, Tensor, Value};

use crate::child::StagedValue;
use crate::sent_model::{STEP, TENSORS, hash_of, model_record, model_record_mut, tensors_in};

/// A model that a worker was sent. A long one stays in the temporary file that it came in.
pub struct LastModel {
    /// The model's hash, as the run gave it.
    pub hash: String,
    record: Value,
}

impl LastModel {
    /// Keeps the model in the whole value `shared`.
    pub fn new(hash: String, shared: &StagedValue) -> Result<Self> {
        Ok(Self { hash, record: model_record(shared.value()?).clone() })
    }

    /// The whole shared value that `abridged` stands for. `None` unless its model then has the `hash`:
    /// the worker must then ask for all of it.
    pub fn complete(
        &self,
        mut abridged: Value,
        hash: &str,
        files: &FilePool,
    ) -> Result<Option<StagedValue>> {
        let Value::Dict(model) = model_record_mut(&mut abridged) else { return Ok(None) };
        let step = model.shift_remove(STEP);
        let has_step = step.is_some();
        let tensors = match step.map(|step| self.tensors_after(step)) {
            None => tensors_in(&self.record).clone(),
            Some(Err(Error::Invalid(_))) => return Ok(None),
            Some(tensors) => tensors?,
        };
        model.insert(TENSORS.into(), tensors);
        let whole = StagedValue::new(&abridged, files)?;
        let found = if has_step { &hash_of(tensors_in(whole.value()?))? } else { &self.hash };
        Ok((found == hash).then_some(whole))
    }

    fn tensors_after(&self, mut step: Value) -> Result<Value> {
        let scheme = step.take::<String>("scheme")?.parse();
        let scheme = scheme.map_err(|_| Error::invalid("its compression is unknown"))?;
        let difference = CodedDifference::from_value(scheme, step.take(TENSORS)?)?;
        let model = difference.applied_to(&Model::from_record(self.record.clone())?)?;
        let mut tensors = tensors_in(&self.record).clone();
        // The later of two tied tensors may be empty, and stays so.
        for (tensor, data) in
            tensors.tensors_mut().zip(model.data()).filter(|(it, _)| !it.data().is_empty())
        {
            *tensor = Tensor::from_data(tensor.spec().clone(), data.clone())?;
        }
        Ok(tensors)
    }
}
