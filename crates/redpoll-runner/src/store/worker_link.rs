//! A worker's requests to its store. What it sends goes into its audit first.

use std::time::{Duration, Instant};

use redpoll_store::{Claim, Entry, Error as StoreError, Holder, Id, Space, Terms};
use redpoll_sys::interrupt;
use redpoll_sys::notice::Notify;
use redpoll_sys::wait::Wait;
use redpoll_tensor::codec::Encoded;
use redpoll_tensor::json::to_json;
use redpoll_tensor::{Value, record};
use redpoll_worker::audit::Audit;
use redpoll_worker::{Fault, Origin, Outcome, Worker};
use serde_json::{Value as Json, json};

use super::messages::{ClaimDetails, ORIGIN, PostedCall};
use super::spaces::{self, COORDINATOR, ENDED, RunSpaces};
use crate::{Error, Result};

/// How long a call may be missing before it counts as cancelled. One that was lost is back by then.
const GRACE: Duration = Duration::from_secs(2);
/// The time between tries to put a reply into a full store.
const FULL_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct StoreLink<'a> {
    pub(super) worker: &'a Worker,
    pub(super) spaces: RunSpaces,
    pub(super) claim: Claim,
    /// What the claim says.
    pub(super) details: ClaimDetails,
    pub(super) audit: Audit,
    pub(super) log: Notify,
}

pub(super) fn name_in_use(error: StoreError) -> Error {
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

/// A failed write to the audit ends the worker. It is not an `Error::Data`, since those are tried again.
fn audit_failed(error: redpoll_sys::Error) -> Error {
    Error::Invalid(error.to_string())
}

fn audit_claim(audit: &mut Audit, worker: &Worker, details: &Value) -> Result<()> {
    let line = || json!({"message": "claim", "worker": worker.name, "content": to_json(details)});
    audit.record(line).map_err(audit_failed)
}

impl<'a> StoreLink<'a> {
    /// Claims the worker's name, with these `details`.
    pub(super) fn open(
        worker: &'a Worker,
        spaces: RunSpaces,
        details: ClaimDetails,
        log: Notify,
    ) -> Result<Self> {
        let mut audit = Audit::open(worker)?;
        audit_claim(&mut audit, worker, &details.to_value())?;
        let claim = Claim::take(&spaces.workers, &worker.name, details.to_value(), false);
        Ok(Self { worker, claim: claim.map_err(name_in_use)?, spaces, details, audit, log })
    }

    /// Has the claim say what `change` makes of its details.
    pub(super) fn announce(&mut self, change: impl FnOnce(&mut ClaimDetails)) -> Result<()> {
        let before = self.details.to_value();
        change(&mut self.details);
        let after = self.details.to_value();
        if after != before {
            audit_claim(&mut self.audit, self.worker, &after)?;
            self.claim.announce(after);
        }
        Ok(())
    }

    pub(super) fn has_ended(&self) -> bool {
        let is_new = |ended: Entry| ended.written >= self.claim.since();
        self.worker.once
            && self.spaces.run.entry(ENDED).is_ok_and(|ended| ended.is_some_and(is_new))
    }

    /// Whether it is worth going on with the `setup` for this coordinator, whatever its deadlines.
    pub(super) fn still_follows(&self, coordinator: Id) -> bool {
        let holder = Holder::of(&self.spaces.run, COORDINATOR);
        !self.has_ended() && !matches!(holder, Ok(Some(other)) if other.token != coordinator)
    }

    pub(super) fn call(&self) -> Result<Option<PostedCall>> {
        Ok(fetch(&self.spaces.calls, &self.worker.name)?.map(record::from_value).transpose()?)
    }

    /// Whether `call` is still to be executed. `missing` tracks since when the store has lacked it.
    pub(super) fn still_wants(&self, call: &PostedCall, missing: &mut Option<Instant>) -> bool {
        match self.call() {
            Ok(None) => missing.get_or_insert_with(Instant::now).elapsed() < GRACE,
            found => {
                *missing = None;
                self.claim.check().is_ok()
                    && !matches!(found, Ok(Some(other)) if other.id != call.id)
            }
        }
    }

    pub(super) fn shared(&self, key: Id) -> Result<Option<Value>> {
        fetch(&self.spaces.shared, &key.to_string())
    }

    /// Records `outcome`, whose line is about `subject`, and gives the form in which it travels.
    fn audited(&mut self, subject: &Json, outcome: Outcome) -> Result<Value> {
        let (parts, failure) = match &outcome {
            Outcome::Returned(value) if self.audit.is_kept() => {
                (Encoded::new(value)?.into_parts(), None)
            }
            Outcome::Returned(_) => (Vec::new(), None),
            Outcome::Raised(fault) => (Vec::new(), Some((&*fault.kind, &*fault.detail))),
            Outcome::Crashed(how) => (Vec::new(), Some(("", &**how))),
        };
        self.audit.answer(subject.clone(), &parts, failure).map_err(audit_failed)?;
        Ok(outcome.into_value())
    }

    /// Puts the reply. A store that is away or full is waited for, since the work would be lost.
    pub(super) fn reply(
        &mut self,
        call: &PostedCall,
        mut subject: Json,
        outcome: Outcome,
        origin: Option<Origin>,
    ) -> Result<()> {
        let (key, wait, mut missing) = (call.id.to_string(), Wait::start(), None);
        if let Some(code) = origin.as_ref().and_then(|it| it.code.as_deref()) {
            subject["code"] = code.into();
        }
        let (mut reply, mut terms) = (self.audited(&subject, outcome)?, Terms::default());
        if let (Value::Dict(entries), Some(origin)) = (&mut reply, origin) {
            entries.insert(ORIGIN.into(), record::to_value(&origin));
        }
        while let Err(error) = self.spaces.replies.put(&key, &reply, terms) {
            interrupt::check()?;
            if error.is_full() {
                if self.details.no_room_for != Some(call.id) {
                    (self.log)(&format!("the store is full: {error}; keeping the reply"));
                    self.announce(|details| details.no_room_for = Some(call.id))?;
                }
                // Each try fills what room there is, which others need for their claims.
                interrupt::sleep(FULL_PAUSE)?;
            } else if !spaces::is_transient(&error) && !terms.vital {
                let cause = format!("its reply could not be sent: {error}");
                (self.log)(&cause);
                reply = self.audited(&subject, Outcome::Raised(Fault::new("Error", &cause)))?;
                terms.vital = true;
            }
            if !self.still_wants(call, &mut missing) {
                break;
            }
            wait.pause()?;
        }
        self.announce(|details| details.no_room_for = None)
    }
}
