//! What a stage is, and what it knows of its call.

use std::path::Path;

use redpoll_tensor::Value;

use crate::Fault;
use crate::client::answer::Answer;

/// The call that an answer is to.
pub struct HookCall<'a> {
    /// The client's name.
    pub client: &'a str,
    /// Its encoded `ClientInput`.
    pub argument: &'a Value,
    /// Its encoded `RoundInput`.
    pub shared: &'a Value,
    /// Where the client's state is.
    pub state_dir: &'a Path,
}

/// One step on an answer's way out of a client.
pub(super) trait Stage: Send {
    /// Changes `answer`, or refuses it. `shared` is the call's encoded `RoundInput`.
    fn apply(&mut self, shared: &Value, answer: &mut Answer) -> Result<(), Fault>;
}
