//! What a run and its workers put in a store, as `docs/formats.md` describes it.

use redpoll_store::Id;
use redpoll_tensor::{Value, record};
use redpoll_worker::{capabilities, version_mismatch};
use serde::{Deserialize, Serialize};

const PROTOCOL: i64 = 1;

/// What a claim says of a worker or a coordinator.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct ClaimDetails {
    protocol: i64,
    /// The version of its app.
    version: String,
    /// The coordinator for which a worker has run its `setup`.
    pub(super) prepared_for: Option<Id>,
    /// The call whose reply a worker holds, and for which the store has no room.
    pub(super) no_room_for: Option<Id>,
    pub(super) capabilities: Vec<String>,
    /// Why a worker won't serve the run that it has heard of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) objection: Option<String>,
}

impl ClaimDetails {
    pub(super) fn new(version: &str, prepared_for: Option<Id>) -> Self {
        let (version, capabilities) = (version.into(), capabilities::own());
        Self {
            protocol: PROTOCOL,
            version,
            prepared_for,
            no_room_for: None,
            capabilities,
            objection: None,
        }
    }

    /// Details that can't be read, as a later protocol's may be, have only their protocol, or 0.
    pub(super) fn read(mut value: Value) -> Self {
        record::from_value(value.clone()).unwrap_or_else(|_| Self {
            protocol: value.take("protocol").unwrap_or(0),
            ..Self::default()
        })
    }

    pub(super) fn to_value(&self) -> Value {
        record::to_value(self)
    }

    /// Why this worker can't serve the `run`.
    pub(super) fn mismatch_with(&self, run: &Self) -> Option<String> {
        if self.protocol != run.protocol {
            let (own, other) = (self.protocol, run.protocol);
            Some(format!(
                "its Redpoll speaks protocol {own}, and the run's {other}: upgrade the older"
            ))
        } else {
            version_mismatch(&self.version, &run.version)
        }
    }
}

/// What a worker hears before its first call.
#[derive(Serialize, Deserialize)]
pub(super) struct PostedOpening {
    /// The run's id, which stays the same when it is resumed.
    pub(super) run: String,
    #[serde(with = "record::raw")]
    pub(super) content: Value,
}

/// A call, as it lies under its worker's name.
#[derive(Serialize, Deserialize)]
pub(super) struct PostedCall {
    /// The key of its reply.
    pub(super) id: Id,
    /// The token of its coordinator's claim.
    pub(super) from: Id,
    pub(super) function: String,
    #[serde(with = "record::raw")]
    pub(super) argument: Value,
    /// The key of its shared value.
    pub(super) shared: Id,
}
