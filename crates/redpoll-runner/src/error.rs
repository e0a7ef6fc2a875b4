//! Why a runner can't go on.

use redpoll_worker::{CallError, Fault};

/// Why a runner can't go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is not valid.
    #[error("{0}")]
    Invalid(String),
    /// A worker never got as far as taking calls.
    #[error("a worker could not start: {0}")]
    Start(Fault),
    /// A store, a name or a folder is in use by another run or worker.
    #[error("{0}")]
    InUse(String),
    /// The worker does not match the run.
    #[error("this worker is turned away: {0}")]
    TurnedAway(String),
    /// The cluster failed, as a whole.
    #[error("{0}")]
    #[doc(hidden)]
    Cluster(Fault),
    /// A disk of the machine that simulates the clients is full, or has failed.
    #[error("the simulation stops, since its disk has failed a client: {0}")]
    #[doc(hidden)]
    Disk(Fault),
    /// The manager can't be used.
    #[error(transparent)]
    Fleet(Box<dyn std::error::Error + Send + Sync>),
    /// A function gave no result.
    #[error(transparent)]
    Call(#[from] CallError),
    /// The store failed.
    #[error(transparent)]
    Store(#[from] redpoll_store::Error),
    /// A value could not be read or stored.
    #[error(transparent)]
    Data(#[from] redpoll_sys::Error),
}

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl From<redpoll_worker::Error> for Error {
    fn from(error: redpoll_worker::Error) -> Self {
        use redpoll_worker::Error as Worker;
        match error {
            Worker::Invalid(why) => Self::Invalid(why),
            Worker::Start(fault) => Self::Start(fault),
            Worker::InUse(why) => Self::InUse(why),
            Worker::TurnedAway(why) => Self::TurnedAway(why),
            unapproved @ Worker::Unapproved(_) => Self::TurnedAway(unapproved.to_string()),
            Worker::Call(error) => Self::Call(error),
            Worker::Data(error) => Self::Data(error),
        }
    }
}
