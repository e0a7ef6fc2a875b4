//! Why a worker can't go on, or can't serve a run.

use crate::apps::{Obstacle, short_digest};
use crate::{CallError, Fault};

/// A worker's error. Users see each variant as the `RunnerError` of the same name, and `Unapproved` as
/// `TurnedAway`.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A setting is not valid.
    #[error("{0}")]
    Invalid(String),
    /// The app never got as far as taking calls.
    #[error("a worker could not start: {0}")]
    Start(Fault),
    /// The worker's folder is in use by another worker.
    #[error("{0}")]
    InUse(String),
    /// The worker does not match the run.
    #[error("this worker is turned away: {0}")]
    TurnedAway(String),
    /// The run's shipped app, which has this digest, is not approved.
    #[error("it has not approved app {}", short_digest(.0))]
    Unapproved(String),
    /// A function gave no result.
    #[error(transparent)]
    Call(#[from] CallError),
    /// A value could not be read or stored.
    #[error(transparent)]
    Data(#[from] redpoll_sys::Error),
}

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl From<Obstacle> for Error {
    fn from(obstacle: Obstacle) -> Self {
        match obstacle {
            Obstacle::Unapproved(digest) => Self::Unapproved(digest),
            Obstacle::Code(why) | Obstacle::Terms(why) => Self::TurnedAway(why),
        }
    }
}
