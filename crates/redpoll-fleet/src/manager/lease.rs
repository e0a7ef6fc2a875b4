//! One lease from its request to its end, and the frames that pass through it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::Stream;
use redpoll_sys::text;
use tokio::sync::mpsc::{self, Sender, UnboundedReceiver};
use tokio::time::timeout;
use tokio_stream::wrappers::ReceiverStream;

use super::hub::Hub;
use super::queue::{Effect, LeaseTerms, RequestId, WorkerFilter, WorkerId};
use super::state::{LeaseEvent, Lingering, Requester};
use super::{RpcCaller, wait_reasons};
use crate::checks::{check_name, duration};
use crate::link::{Inbox, Link};
use crate::wire::frame::Head;
use crate::wire::{Frame, LeaseRequest, Profile, SILENCE, lease_request};
use crate::{Error, Result};

/// The time that a worker has to answer a summons.
const NO_SHOW: Duration = Duration::from_secs(30);

/// A request in the queue. Dropping it frees its worker.
struct Lease {
    hub: Arc<Hub>,
    id: RequestId,
    terms: LeaseTerms,
    events: UnboundedReceiver<LeaseEvent>,
    worker: Option<(WorkerId, String)>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.hub.change(|state, now| {
            state.users.remove(&self.id);
            state.queue.on_release(self.id, now);
        });
    }
}

impl Hub {
    /// Serves the user who sends `frames`, and gives the frames for that user.
    pub(crate) fn lease(
        self: &Arc<Self>,
        frames: impl Stream<Item = Result<Frame>> + Send + 'static,
        caller: RpcCaller,
    ) -> ReceiverStream<Frame> {
        let ((mut user, sent), hub) = (Link::receiving(frames), self.clone());
        self.runtime.spawn(async move {
            if let Err(error) = hub.serve(&mut user, &caller).await {
                let _ = timeout(SILENCE, user.out.send(Head::Failure(error.into()).into())).await;
            }
        });
        sent
    }

    /// Takes a worker's end of a session, whose first frame names its lease. Gives the frames for that worker.
    pub(crate) fn attend(
        self: &Arc<Self>,
        frames: impl Stream<Item = Result<Frame>> + Send + 'static,
        caller: RpcCaller,
    ) -> ReceiverStream<Frame> {
        let ((mut worker, sent), hub) = (Link::receiving(frames), self.clone());
        self.runtime.spawn(async move {
            let Some(Head::Summons(summons)) = first_head(&mut worker).await else { return };
            let refused_for = hub.change(|state, _| {
                let summoned = state.members.get(&state.queue.request(summons.lease)?.worker?)?;
                // Without this check, any device could take a lease that is meant for another.
                if summoned.connection != caller.connection {
                    return Some(text::line(&summoned.profile.name));
                }
                let user = state.users.get(&summons.lease)?;
                let _ = user.events.send(LeaseEvent::Attended(worker.into(), caller));
                None
            });
            if let Some(name) = refused_for {
                (hub.log)(&format!(
                    "an answer for worker {name} is refused: it came on another connection than the \
                     one that joined. A gRPC proxy or ingress does that; only TCP passthrough works"
                ));
            }
        });
        sent
    }

    /// Serves one lease. Returns `Ok` if the user is the one who ends it.
    async fn serve(self: Arc<Self>, user: &mut Link, caller: &RpcCaller) -> Result<()> {
        let Some(Head::Lease(request)) = first_head(user).await else {
            return Err(Error::garbled("a lease begins with its request"));
        };
        let mut lease = self.enqueue(request, caller)?;
        let (mut worker, counted, welcome) = tokio::select! {
            attended = lease.attendance() => attended?,
            _ = user.inbox.receive() => return Ok(()),
        };
        if let Some(profile) = welcome {
            let _ = user.out.send(Head::Welcome(*profile).into()).await;
        }
        let from_user = async {
            match pass_on(&mut user.inbox, &worker.out).await {
                // What the worker has sent is still to be passed on.
                End::OfSink => std::future::pending().await,
                end => end,
            }
        };
        let ended = tokio::select! {
            biased;
            end = from_user => Ok(end),
            () = user.out.closed() => Ok(End::OfSource),
            _ = pass_on(&mut worker.inbox, &user.out) => Err(Effect::WorkerLeft),
            effect = lease.end() => Err(effect),
        };
        if let End::Linger = ended.map_err(|effect| lease.error(effect))? {
            lease.leave_open(Lingering { user: caller.connection, link: worker, counted });
        }
        Ok(())
    }

    fn enqueue(self: Arc<Self>, request: LeaseRequest, caller: &RpcCaller) -> Result<Lease> {
        let wanted = match request.wanted {
            Some(lease_request::Wanted::Listener(_)) if !self.is_a_worker => {
                let why = "that is a manager's URL, not a worker's: use connect_manager";
                return Err(Error::Invalid(why.into()));
            }
            Some(lease_request::Wanted::Listener(_)) | None => WorkerFilter::Any,
            Some(lease_request::Wanted::Key(key)) => WorkerFilter::Key(key),
            Some(lease_request::Wanted::Name(name)) => WorkerFilter::Name(name),
        };
        if let WorkerFilter::Key(key) | WorkerFilter::Name(key) = &wanted {
            check_name("a kind or a name", key)?;
        }
        let terms = LeaseTerms {
            wanted,
            priority: request.priority,
            timeout: duration(request.timeout)?,
            lease_timeout: duration(request.lease_timeout)?,
        };
        let mut name: String = request.user.chars().take(200).collect();
        name.extend(
            caller.credential.as_ref().map(|credential| format!(" ({})", credential.token.name)),
        );
        let resumes = request.resumes.then_some(caller.connection);
        let (sender, events) = mpsc::unbounded_channel();
        let id = self.change(|state, now| {
            let id = state.queue.on_request(terms.clone(), now);
            state.users.insert(id, Requester { name, resumes, events: sender });
            id
        });
        Ok(Lease { hub: self, id, terms, events, worker: None })
    }
}

async fn first_head(link: &mut Link) -> Option<Head> {
    timeout(SILENCE, link.inbox.receive()).await.ok()?.ok()?.head
}

enum End {
    OfSource,
    OfSink,
    Linger,
}

async fn pass_on(from: &mut Inbox, to: &Sender<Frame>) -> End {
    while let Ok(frame) = from.receive().await {
        if let Some(Head::Linger(_)) = frame.head {
            return End::Linger;
        }
        if to.send(frame).await.is_err() {
            return End::OfSink;
        }
    }
    End::OfSource
}

impl Lease {
    fn leave_open(self, session: Lingering) {
        self.hub.change(|state, _| {
            // A lease that has just ended has no worker, and its session is dropped.
            let worker = state.queue.request(self.id)?.worker?;
            state.members.get_mut(&worker).map(|member| member.lingering = Some(session))
        });
    }

    /// Waits for a worker, and for its end of the session. A session that was left open sends no new welcome,
    /// so the worker's profile is returned with it.
    async fn attendance(&mut self) -> Result<(Box<Link>, RpcCaller, Option<Box<Profile>>)> {
        loop {
            let event = match &self.worker {
                None => self.events.recv().await,
                Some((worker, _)) => {
                    timeout(NO_SHOW, self.events.recv()).await.unwrap_or_else(|_| {
                        self.hub.change(|state, _| state.dismiss(*worker, None));
                        None
                    })
                }
            };
            match event.unwrap_or(LeaseEvent::Ended(Effect::WorkerLeft)) {
                LeaseEvent::Granted(worker, name) => self.worker = Some((worker, name)),
                LeaseEvent::Attended(link, caller) => return Ok((link, caller, None)),
                LeaseEvent::Resumed(session, profile) => {
                    return Ok((session.link, session.counted, Some(profile)));
                }
                LeaseEvent::Ended(effect) => return Err(self.error(effect)),
            }
        }
    }

    async fn end(&mut self) -> Effect {
        while let Some(event) = self.events.recv().await {
            if let LeaseEvent::Ended(effect) = event {
                return effect;
            }
        }
        Effect::WorkerLeft
    }

    fn error(&self, effect: Effect) -> Error {
        let name = text::line(self.worker.as_ref().map_or("", |(_, name)| name));
        match effect {
            Effect::QueueIsFull => Error::Invalid("the manager's queue is full".into()),
            Effect::WaitedTooLong(why) => Error::Timeout(format!(
                "no worker came in time: {}",
                wait_reasons::reason(&self.terms.wanted, why)
            )),
            Effect::LeaseRanOut => {
                let seconds = self.terms.lease_timeout.unwrap_or_default().as_secs_f64();
                Error::Timeout(format!("the lease on {name} has run out after {seconds} s"))
            }
            Effect::WorkerLeft | Effect::Granted(_) => {
                Error::Lost(format!("worker {name} is lost"))
            }
        }
    }
}
