//! Which state of each client belongs to a run's history, and where the client is to put its next.
//!
//! State stays with the client, in files called slots. The run chooses the slot of each save and gives
//! it a random stamp, and its checkpoint has the accepted save of each client. So a client can tell
//! whether a slot still holds what this history put there, and a slot is used again only when no kept
//! round, no recent backup and not the last commit needs it. A copy of a run has slots of its own: its branch.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use redpoll_worker::client::save::{Save, Stamp};

/// The accepted save of each client that has one.
pub(crate) type Saves = BTreeMap<String, Save>;

/// Chooses the slots of a round's saves.
pub(crate) struct Slots {
    /// What the names of this history's slots start with.
    pub(crate) branch: String,
    /// The saves that must not be overwritten.
    pub(crate) kept: Vec<Arc<Saves>>,
}

impl Slots {
    /// The save of `client` that is to follow its `accepted` one.
    pub(crate) fn next(&self, client: &str, accepted: Option<&Save>, stamp: Stamp) -> Save {
        let in_use = self.kept.iter().filter_map(|saves| saves.get(client)).chain(accepted);
        let in_use: BTreeSet<_> = in_use.map(|save| &save.slot).collect();
        let mut slots = (0..).map(|index: u32| format!("{}{index}", self.branch));
        let slot = slots.find(|slot| !in_use.contains(slot)).unwrap_or_default();
        Save { number: accepted.map_or(0, |save| save.number) + 1, slot, stamp: Some(stamp) }
    }
}
