//! The manager's workers and requests, with the channels through which each hears what the queue decides.

use std::collections::HashMap;

use tokio::sync::mpsc;
use tonic::Status;

use super::RpcCaller;
use super::queue::{Effect, Queue, RequestId, Time, WorkerId};
use crate::link::Link;
use crate::wire::{Profile, Summons};

#[derive(Default)]
pub(super) struct HubState {
    pub(super) queue: Queue,
    pub(super) members: HashMap<WorkerId, JoinedWorker>,
    pub(super) by_name: HashMap<String, WorkerId>,
    pub(super) users: HashMap<RequestId, Requester>,
}

/// A worker that has joined.
pub(super) struct JoinedWorker {
    pub(super) profile: Profile,
    pub(super) address: String,
    pub(super) connection: u64,
    pub(super) since: Time,
    /// The worker's end of the last session, if that was left open.
    pub(super) lingering: Option<Lingering>,
    pub(super) summonses: mpsc::Sender<Result<Summons, Status>>,
}

/// Whoever has made a request.
pub(super) struct Requester {
    pub(super) name: String,
    /// The user's connection, if the user will go on with a session that was left open.
    pub(super) resumes: Option<u64>,
    pub(super) events: mpsc::UnboundedSender<LeaseEvent>,
}

impl HubState {
    /// Takes a worker off the list, ends its stream, and gives its name. With a `status` the worker gets that
    /// error; without one it joins again.
    pub(super) fn dismiss(&mut self, id: WorkerId, status: Option<Status>) -> Option<String> {
        let member = self.members.remove(&id)?;
        self.by_name.remove(&member.profile.name);
        self.queue.on_leave(id);
        status.map(|status| member.summonses.try_send(Err(status)));
        Some(member.profile.name)
    }

    pub(super) fn dismiss_named(&mut self, name: &str, status: Status) {
        self.by_name.get(name).copied().and_then(|id| self.dismiss(id, Some(status)));
    }

    pub(super) fn pass_effects_on(&mut self) {
        for (lease, effect) in self.queue.effects() {
            let Some(user) = self.users.get(&lease) else { continue };
            let Effect::Granted(worker) = effect else {
                let _ = user.events.send(LeaseEvent::Ended(effect));
                continue;
            };
            let Some(member) = self.members.get_mut(&worker) else { continue };
            let _ = user.events.send(LeaseEvent::Granted(worker, member.profile.name.clone()));
            match member.lingering.take().filter(|session| Some(session.user) == user.resumes) {
                Some(session) => drop(
                    user.events.send(LeaseEvent::Resumed(session, member.profile.clone().into())),
                ),
                // A worker that reads no summonses is dismissed when it fails to attend.
                None => drop(member.summonses.try_send(Ok(Summons { lease }))),
            }
        }
    }
}

/// What the task that serves a request is told.
pub(super) enum LeaseEvent {
    /// The request has got the worker with this id and name.
    Granted(WorkerId, String),
    Attended(Box<Link>, RpcCaller),
    Resumed(Lingering, Box<Profile>),
    Ended(Effect),
}

/// A worker's end of a session whose lease is over.
pub(super) struct Lingering {
    /// The connection of the session's last user. No other user may receive what is left in the session.
    pub(super) user: u64,
    pub(super) link: Box<Link>,
    /// Keeps the worker's stream counted against its connection's limit.
    pub(super) counted: RpcCaller,
}
