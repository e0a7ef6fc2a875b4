//! The worker's side: it follows whichever coordinator is there, and executes its calls.

use std::time::{Duration, Instant};

use redpoll_store::{Address, Claim, Entry, Error as StoreError, Holder, Id, Space, Terms};
use redpoll_sys::notice::Notify;
use redpoll_sys::wait::Wait;
use redpoll_sys::{interrupt, text};
use redpoll_tensor::Value;

use super::board::{self, Badge, Board, COORDINATOR, ENDED, Opening, Order};
use crate::child::{Code, Parcel};
use crate::worker::Executor;
use crate::{Engagement, Error, Fault, Outcome, Result, Worker};

/// How often an idle worker looks for another coordinator.
const LOOK: Duration = Duration::from_millis(250);
/// How long a call may be missing before it counts as cancelled. One that was lost is back by then.
const GRACE: Duration = Duration::from_secs(2);
/// The time between tries to put a reply into a full store.
const FULL_PAUSE: Duration = Duration::from_millis(500);

impl Worker {
    /// Serves the functions of `code` to the runs that use `store`.
    #[doc(hidden)]
    pub fn serve_store(&self, code: Code, store: &Address, log: Notify) -> Result<()> {
        if self.audit.is_some() || self.save_model.is_some() {
            return Err(Error::Invalid("audit and save_model need a fleet, not a store".into()));
        }
        let board = Board::at(store);
        let executor = Executor::start(self, code, log.clone())?;
        let badge = Badge::new(executor.version(), None).to_value();
        let claim = Claim::take(&board.workers, &self.name, badge, false).map_err(name_in_use)?;
        log(&format!("worker {} has joined at {}", text::line(&self.name), board.address));
        let link = Link { worker: self, board, claim, log };
        Serving { link, executor, run: None, shared: None, loaded_for: None, looked: None }.serve()
    }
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
    Ok(board::read_or_discard(space, key, |space| space.get(key))?.map(|(_, value)| value))
}

struct Serving<'a> {
    link: Link<'a>,
    executor: Executor,
    /// The token of the coordinator that it follows, and what that has said.
    run: Option<(Id, Engagement)>,
    /// The last call's shared value.
    shared: Option<(Id, Parcel)>,
    /// The coordinator for which the program was last loaded.
    loaded_for: Option<Id>,
    looked: Option<Instant>,
}

struct Link<'a> {
    worker: &'a Worker,
    board: Board,
    claim: Claim,
    log: Notify,
}

enum Turn {
    Idle,
    Worked,
    Done,
}

impl Link<'_> {
    fn has_ended(&self) -> bool {
        let is_new = |ended: Entry| ended.written >= self.claim.since();
        self.worker.once && self.board.run.entry(ENDED).is_ok_and(|ended| ended.is_some_and(is_new))
    }

    /// Whether it is worth going on with the `setup` for this coordinator, whatever its deadlines.
    fn still_follows(&self, coordinator: Id) -> bool {
        let holder = Holder::of(&self.board.run, COORDINATOR);
        !self.has_ended() && !matches!(holder, Ok(Some(other)) if other.token != coordinator)
    }

    fn order(&self) -> Result<Option<Order>> {
        Ok(fetch(&self.board.calls, &self.worker.name)?.map(Order::from_value).transpose()?)
    }

    /// Whether `order` is still to be executed, and since when it has been `missing`.
    fn still_wants(&self, order: &Order, missing: &mut Option<Instant>) -> bool {
        match self.order() {
            Ok(None) => missing.get_or_insert_with(Instant::now).elapsed() < GRACE,
            found => {
                *missing = None;
                self.claim.check().is_ok()
                    && !matches!(found, Ok(Some(other)) if other.id != order.id)
            }
        }
    }

    fn shared(&self, key: Id) -> Result<Option<Value>> {
        fetch(&self.board.shared, &key.to_string())
    }

    /// Puts the reply. A store that is away or full is waited for, since the work would be lost.
    fn reply(&self, order: &Order, outcome: Outcome, version: &str) -> Result<()> {
        let (key, wait, mut missing) = (order.id.to_string(), Wait::start(), None);
        let (mut reply, mut terms) = (board::reply_to_value(outcome), Terms::default());
        let announce = |no_room_for| {
            let mut badge = Badge::new(version, Some(order.from));
            badge.no_room_for = no_room_for;
            self.claim.announce(badge.to_value());
        };
        let mut was_full = false;
        while let Err(error) = self.board.replies.put(&key, &reply, terms) {
            interrupt::check()?;
            if error.is_full() {
                if !std::mem::replace(&mut was_full, true) {
                    (self.log)(&format!("the store is full: {error}; keeping the reply"));
                    announce(Some(order.id));
                }
                // Each try fills what room there is, which others need for their claims.
                interrupt::sleep(FULL_PAUSE)?;
            } else if !board::is_passing(&error) && !terms.vital {
                let cause = format!("its reply could not be sent: {error}");
                (self.log)(&cause);
                reply = board::reply_to_value(Outcome::Raised(Fault::new("Error", &cause)));
                terms.vital = true;
            }
            if !self.still_wants(order, &mut missing) {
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

impl Serving<'_> {
    fn serve(mut self) -> Result<()> {
        let (mut wait, mut trouble) = (Wait::start(), None);
        loop {
            self.link.claim.check().map_err(name_in_use)?;
            match self.turn() {
                Ok(Turn::Done) => return Ok(()),
                Ok(Turn::Worked) => (wait, trouble) = (Wait::start(), None),
                Ok(Turn::Idle) => {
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

    fn turn(&mut self) -> Result<Turn> {
        if self.looked.is_none_or(|at| at.elapsed() > LOOK) {
            if self.link.has_ended() {
                (self.link.log)("the run has ended");
                return Ok(Turn::Done);
            }
            let has_prepared = self.follow()?;
            self.looked = Some(Instant::now());
            if has_prepared {
                return Ok(Turn::Worked);
            }
        }
        let Some((coordinator, _)) = &self.run else { return Ok(Turn::Idle) };
        let Some(order) = self.link.order()?.filter(|order| order.from == *coordinator) else {
            return Ok(Turn::Idle);
        };
        // The coordinator removes a call before its reply, so the call is looked for once more.
        if self.link.board.replies.entry(&order.id.to_string())?.is_some()
            || self.link.order()?.is_none_or(|again| again.id != order.id)
        {
            return Ok(Turn::Idle);
        }
        match self.execute(&order) {
            Ok(Some(outcome)) => self.link.reply(&order, outcome, self.executor.version())?,
            Ok(None) => return Ok(Turn::Idle),
            // Trouble with the worker's own folder fails the call, and the worker serves on.
            Err(Error::Data(error)) => {
                let fault = Fault::new("Error", &self.executor.file_trouble(&error).ok_or(error)?);
                self.link.reply(&order, Outcome::Raised(fault), self.executor.version())?;
            }
            Err(error) => return Err(error),
        }
        Ok(Turn::Worked)
    }

    /// What came of `order`, unless it was called off or its shared value is not there yet.
    fn execute(&mut self, order: &Order) -> Result<Option<Outcome>> {
        let Some((coordinator, run)) = &self.run else { return Ok(None) };
        self.shared.take_if(|(id, _)| *id != order.shared);
        let (_, shared) = match &mut self.shared {
            Some(shared) => shared,
            none => match self.link.shared(order.shared)? {
                Some(value) => none.insert((order.shared, self.executor.stage(&value)?)),
                None => return Ok(None),
            },
        };
        let (link, mut missing) = (&self.link, None);
        let prepare = |executor: &mut Executor| {
            executor.prepare(run, &mut || link.still_follows(*coordinator))
        };
        let mut is_wanted = || link.still_wants(order, &mut missing);
        let outcome = match prepare(&mut self.executor)? {
            Some(Outcome::Returned(_)) => {
                self.executor.call(&order.function, &order.argument, shared, &mut is_wanted)?
            }
            failed => failed,
        };
        if outcome.is_none() {
            (link.log)(&format!("{} was called off", text::line(&order.function)));
            // The run waits for this, so that it does not cost the next call's time.
            let version = self.executor.version().to_owned();
            link.claim.announce(Badge::new(&version, None).to_value());
            let prepared = prepare(&mut self.executor);
            link.claim.announce(Badge::new(&version, Some(*coordinator)).to_value());
            prepared?;
        }
        Ok(outcome)
    }

    /// Prepares for the coordinator that is there, unless that is the one that it follows.
    fn follow(&mut self) -> Result<bool> {
        let link = &self.link;
        let Some(coordinator) = Holder::of(&link.board.run, COORDINATOR)? else { return Ok(false) };
        let token = coordinator.token;
        // One that has been silent since this worker came may be what a killed run has left.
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
            match self.executor.reload() {
                Err(error @ (Error::Start(_) | Error::Data(_))) => {
                    interrupt::check()?;
                    (link.log)(&format!("loading the app failed: {error}"));
                }
                other => other?,
            }
        }
        if let Some(why) = self.mismatch(&coordinator) {
            // Long enough for the coordinator to see it, and tell its own user.
            std::thread::sleep(Duration::from_secs(1));
            return Err(Error::TurnedAway(why));
        }
        let Some(opening) = link.shared(token)?.map(Opening::from_value).transpose()? else {
            return Ok(false);
        };
        let run = Engagement {
            id: opening.run,
            coordinator: token.to_string(),
            version: self.executor.version().into(),
            began: None,
            opening: opening.content,
        };
        let mut is_wanted = || link.still_follows(token);
        // If this fails it is tried again with each call, whose reply then gives the cause.
        match self.executor.prepare(&run, &mut is_wanted) {
            Ok(None) => return Ok(false),
            Err(Error::Data(error)) => drop(self.executor.file_trouble(&error).ok_or(error)?),
            other => drop(other?),
        }
        link.claim.announce(Badge::new(self.executor.version(), Some(token)).to_value());
        (link.log)("serving a run");
        self.run = Some((token, run));
        Ok(true)
    }

    fn mismatch(&self, coordinator: &Holder) -> Option<String> {
        Badge::new(self.executor.version(), None)
            .mismatch_with(&Badge::from_value(coordinator.details.clone()))
    }
}
