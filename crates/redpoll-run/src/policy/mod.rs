//! Whom a phase calls, how long it waits, when it has enough, and whom it tries again.
//!
//! All of that is one state machine, [`CallPolicy`]. It does no I/O and is told the time.

mod machine;
mod open_calls;
mod quorum;
mod selection;
#[cfg(test)]
mod tests;

pub(crate) use machine::{ABSENT, CallPolicy, CallRules, NextStep, pause_after};
pub(crate) use open_calls::OpenCalls;
pub(crate) use quorum::{Goal, Success};
pub(crate) use selection::pick;
