//! The handle through which a `Server` and its `Replies` reach their round, until it ends.

use std::sync::Arc;

use redpoll_aggregate::Error as AggregateError;
use redpoll_sys::Error as DataError;
use redpoll_sys::exclusive::Exclusive;

use super::state::ServerCore;
use crate::{Error, Result};

#[derive(Clone)]
pub(super) struct SharedCore {
    core: Arc<Exclusive<Option<ServerCore>>>,
    process: u32,
}

impl SharedCore {
    pub(super) fn new(core: ServerCore) -> Self {
        Self { core: Arc::new(Exclusive::new(Some(core))), process: std::process::id() }
    }

    /// Runs `work` on the core, once no other thread uses it.
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut ServerCore) -> Result<T>) -> Result<T> {
        if std::process::id() != self.process {
            return Err(Error::Invalid("a server works only in the process of its run".into()));
        }
        let done = self.core.with(|core| {
            let ended =
                "this server, or its replies, are used after their round: each round gets its own";
            let core = core.as_mut().ok_or_else(|| Error::Invalid(ended.into()))?;
            work(core).inspect_err(|error| {
                if is_trouble(error) {
                    core.trouble = Some(error.to_string());
                }
            })
        });
        done.map_err(|reentered| Error::Invalid(reentered.to_string()))?
    }

    /// Takes the core from all handles. `None` if that has been done.
    pub(super) fn take(&self) -> Option<ServerCore> {
        self.core.with(Option::take).ok().flatten()
    }
}

/// Whether `error` comes from the machine or the network. A round that went on after such an error would
/// have other bits than one without it.
fn is_trouble(error: &Error) -> bool {
    match error {
        Error::Data(error) | Error::Aggregate(AggregateError::Data(error)) => {
            !matches!(error, DataError::Invalid(_))
        }
        other => matches!(other, Error::Runner(_)),
    }
}
