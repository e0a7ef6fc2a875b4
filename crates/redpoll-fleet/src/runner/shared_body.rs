//! A shared value's encodings: the whole one, and those for workers that hold its model or the one before.

use std::sync::Arc;

use redpoll_tensor::Value;
use redpoll_worker::sent_model::{ModelTransfer, SentModel, hash_of};

use crate::Result;
use crate::body::Body;
use crate::wire::{BodyPosition, Holdings, SharedPart};

pub(super) struct SharedBody {
    pub(super) whole: Body,
    with_step: Body,
    without_model: Body,
    pub(super) model: Option<Arc<SentModel>>,
    /// A hash of the content, so that a download can resume in a later call, or for a new coordinator.
    id: String,
}

impl SharedBody {
    /// The encodings of `value`, which holds `model`.
    pub(super) fn new(value: &Value, model: Option<Arc<SentModel>>) -> Result<Arc<Self>> {
        let (whole, mut with_step, mut without_model) =
            (Body::shared(value)?, Body::default(), Body::default());
        let id = match &model {
            None => hash_of(value)?,
            Some(model) => {
                if model.step.is_some() {
                    with_step = Body::shared(&model.abridge(value, ModelTransfer::Step))?;
                }
                let rest = model.abridge(value, ModelTransfer::Nothing);
                without_model = Body::shared(&rest)?;
                format!("{} {}", hash_of(&rest)?, model.hash)
            }
        };
        Ok(Arc::new(Self { whole, with_step, without_model, model, id }))
    }

    /// What a worker with these `holdings` lacks.
    pub(super) fn part_for(&self, holdings: Holdings) -> (SharedPart, Body) {
        let transfer =
            self.model.as_ref().map(|model| model.transfer_for(holdings.model.as_deref()));
        let (body, base) = match transfer {
            None | Some(ModelTransfer::Whole) => (&self.whole, None),
            Some(ModelTransfer::Step) => (&self.with_step, holdings.model),
            Some(ModelTransfer::Nothing) => (&self.without_model, holdings.model),
        };
        let id = format!("{} {}", self.id, base.as_deref().unwrap_or_default());
        let known = holdings.shared.filter(|it| it.id == id && it.offset <= body.size() as u64);
        let start = known.unwrap_or(BodyPosition { id, offset: 0 });
        let (body, model) =
            (body.after(start.offset), self.model.as_ref().map(|it| it.hash.to_string()));
        (SharedPart { start: Some(start), model, base }, body)
    }
}
