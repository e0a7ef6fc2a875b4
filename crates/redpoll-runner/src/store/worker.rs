//! The worker's side: it follows whichever coordinator is there, and executes its calls.

use std::time::{Duration, Instant};

use redpoll_store::{Address, Holder, Id, RENEWAL};
use redpoll_sys::notice::Notify;
use redpoll_sys::wait::Wait;
use redpoll_sys::{interrupt, text};
use redpoll_tensor::checkpoint::Files;
use redpoll_tensor::{Value, record};
use redpoll_worker::apps::{Obstacle, RunHeader};
use redpoll_worker::child::StagedValue;
use redpoll_worker::client::details::hook_of;
use redpoll_worker::last_model::LastModel;
use redpoll_worker::{
    END, Error as WorkerError, Executor, Fault, Origin, Outcome, RunInfo, Worker, WorkerCode,
};
use serde_json::{Value as Json, json};

use super::messages::{ClaimDetails, PostedCall, PostedOpening};
use super::spaces::{COORDINATOR, RunSpaces};
use super::worker_link::{StoreLink, name_in_use};
use crate::{Error, Result};

/// How often an idle worker looks for another coordinator.
const LOOK: Duration = Duration::from_millis(250);
/// How long a coordinator's claim may be missing before its run counts as over. A claim that the
/// store has lost is renewed by then.
const LONGEST_ABSENCE: Duration = RENEWAL.saturating_mul(3);
/// How long a worker that is turned away stays, so that the coordinator sees it and tells its own user.
const LAST_WORD: Duration = Duration::from_secs(1);

/// Has `worker` serve the hooks of `code` to the runs that use `store`. A final model is saved through `files`.
pub fn serve_store(
    worker: &Worker,
    code: WorkerCode,
    files: Files,
    store: &Address,
    log: Notify,
) -> Result<()> {
    let executor = Executor::start(worker, code, files, log.clone())?;
    let mut details = ClaimDetails::new(&executor.version());
    (details.apps, details.saves_model) = (Some(executor.served()), worker.save_model.is_some());
    let link = StoreLink::open(worker, RunSpaces::at(store), details, log)?;
    (link.log)(&format!(
        "worker {} has joined at {}",
        text::line(&worker.name),
        link.spaces.address
    ));
    let (run, shared, loaded_for, offered_by, looked, absent_since, unsaved) = Default::default();
    StoreWorker {
        link,
        executor,
        run,
        shared,
        held: None,
        completed_from: None,
        loaded_for,
        offered_by,
        looked,
        absent_since,
        unsaved,
    }
    .serve()
}

struct StoreWorker<'a> {
    link: StoreLink<'a>,
    executor: Executor,
    /// The token of the coordinator that it follows, and that coordinator's run.
    run: Option<(Id, RunInfo)>,
    /// The last call's shared value.
    shared: Option<(Id, StagedValue)>,
    /// The last model that it was sent.
    held: Option<LastModel>,
    /// The hash of the model from which it has completed that shared value, if it has.
    completed_from: Option<String>,
    /// The coordinator for which the program was last loaded.
    loaded_for: Option<Id>,
    /// The last coordinator whose offer it has stored.
    offered_by: Option<Id>,
    looked: Option<Instant>,
    /// Since when the store has had no coordinator.
    absent_since: Option<Instant>,
    /// Why the last final model could not be saved, which is how `--once` then ends.
    unsaved: Option<WorkerError>,
}

enum StepOutcome {
    Idle,
    Worked,
    Done,
}

impl StoreWorker<'_> {
    fn serve(mut self) -> Result<()> {
        let (mut wait, mut trouble) = (Wait::start(), None);
        loop {
            self.link.claim.check().map_err(name_in_use)?;
            match self.step() {
                Ok(StepOutcome::Done) => return self.unsaved.map_or(Ok(()), |it| Err(it.into())),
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
        let (mut subject, coordinator) =
            (json!({"message": hook_of(&call.function)}), *coordinator);
        let outcome = match self.execute(&call, &mut subject) {
            Ok(Some(outcome)) => outcome,
            Ok(None) => return Ok(StepOutcome::Idle),
            // Trouble with the worker's own folder fails the call, and the worker serves on.
            Err(Error::Data(error)) => Outcome::Raised(Fault::new(
                "Error",
                &self.executor.file_trouble(&error).ok_or(error)?,
            )),
            Err(Error::TurnedAway(why)) => {
                // Its app may have been revoked. The call stays, and the next look says why it waits.
                (self.link.log)(&format!("the run's call is not answered: {why}"));
                (self.run, self.looked) = (None, None);
                self.link.announce(|it| _ = it.prepared_for.take_if(|id| *id == coordinator))?;
                return Ok(StepOutcome::Idle);
            }
            Err(error) => return Err(error),
        };
        let run = self.run.as_ref().filter(|_| call.function != END);
        let origin = run.and_then(|(_, run)| self.executor.origin(run));
        let origin =
            origin.map(|origin| Origin { held_model: self.completed_from.take(), ..origin });
        self.link.reply(&call, subject, outcome, origin).map(|()| StepOutcome::Worked)
    }

    /// What came of `call`, unless it was called off or its shared value is not there yet. What was asked
    /// is added to the `subject` of its line in the audit.
    fn execute(&mut self, call: &PostedCall, subject: &mut Json) -> Result<Option<Outcome>> {
        self.fetch_shared(call)?;
        let (Some((coordinator, run)), Some((_, shared))) = (&self.run, &self.shared) else {
            return Ok(None);
        };
        let (link, mut missing) = (&mut self.link, None);
        let (PostedCall { function, argument, .. }, executor) = (call, &mut self.executor);
        if link.audit.is_kept() {
            link.audit.add_request(subject, run, argument, Some(shared.value()?))?;
        }
        if function == END {
            self.unsaved = executor.save_model(run, shared).err();
            let failed =
                |_| Fault::new("Error", "the model can't be saved; the worker's log has more");
            return Ok(Some(self.unsaved.as_ref().map(failed).map_or(Ok(Value::None), Err).into()));
        }
        let mut is_wanted = || link.still_wants(call, &mut missing);
        let outcome = executor.call_hook(run, function, argument, shared, &mut is_wanted)?;
        if outcome.is_none() {
            // The run waits until the app is prepared again, so that `setup` costs no call's time.
            link.announce(|details| details.prepared_for = None)?;
            let prepared = executor.prepare(run, &mut || link.still_follows(*coordinator));
            link.announce(|details| details.prepared_for = Some(*coordinator))?;
            prepared?;
        }
        Ok(outcome)
    }

    /// Reads the shared value of `call` if the store has it: only its abridged form, if that will do.
    fn fetch_shared(&mut self, call: &PostedCall) -> Result<()> {
        if self.shared.as_ref().is_some_and(|(id, _)| *id == call.shared) {
            self.completed_from.clone_from(&call.model);
            return Ok(());
        }
        (self.shared, self.completed_from) = (None, None);
        let (files, mut staged) = (self.executor.files(), None);
        if let (Some(held), Some((base, key)), Some(hash)) =
            (&self.held, &call.abridged, &call.model)
            && held.hash == *base
            && let Some(abridged) = self.link.shared(*key)?
        {
            staged = held.complete(abridged, hash, files)?;
            self.completed_from = staged.is_some().then(|| base.clone());
        }
        // Dropping the old model first lets the pool reuse its file.
        self.held.take_if(|_| call.model.is_some());
        if staged.is_none() {
            staged = self
                .link
                .shared(call.shared)?
                .map(|it| StagedValue::new(&it, files))
                .transpose()?;
        }
        if let Some((hash, staged)) = call.model.clone().zip(staged.as_ref()) {
            self.held = Some(LastModel::new(hash, staged)?);
        }
        self.shared = staged.map(|staged| (call.shared, staged));
        Ok(())
    }

    /// Has the claim say which apps the worker can serve now.
    fn announce_apps(&mut self) -> Result<()> {
        let (version, apps) = (self.executor.version(), self.executor.served());
        let before = self.link.details.apps.as_ref().map_or(0, |it| it.waiting);
        // The run's offer may have been removed, or there may now be room for it.
        let takes_it_again = apps.waiting < before;
        self.offered_by.take_if(|_| takes_it_again);
        self.link.announce(|details| {
            (details.version, details.apps) = (version, Some(apps));
            if takes_it_again {
                (details.objection, details.objects_to) = (None, None);
            }
        })
    }

    /// Prepares for the coordinator that is there, unless the worker already follows it. Gives whether it has
    /// prepared.
    fn follow(&mut self) -> Result<bool> {
        self.executor.unload_revoked();
        self.announce_apps()?;
        let Some(coordinator) = Holder::of(&self.link.spaces.run, COORDINATOR)? else {
            return self.on_no_coordinator().map(|()| false);
        };
        self.absent_since = None;
        let (token, theirs) = (coordinator.token, ClaimDetails::read(coordinator.details.clone()));
        // A claim that has not been renewed since this worker came may be what a killed run has left.
        let may_be_dead = coordinator.entry.written < self.link.claim.since();
        if self.run.as_ref().is_some_and(|(followed, _)| *followed == token)
            || self.link.details.objects_to == Some(token)
            || may_be_dead && self.link.details.mismatch_with(&theirs).is_some()
        {
            return Ok(false);
        }
        self.reload_for(&coordinator)?;
        let mismatch = self.link.details.mismatch_with(&theirs);
        if let Some(obstacle @ (Obstacle::Code(_) | Obstacle::Terms(_))) = mismatch {
            return self.object_to(token, &theirs.run_header(), obstacle);
        }
        let Some(opening) = self.link.shared(token)? else { return Ok(false) };
        let PostedOpening { run: id, content: opening } = record::from_value(opening)?;
        let (coordinator, header) = (token.to_string(), theirs.run_header());
        let run = RunInfo { id, coordinator, header, began: None, opening };
        if mismatch.is_some() {
            return self.take_offer(token, &run, theirs.offer);
        }
        let mut subject = json!({"message": "begin"});
        self.link.audit.add_request(&mut subject, &run, &Value::None, None)?;
        let mut is_wanted = || self.link.still_follows(token);
        // If this fails it is tried again with each call, whose reply then gives the cause.
        match self.executor.prepare(&run, &mut is_wanted) {
            Ok(None) | Err(WorkerError::Unapproved(_)) => return Ok(false),
            Err(WorkerError::Data(error)) => drop(self.executor.file_trouble(&error).ok_or(error)?),
            Err(WorkerError::TurnedAway(why)) => {
                self.announce_apps()?;
                let obstacle = self.link.details.mismatch_with(&theirs);
                return self.object_to(
                    token,
                    &run.header,
                    obstacle.unwrap_or(Obstacle::Terms(why)),
                );
            }
            other => drop(other?),
        }
        self.link.audit.record(|| subject)?;
        self.announce_apps()?;
        self.link.announce(|it| {
            (it.prepared_for, it.objection, it.objects_to) = (Some(token), None, None)
        })?;
        (self.link.log)("serving a run");
        // If the app is removed from now on, its offer is needed again.
        (self.run, self.offered_by) = (Some((token, run)), None);
        Ok(true)
    }

    /// Loads the worker's own apps again, unless they were first loaded after this run began.
    fn reload_for(&mut self, coordinator: &Holder) -> Result<()> {
        let last = self.loaded_for.replace(coordinator.token);
        if last.map_or(coordinator.since <= self.link.claim.since(), |it| it == coordinator.token) {
            return Ok(());
        }
        match self.executor.reload().map_err(Error::from) {
            Err(error @ (Error::Start(_) | Error::Data(_))) => {
                interrupt::check()?;
                (self.link.log)(&format!("loading the app failed: {error}"));
            }
            other => other?,
        }
        self.announce_apps()
    }

    /// Stores the shipped app under the key `offer`, once for each coordinator.
    fn take_offer(&mut self, token: Id, run: &RunInfo, offer: Option<Id>) -> Result<bool> {
        let offer = offer.filter(|_| self.offered_by != Some(token));
        let Some(offer) = offer.map(|key| self.link.shared(key)).transpose()?.flatten() else {
            return Ok(false);
        };
        let mut subject = json!({"message": "offer"});
        self.link.audit.add_request(&mut subject, run, &Value::None, None)?;
        self.link.audit.record(|| subject)?;
        let why = match self.executor.take_offer(run, offer) {
            Err(WorkerError::TurnedAway(why)) => why,
            Err(WorkerError::Data(error)) => self.executor.file_trouble(&error).ok_or(error)?,
            other => return Ok(other.map(|()| self.offered_by = Some(token)).map(|()| false)?),
        };
        self.object_to(token, &run.header, Obstacle::Code(why))
    }

    /// Tells the coordinator with `token` why the worker won't serve it. Fails unless the worker is to
    /// wait for the next run.
    fn object_to(&mut self, token: Id, run: &RunHeader, obstacle: Obstacle) -> Result<bool> {
        let (error, is_code) =
            (Error::TurnedAway(obstacle.to_string()), matches!(obstacle, Obstacle::Code(_)));
        self.link.announce(|details| {
            (details.objection, details.objects_to) = (Some(obstacle.to_string()), Some(token));
            (details.objects_to_code, details.prepared_for) = (is_code, None);
        })?;
        if self.executor.served().waits_after(run) {
            (self.link.log)(&error.to_string());
            return Ok(false);
        }
        std::thread::sleep(LAST_WORD);
        Err(error)
    }

    /// Ends the app's process once its run is over, which frees its memory and its GPU.
    fn on_no_coordinator(&mut self) -> Result<()> {
        let is_over =
            self.absent_since.get_or_insert_with(Instant::now).elapsed() > LONGEST_ABSENCE;
        let Some((_, run)) = self.run.take_if(|_| is_over) else { return Ok(()) };
        (self.shared, self.held) = (None, None);
        self.link.announce(|details| details.prepared_for = None)?;
        self.executor.end(&run, None, &mut || true)?;
        self.executor.files().clear();
        Ok(())
    }
}
