//! The values that many calls share, which a coordinator keeps in the store for as long as they are needed.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use redpoll_store::{Condition, Entry, Id, Result, Space, Terms};
use redpoll_tensor::Value;
use redpoll_worker::sent_model::ModelTransfer;

use crate::Call;

pub(super) struct SharedValues(HashMap<Id, SharedValue>);

struct SharedValue {
    whole: Arc<Value>,
    /// What the store gets in place of `whole`, and how much of the model that has.
    abridged: Option<(ModelTransfer, Value)>,
    is_there: bool,
}

impl SharedValues {
    pub(super) fn new(values: impl Iterator<Item = (Id, Value)>) -> Self {
        let shared =
            |whole: Value| SharedValue { whole: whole.into(), abridged: None, is_there: false };
        Self(values.map(|(id, value)| (id, shared(value))).collect())
    }

    /// The key of the shared value of `call`, with as much of its model as `transfer` says.
    pub(super) fn key_of(&mut self, call: &Call, transfer: ModelTransfer) -> Result<Id> {
        let is_it = |value: &SharedValue| {
            let own = value.abridged.as_ref().map_or(ModelTransfer::Whole, |(own, _)| *own);
            Arc::ptr_eq(&value.whole, &call.shared) && own == transfer
        };
        if let Some((id, _)) = self.0.iter().find(|(_, value)| is_it(value)) {
            return Ok(*id);
        }
        let model = call.model.as_ref().filter(|_| transfer != ModelTransfer::Whole);
        let abridged = model.map(|model| (transfer, model.abridge(&call.shared, transfer)));
        let id = Id::new()?;
        self.0.insert(id, SharedValue { whole: call.shared.clone(), abridged, is_there: false });
        Ok(id)
    }

    /// Makes `space` hold the values that are `used`, and forgets the others.
    pub(super) fn synchronise(&mut self, space: &Space, used: &HashSet<Id>) -> Result<()> {
        for (id, _) in self.0.extract_if(|id, _| !used.contains(id)).collect::<Vec<_>>() {
            space.remove(&id.to_string(), Condition::Always)?;
        }
        for (id, value) in self.0.iter_mut().filter(|(_, value)| !value.is_there) {
            let stored = value.abridged.as_ref().map_or(&*value.whole, |(_, abridged)| abridged);
            space.put(&id.to_string(), stored, Terms::default())?;
            value.is_there = true;
        }
        Ok(())
    }

    /// Takes its own values out of `listed`, and gives whether the store has lost any.
    pub(super) fn find_losses(&mut self, listed: &mut Vec<Entry>) -> bool {
        let mut has_lost = false;
        for (id, value) in &mut self.0 {
            let found = listed.extract_if(.., |entry| entry.key == id.to_string()).count() > 0;
            has_lost |= std::mem::replace(&mut value.is_there, found) && !found;
        }
        has_lost
    }
}
