//! What a run and its workers put in a store, as `docs/formats.md` describes it.

use redpoll_store::Id;
use redpoll_tensor::{Value, record};
use redpoll_worker::apps::{Obstacle, RunHeader, ServedApps};
use redpoll_worker::capabilities;
use serde::{Deserialize, Serialize};

const PROTOCOL: i64 = 1;

/// What a claim says of a worker or a coordinator.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct ClaimDetails {
    protocol: i64,
    /// The version of its app.
    pub(super) version: String,
    /// The coordinator for which a worker has run its `setup`.
    pub(super) prepared_for: Option<Id>,
    /// The call whose reply a worker holds, and for which the store has no room.
    pub(super) no_room_for: Option<Id>,
    pub(super) capabilities: Vec<String>,
    /// Why a worker won't serve the run that it has heard of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) objection: Option<String>,
    /// The coordinator to which `objection` applies.
    pub(super) objects_to: Option<Id>,
    /// Whether `objection` is about the run's code, and not about its terms.
    pub(super) objects_to_code: bool,
    /// A worker's apps. The first release has only `version`.
    pub(super) apps: Option<ServedApps>,
    /// Whether a worker wants a run's final model.
    pub(super) saves_model: bool,
    /// A coordinator's app. The first release has only `version`.
    pub(super) header: Option<RunHeader>,
    /// The key of the app's files among the shared values, if the coordinator ships them.
    pub(super) offer: Option<Id>,
}

impl ClaimDetails {
    pub(super) fn new(version: &str) -> Self {
        let (version, capabilities) = (version.into(), capabilities::own());
        Self { protocol: PROTOCOL, version, capabilities, ..Self::default() }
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

    /// A coordinator's header.
    pub(super) fn run_header(&self) -> RunHeader {
        self.header.clone().unwrap_or_else(|| RunHeader::of_version(&self.version))
    }

    /// Why this worker's release or its apps can't serve the `run`.
    pub(super) fn mismatch_with(&self, run: &Self) -> Option<Obstacle> {
        let (own, other) = (self.protocol, run.protocol);
        if own != other {
            return Some(Obstacle::Terms(format!(
                "its Redpoll speaks protocol {own}, and the run's {other}: upgrade the older"
            )));
        }
        let apps = self.apps.clone().unwrap_or_else(|| ServedApps::of_version(&self.version));
        apps.choose(&run.run_header()).err()
    }

    /// What a worker has said against the run of `coordinator`.
    pub(super) fn objection_to(&self, coordinator: Id) -> Option<Obstacle> {
        let why = self.objection.as_ref().filter(|_| self.objects_to == Some(coordinator));
        let why = redpoll_sys::text::line(why?);
        Some(if self.objects_to_code { Obstacle::Code(why) } else { Obstacle::Terms(why) })
    }
}

/// The entry of a reply that holds its `Origin`.
pub(super) const ORIGIN: &str = "origin";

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
    /// The hash of the model in the shared value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) model: Option<String>,
    /// The hash of a model that the worker is thought to hold, and the key of the abridged shared value that
    /// it then needs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) abridged: Option<(String, Id)>,
}
