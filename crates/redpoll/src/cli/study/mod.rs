//! `redpoll ask` and `redpoll evaluate`: calls of an app's clients that need no round, and change no state.

mod ask;
mod evaluate;
mod flags;
mod show;

pub(super) use ask::{AskArguments, ask};
pub(super) use evaluate::{EvaluateArguments, evaluate};
