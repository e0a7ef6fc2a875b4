//! What goes down to clients: the coordinator's compressed step, and which model each one holds already.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use redpoll_aggregate::compression::{Compression, Feedback, encode};
use redpoll_aggregate::{Baseline, buffers, copies};
use redpoll_sys::IoContext;
use redpoll_tensor::codec::Encoded;
use redpoll_tensor::codec::sealed::Checksummed;
use redpoll_tensor::{Model, Retention, Value};
use redpoll_worker::sent_model::{ModelStep, SentModel, hash_of, tensors_in};

use super::payload::model_bytes;
use crate::Result;

pub(crate) struct Downlink {
    /// What `compress_down` has lost so far.
    pub(crate) feedback: Feedback,
    pub(crate) models: ModelDescriber,
    /// In a simulation, the hash of the model that each client would hold, by its index.
    held: HashMap<usize, Arc<str>>,
}

/// Tells a runner what it needs to know of a model.
#[derive(Clone)]
pub(crate) struct ModelDescriber {
    simulates: bool,
    /// The last compressed step, and the model that it has led to.
    last_step: Option<(Arc<ModelStep>, Model)>,
}

impl Downlink {
    pub(crate) fn new(simulates: bool, feedback: Feedback) -> Self {
        Self {
            feedback,
            models: ModelDescriber { simulates, last_step: None },
            held: HashMap::new(),
        }
    }

    /// The model that the compressed step from `old` to `new` gives. `None` if they have other layouts.
    /// `retention` keeps the step.
    pub(super) fn compress_step(
        &mut self,
        compression: Compression,
        buffer_patterns: &[String],
        old: &Model,
        new: Option<&Model>,
        mut retention: Retention,
    ) -> Result<Option<Baseline>> {
        let feedback = std::mem::take(&mut self.feedback);
        self.models.last_step = None;
        let paired = new.filter(|_| old.any_value().is_none()).and_then(|new| {
            Some((new.with_data(old.tensors_paired_with(new.layout()).ok()?), new))
        });
        let Some((base, new)) = paired else { return Ok(None) };
        let (is_buffer, _) = buffers::find(new.layout(), buffer_patterns)?;
        let (difference, feedback) = encode(compression, &base, new.data(), &is_buffer, &feedback)?;
        // An exact tensor would keep all of `new` in memory.
        let difference = difference.copied_by(|parts| retention.keep_all(parts))?;
        let model = copies::copied(&difference.applied_to(&base)?)?.sharing_ties();
        let base = self.models.hash(tensors_in(&old.to_short_record()))?;
        self.models.last_step = Some((ModelStep { base, difference }.into(), model.clone()));
        self.feedback = feedback;
        Ok(Some(Baseline::new(model)?))
    }

    /// The bytes of `model` that the simulated client at `index` would be sent. It holds that from now on.
    pub(super) fn send_to_simulated(&mut self, index: usize, model: Option<&SentModel>) -> u64 {
        model.map_or(0, |model| {
            model_bytes(model, self.held.insert(index, model.hash.clone()).as_deref())
        })
    }
}

impl ModelDescriber {
    /// Describes the model in `shared`, unless that is empty. Only if it is given as `model` too can it
    /// travel as a step.
    pub(crate) fn describe(
        &self,
        shared: &Value,
        model: Option<&Model>,
    ) -> Result<Option<Arc<SentModel>>> {
        let tensors = tensors_in(shared);
        let bytes @ 1.. = tensors.payload_bytes() else { return Ok(None) };
        let step = match self.last_step.as_ref().zip(model) {
            Some(((step, result), model)) if copies::are_equal(result, model)? => {
                Some(step.clone())
            }
            _ => None,
        };
        Ok(Some(SentModel { hash: self.hash(tensors)?, bytes, step }.into()))
    }

    /// The hash of a model's `tensors`. A simulation uses it only to count bytes, so a quicker checksum
    /// does there.
    fn hash(&self, tensors: &Value) -> Result<Arc<str>> {
        if !self.simulates {
            return Ok(hash_of(tensors)?.into());
        }
        let mut writer = Checksummed::new(io::sink());
        Encoded::new(tensors)?.write_to(&mut writer).cannot("read", "the model".as_ref())?;
        Ok(writer.checksum().to_string().into())
    }
}
