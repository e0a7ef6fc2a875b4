//! The coordinator's side of a store: posts calls and reads replies, driven by the caller's polls.

use std::collections::{HashMap, HashSet, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use redpoll_store::{Address, Claim, Condition, Error as StoreError, Id, RENEWAL, Space, Terms};
use redpoll_sys::notice::{Notices, Notify, QUIET};
use redpoll_sys::wait::Wait;
use redpoll_sys::{Error as DataError, text};
use redpoll_tensor::{Spool, Value, record};
use redpoll_worker::apps::Obstacle;
use redpoll_worker::sent_model::{ModelTransfer, SentModel};
use redpoll_worker::{Fault, Origin, Outcome, capabilities};

use super::finish;
use super::messages::{ClaimDetails, ORIGIN, PostedCall, PostedOpening};
use super::shared_values::SharedValues;
use super::spaces::{self, COORDINATOR, ENDED, RunSpaces};
use super::worker_claims::WorkerClaims;
use crate::{Call, Error, HeadStart, Job, Presence, Readiness, Reply, Result, Session};

/// How often the store is checked for what it has lost, and for who is there.
const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// The time that workers started together with the coordinator get, to show up for the first round.
const HEAD_START: Duration = Duration::from_secs(3);
/// How long a worker may take to notice that its call was cut off. Until then, its claim may still
/// say that it is ready.
const TO_NOTICE: Duration = Duration::from_secs(3);
/// How many replies in a row may be lost before the store counts as unfit.
const MAX_LOSSES: usize = 10;
/// How long a full store is waited for, while no reply comes. Reading replies may make room.
const ROOM_WAIT: Duration = Duration::from_secs(20);

/// After so many replies, the next call starts a new file for them, so that the old one can go.
const MOST_SPOOLED: usize = 16;

type StoreResult<T = ()> = redpoll_store::Result<T>;

pub(super) struct StoreSession {
    spaces: RunSpaces,
    details: ClaimDetails,
    /// Who gets the final model; `None` for anyone.
    members: Option<HashSet<String>>,
    deadline: Option<Duration>,
    needs: Vec<&'static str>,
    notify: Notify,
    /// The calls that have no reply yet, by the key that it will have.
    open: HashMap<String, StoreCall>,
    /// The opening and the shared values that should be in the store.
    shared: SharedValues,
    /// The hash of the model in each worker's last call.
    held_models: HashMap<String, Arc<str>>,
    /// The keys of replies that have been seen, with the times at which they came.
    arrived: VecDeque<(String, Instant)>,
    spool: Spool,
    /// How many replies are in the spool's file.
    spooled: usize,
    scratch: PathBuf,
    workers: WorkerClaims,
    /// When the store was last checked. `None` forces a check at once.
    checked: Option<Instant>,
    /// When the store last failed or lost something. Workers' claims take a while to come back.
    troubled: Option<Instant>,
    losses: usize,
    /// When the store was first and last found full, since the last reply.
    full: Option<(Instant, Instant)>,
    head_start: HeadStart,
    wait: Wait,
    notices: Notices,
    process: u32,
    claim: Claim,
}

struct StoreCall {
    call: Call,
    message: PostedCall,
    /// The id under which the store has the call, once it has been put there.
    posted: Option<Id>,
}

impl StoreSession {
    pub(super) fn start(address: &Address, job: Job) -> Result<Self> {
        let (spaces, mut details) =
            (RunSpaces::at(address), ClaimDetails::new(&job.header.app.version));
        (details.header, details.offer) =
            (Some(job.header), job.offer.is_some().then(Id::new).transpose()?);
        let claim = Claim::take(&spaces.run, COORDINATOR, details.to_value(), false).map_err(
            |error| match error {
                StoreError::KeyInUse { holder, .. } => Error::InUse(format!(
                    "another run is using {address}, in {}: wait for it, or choose another store",
                    text::line(&holder)
                )),
                other => other.into(),
            },
        )?;
        spaces.clear()?;
        let opening = record::to_value(&PostedOpening { run: job.run, content: job.opening });
        let lasting = [(claim.token(), opening)].into_iter().chain(details.offer.zip(job.offer));
        Ok(Self {
            spaces,
            details,
            members: Some(HashSet::new()),
            deadline: job.deadline,
            needs: job.needs,
            notify: job.notify.clone(),
            open: HashMap::new(),
            shared: SharedValues::new(lasting),
            held_models: HashMap::new(),
            arrived: VecDeque::new(),
            spool: Spool::new(job.scratch.clone()),
            spooled: 0,
            scratch: job.scratch,
            workers: WorkerClaims::default(),
            checked: None,
            troubled: None,
            losses: 0,
            full: None,
            head_start: HeadStart::new(HEAD_START, job.deadline),
            wait: Wait::start(),
            notices: Notices::new(job.notify),
            process: std::process::id(),
            claim,
        })
    }

    fn last_presence(&self) -> Presence {
        let (names, obstacles) = (self.workers.names(), self.workers.obstacles());
        Presence { names, obstacles, address: self.spaces.address.to_string() }
    }

    /// Does `work`. A store that is away or full for now is no error, and gives `None`.
    fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> StoreResult<T>) -> Result<Option<T>> {
        if self.claim.check().is_err() {
            return Err(Error::InUse(format!(
                "another run has taken over {}",
                self.spaces.address
            )));
        }
        match work(self) {
            Err(error) if spaces::is_transient(&error) && self.losses < MAX_LOSSES => {
                self.losses += usize::from(!matches!(error, StoreError::Unreachable(_)));
                (self.troubled, self.checked) = (Some(Instant::now()), None);
                self.notices.say(format!("{error}; trying again"));
                Ok(None)
            }
            Err(error) if error.is_full() && !self.is_own_disk(&error) => {
                self.on_full(&error.to_string()).map(|()| None)
            }
            other => {
                let result = other?;
                self.lack_of_room().map_or(Ok(()), |cause| self.on_full(&cause))?;
                Ok(Some(result))
            }
        }
    }

    /// Whether `error` is about the folder to which replies are read, and not about the store.
    fn is_own_disk(&self, error: &StoreError) -> bool {
        matches!(error, StoreError::Data(DataError::Io { path, .. }) if *path == self.scratch)
    }

    /// Why the store counts as full, if it does although the coordinator's last request has worked.
    fn lack_of_room(&self) -> Option<String> {
        let is_stuck =
            |open: &&StoreCall| self.workers.lacks_room(&open.call.target, open.message.id);
        let stuck = self.open.values().filter(is_stuck).map(|open| &open.call.target).min();
        let cause =
            |name: &String| format!("worker {} has no room for its reply", text::line(name));
        stuck.map(cause).or_else(|| self.claim.lacks_room())
    }

    /// Says that the store is full, and fails once it has been so for long.
    fn on_full(&mut self, cause: &str) -> Result<()> {
        let now = Instant::now();
        let lasts = self.full.filter(|(_, last)| now - *last < 2 * RENEWAL);
        let since = lasts.map_or(now, |(since, _)| since);
        (self.full, self.troubled) = (Some((since, now)), Some(now));
        let what = format!("the store {} is full: {cause}", self.spaces.address);
        if now - since > ROOM_WAIT {
            let advice = "Make room there, and start the run again.";
            return Err(StoreError::Refused(format!("{what}\n  {advice}")).into());
        }
        if lasts.is_none() {
            self.notices.say(format!("{what}; waiting up to {} s for room", ROOM_WAIT.as_secs()));
        }
        Ok(())
    }

    /// Makes the store hold what is under way, and nothing else.
    fn synchronise(&mut self) -> StoreResult {
        if self.checked.is_none_or(|at| at.elapsed() > CHECK_INTERVAL) {
            self.find_losses()?;
            match self.workers.refresh(
                &self.spaces.workers,
                (self.claim.token(), &self.details),
                &self.needs,
                &self.notify,
            ) {
                // An evicted claim is renewed, or expires.
                Err(StoreError::Damaged(_)) => self.troubled = Some(Instant::now()),
                other => other?,
            }
            self.checked = Some(Instant::now());
        }
        let mut used: HashSet<_> = self.open.values().map(|open| open.message.shared).collect();
        used.extend(self.details.offer.into_iter().chain([self.claim.token()]));
        used.extend(self.open.values().filter_map(|open| Some(open.message.abridged.as_ref()?.1)));
        self.shared.synchronise(&self.spaces.shared, &used)?;
        // A worker that is yet to come may lack what the run needs, and would execute the call all the same.
        let may_post = |StoreCall { call, .. }: &StoreCall| match self.workers.has(&call.target) {
            true => self.workers.shortfall_for(call).is_none(),
            false => self.needs.is_empty() && capabilities::needed_for(call.function).is_empty(),
        };
        for open in self.open.values_mut().filter(|open| open.posted.is_none() && may_post(open)) {
            open.posted = self.spaces.calls.put(
                &open.call.target,
                &record::to_value(&open.message),
                Terms::default(),
            )?;
        }
        Ok(())
    }

    /// Marks what the store has lost, and removes what it should not have.
    fn find_losses(&mut self) -> StoreResult {
        let mut listed = list(&self.spaces.shared)?.entries;
        let mut lost = self.shared.find_losses(&mut listed);
        self.spaces.shared.remove_all(&listed)?;
        let mut listed: HashMap<_, _> =
            list(&self.spaces.calls)?.entries.into_iter().map(|entry| (entry.id, entry)).collect();
        for open in self.open.values_mut() {
            lost |= open.posted.take_if(|id| listed.remove(id).is_none()).is_some();
        }
        if lost {
            self.troubled = Some(Instant::now());
            self.notices.say(format!(
                "{} has lost what was on its way; sending it again",
                self.spaces.address
            ));
        }
        self.spaces.calls.remove_all(listed.values())
    }

    /// Fails a call that has not been posted, if its worker's release can't serve it.
    fn refuse_a_call(&mut self) -> Option<Reply> {
        let mut waiting = self.open.iter().filter(|(_, open)| open.posted.is_none());
        let (key, why) = waiting
            .find_map(|(key, open)| Some((key.clone(), self.workers.shortfall_for(&open.call)?)))?;
        let outcome = Outcome::Raised(Fault::new("Error", &why));
        let (call, origin) = (self.open.remove(&key)?.call, Origin::default());
        Some(Reply { call, outcome, began: None, at: Instant::now(), origin, is_first: false })
    }

    fn next_reply(&mut self) -> StoreResult<Option<Reply>> {
        // Replies are read from a full store too, since that makes room.
        let full = match self.synchronise() {
            Err(error) if error.is_full() => Some(error),
            other => other.map(|()| None)?,
        };
        if let Some(refusal) = self.refuse_a_call() {
            return Ok(Some(refusal));
        }
        if self.arrived.is_empty() {
            let (listing, now) = (list(&self.spaces.replies)?, Instant::now());
            let (mut awaited, late): (Vec<_>, Vec<_>) =
                listing.entries.into_iter().partition(|entry| self.open.contains_key(&entry.key));
            self.spaces.replies.remove_all(&late)?;
            awaited.sort_by_key(|entry| entry.written);
            // A reply is in time by when it came, however long those before it take to read.
            let came = |written| {
                now.checked_sub(Duration::from_millis(listing.now.saturating_sub(written)))
            };
            self.arrived.extend(
                awaited.into_iter().map(|entry| (entry.key, came(entry.written).unwrap_or(now))),
            );
        }
        let Some((key, at)) = self.arrived.pop_front() else { return full.map_or(Ok(None), Err) };
        // If the reply is damaged, its worker does the call again.
        let download = |replies: &Space| replies.download(&key, &mut self.spool);
        let reply = spaces::read_or_discard(&self.spaces.replies, &key, download)?;
        let Some((mut reply, open)) = reply.zip(self.open.get(&key)) else { return Ok(None) };
        self.spooled += 1;
        // In this order, a worker never finds the call without its reply.
        self.spaces.calls.remove(&open.call.target, Condition::Always)?;
        self.spaces.replies.remove(&key, Condition::Always)?;
        let origin = reply.take(ORIGIN).and_then(record::from_value).unwrap_or_default();
        let (outcome, began, is_first) = (Outcome::from_value(reply), None, false);
        Ok(self.open.remove(&key).map(|open| Reply {
            call: open.call,
            outcome,
            began,
            at,
            origin,
            is_first,
        }))
    }
}

/// A space whose index was partly evicted is started anew: all that it held can be made again.
fn list(space: &Space) -> StoreResult<redpoll_store::Listing> {
    match space.list() {
        Err(StoreError::Damaged(_)) => space.clear().and_then(|()| space.list()),
        other => other,
    }
}

impl Session for StoreSession {
    fn presence(&mut self) -> Result<Option<Presence>> {
        self.checked = None;
        self.attempt(Self::synchronise)?;
        Ok(Some(self.last_presence()))
    }

    fn expect(&mut self, roster: Option<&[String]>) {
        self.members = roster.map(|names| names.iter().cloned().collect());
    }

    fn obstacle(&self, target: &str) -> Option<Obstacle> {
        self.workers.obstacle(target)
    }

    fn has_capability(&self, target: &str, capability: &str) -> bool {
        self.workers.has_capability(target, capability)
    }

    fn ready(&mut self, calls: &[Call], wait: Duration) -> Result<bool> {
        let Some(targets) = self.head_start.targets(calls) else { return Ok(true) };
        self.presence()?;
        let readiness = |name: &str, since_cut_off: Option<Duration>| {
            let may_not_know = since_cut_off.is_some_and(|time| time < TO_NOTICE);
            match self.workers.readiness(name, self.claim.token()) {
                Readiness::Ready if may_not_know => Readiness::Preparing,
                readiness => readiness,
            }
        };
        let is_over = self.head_start.is_over(&targets, readiness, &mut self.notices);
        if !is_over {
            self.wait.pause_at_most(wait)?;
        }
        Ok(is_over)
    }

    fn submit(&mut self, call: Call) -> Result<()> {
        // In an asynchronous run, some call is always open.
        if self.open.is_empty() || self.spooled >= MOST_SPOOLED {
            self.spool.reset();
            self.spooled = 0;
        }
        if !self.workers.has(&call.target) {
            self.checked = None;
        }
        // The whole value is there in any case, for a worker that has been restarted.
        let (shared, mut abridged) = (self.shared.key_of(&call, ModelTransfer::Whole)?, None);
        if let Some(model) = &call.model
            && let Some(held) = self.held_models.insert(call.target.clone(), model.hash.clone())
            && let transfer @ (ModelTransfer::Step | ModelTransfer::Nothing) =
                model.transfer_for(Some(&held))
        {
            abridged = Some((held.to_string(), self.shared.key_of(&call, transfer)?));
        }
        let (id, from) = (Id::new()?, self.claim.token());
        let message = PostedCall {
            id,
            from,
            function: call.function.into(),
            argument: call.argument.clone(),
            shared,
            model: call.model.as_ref().map(|model| model.hash.to_string()),
            abridged,
        };
        self.open.insert(id.to_string(), StoreCall { call, message, posted: None });
        self.wait = Wait::start();
        Ok(())
    }

    fn poll(&mut self, wait: Duration) -> Result<Option<Reply>> {
        if !self.open.is_empty() && self.are_all_absent(&|_| true) && self.wait.elapsed() > QUIET {
            let targets = self.open.values().map(|open| open.call.target.as_str()).collect();
            self.notices.say(self.last_presence().waiting_for(targets));
        }
        let mut reply = self.attempt(Self::next_reply)?.flatten();
        if reply.is_none() && !wait.is_zero() {
            self.wait.pause_at_most(wait)?;
            reply = self.attempt(Self::next_reply)?.flatten();
        }
        if reply.is_some() {
            (self.losses, self.full) = (0, None);
            self.notices.forget();
        }
        Ok(reply)
    }

    fn held_up_until(&self, _: &str) -> Option<Instant> {
        // A worker learns that the store is back no sooner than with its next try.
        self.troubled.map(|at| at + RENEWAL)
    }

    fn are_all_absent(&self, counts: &dyn Fn(&Call) -> bool) -> bool {
        self.checked.is_some()
            && self.troubled.is_none_or(|at| at.elapsed() > 2 * RENEWAL)
            && self
                .open
                .values()
                .all(|open| !counts(&open.call) || !self.workers.has(&open.call.target))
    }

    fn cancel(&mut self, unwanted: &dyn Fn(&Call) -> bool) -> Result<()> {
        let cancelled = self.open.extract_if(|_, open| unwanted(&open.call));
        cancelled.for_each(|(_, open)| self.head_start.on_cut_off(open.call.target));
        self.arrived.retain(|(key, _)| self.open.contains_key(key));
        self.checked = None;
        self.attempt(Self::synchronise).map(drop)
    }

    fn finish(&mut self, result: &Value, model: Option<Arc<SentModel>>) {
        if std::process::id() != self.process {
            return;
        }
        // Without a round there has been no time for workers to come.
        let to_appear = if self.head_start.is_first() { HEAD_START } else { Duration::ZERO };
        let wants = |this: &Self, name: &String| {
            this.workers.saves_model(name)
                && this.members.as_ref().is_none_or(|it| it.contains(name))
        };
        let (waits, notify) = ((to_appear, self.deadline), self.notify.clone());
        if let Err(error) = finish::deliver(self, wants, (result, model), waits, &notify)
            && redpoll_sys::interrupt::check().is_ok()
        {
            notify(&format!("the workers can't be given the final model: {error}"));
        }
        let terms =
            Terms { ttl: Some(Duration::from_secs(24 * 60 * 60)), vital: true, ..Terms::default() };
        let _ = self.spaces.run.put(ENDED, &Value::None, terms);
    }
}

impl Drop for StoreSession {
    fn drop(&mut self) {
        if std::process::id() == self.process && self.claim.check().is_ok() {
            let _ = self.spaces.clear();
        }
    }
}
