//! One request of a run to one worker, made again until it is answered.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use redpoll_runner::Error::TurnedAway;
use redpoll_sys::notice::QUIET;
use redpoll_sys::process::lock;
use redpoll_sys::text;
use redpoll_tensor::{Value, record};
use redpoll_worker::apps::Obstacle;
use redpoll_worker::client::details::ReplyLimit;
use redpoll_worker::{CallError, Fault, Origin, Outcome, capabilities};

use super::raw_reply::{EXTRA_BYTES, EXTRA_ITEMS, RawReply};
use super::shared::{RunEvent, RunShared, WorkerContact};
use super::shared_body::SharedBody;
use super::transfer::{CallLease, Transfer};
use super::view::{FleetView, SeenWorker};
use crate::body::Body;
use crate::runtime::{Backoff, OwnedTask};
use crate::session::Exchange;
use crate::wire::frame::Head;
use crate::wire::hook::Step;
use crate::wire::lease_request::Wanted;
use crate::wire::{Holdings, Hook, LeaseRequest, Profile, SILENCE};
use crate::{Error, Result};

pub(super) struct PendingCall {
    run: Arc<RunShared>,
    target: String,
    step: Step,
    pub(super) function: &'static str,
    pub(super) argument: Value,
    /// The encoded value that many requests carry.
    pub(super) shared: Option<Arc<SharedBody>>,
    pub(super) limit: ReplyLimit,
    transfer: Transfer,
    /// Since when it has held its worker's lease, if it does.
    leased_since: Arc<Mutex<Option<Instant>>>,
}

/// A request that is called off when this is dropped.
pub(super) struct CallHandle {
    pub(super) target: String,
    leased_since: Arc<Mutex<Option<Instant>>>,
    _task: OwnedTask,
}

impl CallHandle {
    pub(super) fn leased_since(&self) -> Option<Instant> {
        *lock(&self.leased_since)
    }
}

impl PendingCall {
    pub(super) fn new(run: &Arc<RunShared>, target: &str, step: Step) -> Self {
        Self {
            run: run.clone(),
            target: target.into(),
            step,
            function: "",
            argument: Value::None,
            shared: None,
            transfer: Transfer::default(),
            limit: ReplyLimit { sent: 0, max_reply: 0 },
            leased_since: Arc::default(),
        }
    }

    /// Makes one try at a request whose answer nobody waits for.
    pub(super) fn once(run: &Arc<RunShared>, target: &str, step: Step) -> OwnedTask {
        let mut pending = Self::new(run, target, step);
        OwnedTask::spawn(&run.runtime, async move { drop(pending.attempt().await) })
    }

    /// Offers the app until the worker has stored it or has refused it, and reports which.
    pub(super) fn offer(run: &Arc<RunShared>, target: &str) -> OwnedTask {
        let (argument, shared) = run.offer.clone().unzip();
        let mut pending = Self {
            argument: argument.unwrap_or_default(),
            shared,
            ..Self::new(run, target, Step::Offer)
        };
        let unapproved = Obstacle::Unapproved(run.header.app.digest.clone().unwrap_or_default());
        OwnedTask::spawn(&run.runtime, async move {
            let mut backoff = Backoff::default();
            let obstacle = loop {
                match pending.attempt().await {
                    Ok(_) => break unapproved,
                    Err(Error::Lost(_) | Error::Unreachable(_) | Error::Timeout(_)) => {
                        pending.on_loss(&mut backoff)
                    }
                    Err(Error::Runner(TurnedAway(why))) => break Obstacle::Code(text::line(&why)),
                    Err(error) => break Obstacle::Code(text::line(&error.to_string())),
                }
                tokio::time::sleep(backoff.next()).await;
            };
            // A signature may have approved the app at once, so the worker's profile is read again first.
            tokio::time::sleep(QUIET).await;
            pending.run.look_now.notify_one();
            tokio::time::sleep(QUIET).await;
            pending.run.report(RunEvent::TurnedAway(pending.target, obstacle));
        })
    }

    /// Starts the request. The answer is reported under `number`.
    pub(super) fn send(mut self, number: u64) -> CallHandle {
        let (target, leased_since) = (self.target.clone(), self.leased_since.clone());
        let runtime = self.run.runtime.clone();
        let work = async move {
            let event = match self.until_answered().await {
                Ok(answer) => RunEvent::Answered(number, answer, Instant::now()),
                Err(error) => RunEvent::Fatal(error),
            };
            self.run.report(event);
        };
        CallHandle { target, leased_since, _task: OwnedTask::spawn(&runtime, work) }
    }

    /// It fails only for trouble on this machine: nothing that a worker sends may stop the run.
    async fn until_answered(&mut self) -> Result<RawReply> {
        let mut backoff = Backoff::default();
        loop {
            let failure = match self.attempt().await {
                Ok(answer) => return Ok(answer),
                Err(error @ Error::Data(_)) => return Err(error),
                Err(Error::Runner(_)) => {
                    *lock(&self.leased_since) = None;
                    tokio::time::sleep(backoff.next()).await;
                    continue;
                }
                Err(Error::Lost(_) | Error::Unreachable(_) | Error::Timeout(_)) => {
                    self.on_loss(&mut backoff);
                    tokio::time::sleep(backoff.next()).await;
                    continue;
                }
                Err(Error::Call(CallError::Crashed(how))) => Outcome::Crashed(how),
                Err(Error::Call(CallError::Raised { type_name, detail, .. })) => {
                    Outcome::Raised(Fault::new(type_name, &detail))
                }
                Err(error) => Outcome::Raised(Fault::new("Error", &error.to_string())),
            };
            return Ok(RawReply::Failed(failure, self.transfer.base.take()));
        }
    }

    /// Resets the backoff if the try had reached its worker, since a part of the transfer may have arrived.
    fn on_loss(&self, backoff: &mut Backoff) {
        if lock(&self.leased_since).take().is_some() {
            *backoff = Backoff::default();
        }
    }

    /// Fails unless the worker with this `profile` is to get the request. Gives the obstacle that the profile
    /// shows, if the request is sent despite it.
    fn check(&self, profile: &Profile) -> Result<Option<Obstacle>> {
        let header = &self.run.header;
        let lacking = capabilities::shortfall(&self.run.needs, &profile.capabilities);
        let obstacle = match profile.obstacle_to(header, &self.run.needs) {
            Some(Obstacle::Code(_)) if lacking.is_some() => lacking.map(Obstacle::Terms),
            other => other,
        };
        // A worker checks its own app, since the file may have changed. An older one knows no digests.
        let checks_its_app = !header.same_code || profile.has_capability(capabilities::SITES);
        match (&obstacle, self.step) {
            (None | Some(Obstacle::Code(_)), Step::Offer) => {
                return Err(Error::Lost("it needs no offer".into()));
            }
            (None, _) | (_, Step::End) | (Some(Obstacle::Unapproved(_)), Step::Offer) => {}
            (Some(Obstacle::Code(_)), step) if checks_its_app || step == Step::Check => {}
            (Some(obstacle), _) => {
                self.run.look_now.notify_one();
                if !matches!(obstacle, Obstacle::Unapproved(_)) {
                    self.run.report(RunEvent::TurnedAway(self.target.clone(), obstacle.clone()));
                }
                return Err(TurnedAway(obstacle.to_string()).into());
            }
        }
        let needs = capabilities::needed_for(self.function);
        capabilities::shortfall(needs, &profile.capabilities)
            .map_or(Ok(obstacle), |why| Err(Error::Invalid(why)))
    }

    async fn attempt(&mut self) -> Result<RawReply> {
        let exchange = self.lease().await?;
        let mut lease = CallLease { exchange: None, token: self.run.lease_token.clone() };
        let exchange = lease.exchange.insert(exchange);
        let obstacle = self.check(&exchange.profile)?;
        *lock(&self.leased_since) = Some(Instant::now());
        let known = self
            .shared
            .as_ref()
            .and_then(|_| lock(&self.run.contacts).remove(&self.target)?.holdings);
        let reply = self.carry(exchange, known.clone()).await;
        if let Some(shared) = &self.shared {
            let own = shared.model.as_ref().map(|model| model.hash.to_string());
            let holdings = own.map(|hash| Holdings { model: Some(hash), shared: None }).or(known);
            let has_answered = matches!(reply, Ok(_) | Err(Error::Call(_)));
            let contact =
                WorkerContact { at: Instant::now(), holdings: holdings.filter(|_| has_answered) };
            lock(&self.run.contacts).insert(self.target.clone(), contact);
        }
        match &reply {
            Err(Error::Runner(TurnedAway(why))) if self.step != Step::Offer => {
                let obstacle = match obstacle {
                    Some(Obstacle::Code(_)) => Obstacle::Code(text::line(why)),
                    _ => Obstacle::Terms(text::line(why)),
                };
                self.run.report(RunEvent::TurnedAway(self.target.clone(), obstacle));
            }
            Ok(_) if self.step == Step::Call => {
                lease
                    .exchange
                    .take()
                    .map(|it| tokio::spawn(tokio::time::timeout(SILENCE, it.linger())));
            }
            _ => {}
        }
        reply
    }

    /// Sends the request to a worker whose holdings are `known`, and receives its answer.
    async fn carry(
        &mut self,
        exchange: &mut Exchange,
        known: Option<Holdings>,
    ) -> Result<RawReply> {
        let RunShared { hook, began, opening, files, .. } = &*self.run;
        let resumes = exchange.profile.has_capability(capabilities::RESUME);
        // An offer is the shared value for a worker that can resume, and the argument for any other.
        let (argument, shared) = match (self.step, resumes) {
            (Step::Offer, true) => (Value::None, self.shared.as_deref()),
            (Step::Offer, false) => (self.argument.clone(), None),
            _ => (self.argument.clone(), self.shared.as_deref()),
        };
        // A worker that is not in the run learns nothing of it.
        let opening = self.run.expects(&self.target).then(|| opening.clone());
        let header = record::to_value(&self.run.header);
        let own =
            Value::dict([("header", header), ("opening", opening.into()), ("argument", argument)]);
        let mut body = Body::of(&own)?;
        let hook = Hook {
            age: began.elapsed().as_secs_f64(),
            step: self.step.into(),
            function: self.function.into(),
            preamble: body.size() as u64,
            ..hook.clone()
        };
        let (done, first) = match shared {
            Some(shared) if resumes => {
                self.transfer.ask(exchange, (hook, body), shared, known).await?
            }
            _ => {
                self.transfer = Transfer::default();
                body.0.extend(shared.iter().flat_map(|shared| shared.whole.0.iter().cloned()));
                exchange.ask(Head::Hook(hook), body).await?
            }
        };
        let most = self.limit.bytes().saturating_add(EXTRA_BYTES);
        let reply = self.transfer.receive(exchange, (&done, &first), most, files).await?;
        let origin = Origin {
            code: done.code,
            is_audited: done.audited,
            held_model: self.transfer.base.clone(),
        };
        Ok(RawReply::Body(reply, self.limit.items() + EXTRA_ITEMS, origin))
    }

    async fn lease(&self) -> Result<Exchange> {
        let mut view = self.run.view.clone();
        // A site may take days to approve, and each lease would be a line in its audit.
        let is_unapproved = |view: &FleetView| {
            self.step != Step::Offer
                && view.workers.get(&self.target).is_some_and(SeenWorker::is_unapproved)
        };
        let access = view.wait_for(|view| view.access.is_some() && !is_unapproved(view)).await;
        let Some((access, _)) = access.ok().and_then(|view| view.access.clone()) else {
            return std::future::pending().await;
        };
        let request = LeaseRequest {
            wanted: Some(Wanted::Name(self.target.clone())),
            priority: crate::LeaseRequest::default().priority,
            user: self.run.user.clone(),
            resumes: true,
            ..LeaseRequest::default()
        };
        Exchange::open(&access, request).await.inspect_err(|_| self.run.look_now.notify_one())
    }
}
