//! The spaces of a store in which a run and its workers meet, as `docs/formats.md` describes it.

use redpoll_store::{Address, Condition, Error, Result, Space};

/// The key of the coordinator's claim.
pub(super) const COORDINATOR: &str = "coordinator";
/// The key that is written beside the coordinator's claim when a run has finished its rounds.
pub(super) const ENDED: &str = "ended";

pub(super) struct RunSpaces {
    pub(super) address: Address,
    pub(super) run: Space,
    /// Each worker's claim on its name.
    pub(super) workers: Space,
    /// What many calls need. The opening is under the token of the coordinator's claim.
    pub(super) shared: Space,
    pub(super) calls: Space,
    pub(super) replies: Space,
}

impl RunSpaces {
    pub(super) fn at(address: &Address) -> Self {
        let [run, workers, shared, calls, replies] =
            ["run", "workers", "shared", "calls", "replies"]
                .map(|name| Space::new(address, format!("train/{name}")));
        Self { address: address.clone(), run, workers, shared, calls, replies }
    }

    /// Removes all calls, replies and shared values.
    pub(super) fn clear(&self) -> Result<()> {
        [&self.calls, &self.replies, &self.shared].into_iter().try_for_each(Space::clear)
    }
}

/// Whether the same request may work in a moment.
pub(super) fn is_transient(error: &Error) -> bool {
    matches!(error, Error::Unreachable(_) | Error::Damaged(_) | Error::Contended(_))
}

/// Reads `key`, whose writer puts it again if it is missing. So a damaged value is removed.
pub(super) fn read_or_discard<T>(
    space: &Space,
    key: &str,
    read: impl FnOnce(&Space) -> Result<T>,
) -> Result<T> {
    let found = read(space);
    if let Err(Error::Damaged(_)) = found {
        space.remove(key, Condition::Always)?;
    }
    found
}
