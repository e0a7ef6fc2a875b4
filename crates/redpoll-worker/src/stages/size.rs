//! The stage that keeps back an update which is larger than the model that the client was sent.
//!
//! A fleet would refuse to carry it, and could then say only that it is too large. So the client
//! says how it differs from the model instead.

use redpoll_tensor::Value;

use super::stage::Stage;
use crate::Fault;
use crate::client::messages::{Answer, RoundInput};

pub(super) struct SizeLimit;

impl Stage for SizeLimit {
    fn apply(&mut self, shared: &Value, answer: &mut Answer) -> Result<(), Fault> {
        let Some(update) = &answer.model else { return Ok(()) };
        let sent = RoundInput::model_in(shared)?;
        if update.layout().bytes() > sent.layout().bytes()
            && let Err(how) = update.paired_with(sent.layout())
        {
            (answer.score, answer.model, answer.misfit) = (None, None, Some(how.to_string()));
        }
        Ok(())
    }
}
