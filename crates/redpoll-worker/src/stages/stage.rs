//! What a stage is.

use redpoll_tensor::Value;

use crate::Fault;
use crate::client::answer::Answer;

/// One step on an answer's way out of a client.
pub(super) trait Stage: Send {
    /// Changes `answer`, or refuses it. `shared` is the call's encoded `RoundInput`.
    fn apply(&mut self, shared: &Value, answer: &mut Answer) -> Result<(), Fault>;
}
