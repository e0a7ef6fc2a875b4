//! The parts of a round in which clients are called.

use redpoll_worker::client::details;

/// A part of a round in which clients are called.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Phase {
    Train,
    Evaluate,
    Query,
}

impl Phase {
    /// The hook that it calls.
    pub fn name(self) -> &'static str {
        match self {
            Self::Train => details::TRAIN,
            Self::Evaluate => details::EVALUATE,
            Self::Query => details::QUERY,
        }
    }
}

/// How far a phase has come: `done` of its `calls` have ended.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Progress {
    pub phase: Phase,
    pub done: usize,
    pub calls: usize,
}
