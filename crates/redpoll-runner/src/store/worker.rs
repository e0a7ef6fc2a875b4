//! The worker's side: it follows whichever coordinator is there, and executes its calls.

use std::time::{Duration, Instant};

use redpoll_store::{
    Address, Claim, Entry, Error as StoreError, Holder, Id, RENEWAL, Space, Terms,
};
use redpoll_sys::notice::Notify;
use redpoll_sys::wait::Wait;
use redpoll_sys::{interrupt, text};
use redpoll_tensor::{Value, record};
use redpoll_worker::child::{Code, StagedValue};
use redpoll_worker::{Executor, Fault, Outcome, RunInfo, Worker};

use super::messages::{ClaimDetails, PostedCall, PostedOpening};
use super::spaces::{self, COORDINATOR, ENDED, RunSpaces};
use crate::{Error, Result};

/// How often an idle worker looks for another coordinator.
const LOOK: Duration = Duration::from_millis(250);
/// How long a call may be missing before it counts as cancelled. One that was lost is back by then.
const GRACE: Duration = Duration::from_secs(2);
/// How long a coordinator's claim may be missing before its run counts as over. A claim that the
/// store has lost is renewed by then.
const LONGEST_ABSENCE: Duration = RENEWAL.saturating_mul(3);
/// The time between tries to put a reply into a full store.
const FULL_PAUSE: Duration = Duration::from_millis(500);

/// How long a worker that is turned away stays, so that the coordinator sees it and tells its own user.
const LAST_WORD: Duration = Duration::from_secs(1);

/// Has `worker` serve the hooks of `code` to the runs that use `store`.
pub fn serve_store(worker: &Worker, code: Code, store: &Address, log: Notify) -> Result<()> {
    if worker.audit.is_some() || worker.save_model.is_some() {
        return Err(Error::Invalid("audit and save_model need a fleet, not a store".into()));
    }
    let spaces = RunSpaces::at(store);
    let executor = Executor::start(worker, code, log.clone())?;
    let details = ClaimDetails::new(&executor.description().version, None).to_value();
    let claim = Claim::take(&spaces.workers, &worker.name, details, false).map_err(name_in_use)?;
    log(&format!("worker {} has joined at {}", text::line(&worker.name), spaces.address));
    let link = StoreLink { worker, spaces, claim, log };
    let (run, shared, loaded_for, looked, absent_since) = Default::default();
    StoreWorker { link, executor, run, shared, loaded_for, looked, absent_since }.serve()
}

fn name_in_use(error: StoreError) -> Error {
    match error {
        StoreError::KeyInUse { .. } => {
            Error::InUse(format!("the name {error}: give this worker another"))
        }
        other => other.into(),
    }
}

fn fetch(space: &Space, key: &str) -> Result<Option<Value>> {
    Ok(spaces::read_or_discard(space, key, |space| space.get(key))?.map(|(_, value)| value))
}

struct StoreWorker<'a> {
    link: StoreLink<'a>,
    executor: Executor,
    /// The token of the coordinator that it follows, and that coordinator's run.
    run: Option<(Id, RunInfo)>,
    /// The last call's shared value.
    shared: Option<(Id, StagedValue)>,
    /// The coordinator for which the program was last loaded.
    loaded_for: Option<Id>,
    looked: Option<Instant>,
    /// Since when the store has had no coordinator.
    absent_since: Option<Instant>,
}

/// The worker's requests to the store.
struct StoreLink<'a> {
    worker: &'a Worker,
    spaces: RunSpaces,
    claim: Claim,
    log: Notify,
}

enum StepOutcome {
    Idle,
    Worked,
    Done,
}

impl StoreLink<'_> {
    fn has_ended(&self) -> bool {
        let is_new = |ended: Entry| ended.written >= self.claim.since();
        self.worker.once
            && self.spaces.run.entry(ENDED).is_ok_and(|ended| ended.is_some_and(is_new))
    }

    /// Whether it is worth going on with the `setup` for this coordinator, whatever its deadlines.
    fn still_follows(&self, coordinator: Id) -> bool {
        let holder = Holder::of(&self.spaces.run, COORDINATOR);
        !self.has_ended() && !matches!(holder, Ok(Some(other)) if other.token != coordinator)
    }

    fn call(&self) -> Result<Option<PostedCall>> {
        Ok(fetch(&self.spaces.calls, &self.worker.name)?.map(record::from_value).transpose()?)
    }

    /// Whether `call` is still to be executed, and since when it has been `missing`.
    fn still_wants(&self, call: &PostedCall, missing: &mut Option<Instant>) -> bool {
        match self.call() {
            Ok(None) => missing.get_or_insert_with(Instant::now).elapsed() < GRACE,
            found => {
                *missing = None;
                self.claim.check().is_ok()
                    && !matches!(found, Ok(Some(other)) if other.id != call.id)
            }
        }
    }

    fn shared(&self, key: Id) -> Result<Option<Value>> {
        fetch(&self.spaces.shared, &key.to_string())
    }

    /// Puts the reply. A store that is away or full is waited for, since the work would be lost.
    fn reply(&self, call: &PostedCall, outcome: Outcome, version: &str) -> Result<()> {
        let (key, wait, mut missing) = (call.id.to_string(), Wait::start(), None);
        let (mut reply, mut terms) = (outcome.into_value(), Terms::default());
        let announce = |no_room_for| {
            let mut details = ClaimDetails::new(version, Some(call.from));
            details.no_room_for = no_room_for;
            self.claim.announce(details.to_value());
        };
        let mut was_full = false;
        while let Err(error) = self.spaces.replies.put(&key, &reply, terms) {
            interrupt::check()?;
            if error.is_full() {
                if !std::mem::replace(&mut was_full, true) {
                    (self.log)(&format!("the store is full: {error}; keeping the reply"));
                    announce(Some(call.id));
                }
                // Each try fills what room there is, which others need for their claims.
                interrupt::sleep(FULL_PAUSE)?;
            } else if !spaces::is_passing(&error) && !terms.vital {
                let cause = format!("its reply could not be sent: {error}");
                (self.log)(&cause);
                reply = Outcome::Raised(Fault::new("Error", &cause)).into_value();
                terms.vital = true;
            }
            if !self.still_wants(call, &mut missing) {
                break;
            }
            wait.pause()?;
        }
        if was_full {
            announce(None);
        }
        Ok(())
    }
}

impl StoreWorker<'_> {
    fn serve(mut self) -> Result<()> {
        let (mut wait, mut trouble) = (Wait::start(), None);
        loop {
            self.link.claim.check().map_err(name_in_use)?;
            match self.step() {
                Ok(StepOutcome::Done) => return Ok(()),
                Ok(StepOutcome::Worked) => (wait, trouble) = (Wait::start(), None),
                Ok(StepOutcome::Idle) => {
                    if trouble.take().is_some() {
                        (self.link.log)("the store works again");
                    }
                }
                Err(error @ (Error::Store(_) | Error::Data(_))) => {
                    interrupt::check()?;
                    let notice = format!("{error}; trying again");
                    if trouble.replace(notice.clone()).is_none_or(|last| last != notice) {
                        (self.link.log)(&notice);
                    }
                }
                Err(error) => return Err(error),
            }
            wait.pause()?;
        }
    }

    fn step(&mut self) -> Result<StepOutcome> {
        if self.looked.is_none_or(|at| at.elapsed() > LOOK) {
            if self.link.has_ended() {
                (self.link.log)("the run has ended");
                return Ok(StepOutcome::Done);
            }
            let has_prepared = self.follow()?;
            self.looked = Some(Instant::now());
            if has_prepared {
                return Ok(StepOutcome::Worked);
            }
        }
        let Some((coordinator, _)) = &self.run else { return Ok(StepOutcome::Idle) };
        let Some(call) = self.link.call()?.filter(|call| call.from == *coordinator) else {
            return Ok(StepOutcome::Idle);
        };
        // The coordinator removes a call before its reply, so the call is looked for once more.
        if self.link.spaces.replies.entry(&call.id.to_string())?.is_some()
            || self.link.call()?.is_none_or(|again| again.id != call.id)
        {
            return Ok(StepOutcome::Idle);
        }
        match self.execute(&call) {
            Ok(Some(outcome)) => {
                self.link.reply(&call, outcome, &self.executor.description().version)?
            }
            Ok(None) => return Ok(StepOutcome::Idle),
            // Trouble with the worker's own folder fails the call, and the worker serves on.
            Err(Error::Data(error)) => {
                let fault = Fault::new("Error", &self.executor.file_trouble(&error).ok_or(error)?);
                self.link.reply(
                    &call,
                    Outcome::Raised(fault),
                    &self.executor.description().version,
                )?;
            }
            Err(error) => return Err(error),
        }
        Ok(StepOutcome::Worked)
    }

    /// What came of `call`, unless it was called off or its shared value is not there yet.
    fn execute(&mut self, call: &PostedCall) -> Result<Option<Outcome>> {
        let Some((coordinator, run)) = &self.run else { return Ok(None) };
        self.shared.take_if(|(id, _)| *id != call.shared);
        let (_, shared) = match &mut self.shared {
            Some(shared) => shared,
            none => match self.link.shared(call.shared)? {
                Some(value) => {
                    none.insert((call.shared, StagedValue::new(&value, self.executor.files())?))
                }
                None => return Ok(None),
            },
        };
        let (link, mut missing) = (&self.link, None);
        let (PostedCall { function, argument, .. }, executor) = (call, &mut self.executor);
        let mut is_wanted = || link.still_wants(call, &mut missing);
        let outcome = executor.call_hook(run, function, argument, shared, &mut is_wanted)?;
        if outcome.is_none() {
            // The run waits until the app is prepared again, so that `setup` costs no call's time.
            let version = executor.description().version.clone();
            link.claim.announce(ClaimDetails::new(&version, None).to_value());
            let prepared = executor.prepare(run, &mut || link.still_follows(*coordinator));
            link.claim.announce(ClaimDetails::new(&version, Some(*coordinator)).to_value());
            prepared?;
        }
        Ok(outcome)
    }

    /// Prepares for the coordinator that is there, unless that is the one that it follows.
    fn follow(&mut self) -> Result<bool> {
        let link = &self.link;
        let Some(coordinator) = Holder::of(&link.spaces.run, COORDINATOR)? else {
            return self.on_no_coordinator().map(|()| false);
        };
        self.absent_since = None;
        let token = coordinator.token;
        // A claim that has not been renewed since this worker came may be what a killed run has left.
        if self.run.as_ref().is_some_and(|(followed, _)| *followed == token)
            || coordinator.entry.written < link.claim.since()
                && self.mismatch(&coordinator).is_some()
        {
            return Ok(false);
        }
        // The app's file may have changed, unless it was first loaded after this run began.
        let is_fresh = self
            .loaded_for
            .replace(token)
            .map_or(coordinator.since <= link.claim.since(), |last| last == token);
        if !is_fresh {
            match self.executor.reload().map_err(Error::from) {
                Err(error @ (Error::Start(_) | Error::Data(_))) => {
                    interrupt::check()?;
                    (link.log)(&format!("loading the app failed: {error}"));
                }
                other => other?,
            }
        }
        if let Some(why) = self.mismatch(&coordinator) {
            std::thread::sleep(LAST_WORD);
            return Err(Error::TurnedAway(why));
        }
        let Some(opening) =
            link.shared(token)?.map(record::from_value::<PostedOpening>).transpose()?
        else {
            return Ok(false);
        };
        let run = RunInfo {
            id: opening.run,
            coordinator: token.to_string(),
            version: self.executor.description().version.clone(),
            began: None,
            opening: opening.content,
        };
        let mut is_wanted = || link.still_follows(token);
        // If this fails it is tried again with each call, whose reply then gives the cause.
        match self.executor.prepare(&run, &mut is_wanted).map_err(Error::from) {
            Ok(None) => return Ok(false),
            Err(Error::Data(error)) => drop(self.executor.file_trouble(&error).ok_or(error)?),
            Err(Error::TurnedAway(why)) => {
                let mut details = ClaimDetails::new(&run.version, None);
                details.objection = Some(why.clone());
                link.claim.announce(details.to_value());
                std::thread::sleep(LAST_WORD);
                return Err(Error::TurnedAway(why));
            }
            other => drop(other?),
        }
        link.claim.announce(
            ClaimDetails::new(&self.executor.description().version, Some(token)).to_value(),
        );
        (link.log)("serving a run");
        self.run = Some((token, run));
        Ok(true)
    }

    /// Ends the app's process once its run is over, which frees its memory and its GPU.
    fn on_no_coordinator(&mut self) -> Result<()> {
        let is_over =
            self.absent_since.get_or_insert_with(Instant::now).elapsed() > LONGEST_ABSENCE;
        let Some((_, run)) = self.run.take_if(|_| is_over) else { return Ok(()) };
        self.shared = None;
        let details = ClaimDetails::new(&self.executor.description().version, None);
        self.link.claim.announce(details.to_value());
        self.executor.end(&run, None, &mut || true)?;
        self.executor.files().clear();
        Ok(())
    }

    fn mismatch(&self, coordinator: &Holder) -> Option<String> {
        ClaimDetails::new(&self.executor.description().version, None)
            .mismatch_with(&ClaimDetails::read(coordinator.details.clone()))
    }
}
