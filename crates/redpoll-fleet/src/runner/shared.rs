//! What a run's thread and its tasks share.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Instant;

use redpoll_sys::process::lock;
use redpoll_tensor::Value;
use redpoll_tensor::file_pool::FilePool;
use redpoll_worker::apps::{Obstacle, RunHeader};
use tokio::runtime::Handle;
use tokio::sync::{Notify, watch};

use super::raw_reply::RawReply;
use super::shared_body::SharedBody;
use super::view::FleetView;
use crate::Error;
use crate::wire::{Holdings, Hook};

/// What all of a run's requests have in common.
pub(super) struct RunShared {
    pub(super) runtime: Handle,
    /// The fields that name the run.
    pub(super) hook: Hook,
    pub(super) header: RunHeader,
    /// The app's files, if the run ships them, and their encoding.
    pub(super) offer: Option<(Value, Arc<SharedBody>)>,
    pub(super) began: Instant,
    pub(super) opening: Value,
    /// The capabilities without which a worker is not called.
    pub(super) needs: Vec<&'static str>,
    /// For replies that are too long to wait in memory.
    pub(super) files: FilePool,
    /// What the manager calls the run.
    pub(super) user: String,
    pub(super) roster: Mutex<ExpectedWorkers>,
    /// Whether the run has finished its rounds, and is telling its workers so.
    pub(super) has_ended: AtomicBool,
    pub(super) contacts: Mutex<HashMap<String, WorkerContact>>,
    /// Each request's lease holds a clone, so the count tells whether any lease is left.
    pub(super) lease_token: Arc<()>,
    pub(super) view: watch::Receiver<FleetView>,
    /// Asks for a new view.
    pub(super) look_now: Notify,
    pub(super) events: mpsc::Sender<RunEvent>,
}

/// How the last try at a call of a worker has ended.
pub(super) struct WorkerContact {
    pub(super) at: Instant,
    /// What the worker holds, if it has answered.
    pub(super) holdings: Option<Holdings>,
}

pub(super) enum ExpectedWorkers {
    Unknown,
    /// The roster is being filled with whoever comes.
    Newcomers,
    Open,
    Of(HashSet<String>),
}

/// What tasks tell the run's thread.
pub(super) enum RunEvent {
    /// The answer to the request with this number, and when it came.
    Answered(u64, RawReply, Instant),
    /// A worker's name, and why it does not serve the run.
    TurnedAway(String, Obstacle),
    Notice(String),
    Fatal(Error),
}

impl RunShared {
    pub(super) fn report(&self, event: RunEvent) {
        let _ = self.events.send(event);
    }

    pub(super) fn has_open_roster(&self) -> bool {
        matches!(*lock(&self.roster), ExpectedWorkers::Open)
    }

    /// Whether the worker called `name` is in the run, or may come to be.
    pub(super) fn invites(&self, name: &str) -> bool {
        self.expects(name) || matches!(*lock(&self.roster), ExpectedWorkers::Newcomers)
    }

    /// Whether the roster lists `name`. An open roster lists nobody.
    pub(super) fn names(&self, name: &str) -> bool {
        self.expects(name) && !self.has_open_roster()
    }

    pub(super) fn expects(&self, name: &str) -> bool {
        match &*lock(&self.roster) {
            ExpectedWorkers::Unknown | ExpectedWorkers::Newcomers => false,
            ExpectedWorkers::Open => true,
            ExpectedWorkers::Of(names) => names.contains(name),
        }
    }
}
