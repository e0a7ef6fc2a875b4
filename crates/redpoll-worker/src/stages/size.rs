//! The stage that keeps back an update which is larger than the model that the client was sent.
//!
//! The run would refuse it. So the client says how it differs from the model instead.

use redpoll_tensor::{Model, Value};

use super::stage::Stage;
use crate::Fault;
use crate::client::answer::Answer;
use crate::client::messages::{RoundInput, entry};

pub(super) struct SizeLimit;

impl Stage for SizeLimit {
    fn apply(&mut self, shared: &Value, answer: &mut Answer) -> Result<(), Fault> {
        let Some((update, sent)) = answer.model.as_ref().zip(entry(shared, "model")) else {
            return Ok(());
        };
        if update.payload_bytes() > entry(sent, "tensors").map_or(0, Value::payload_bytes)
            && !RoundInput::details_in(shared).unchecked
            && let sent = Model::from_record(sent.clone())?
            && let Err(how) = Model::from_value(update.clone())?.paired_with(sent.layout())
        {
            answer.withhold(how.to_string());
        }
        Ok(())
    }
}
