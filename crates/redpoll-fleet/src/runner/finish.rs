//! Tells the workers that a run has ended, and hands the final model to those who save it.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use redpoll_runner::{Result, missed_the_end};
use redpoll_sys::interrupt::{self, TICK};
use redpoll_sys::process::lock;
use redpoll_sys::text;
use redpoll_tensor::Value;
use redpoll_worker::Outcome;
use redpoll_worker::sent_model::SentModel;

use super::pending_call::PendingCall;
use super::raw_reply::RawReply;
use super::session::{EndedCall, FleetSession};
use super::shared::ExpectedWorkers;
use super::shared_body::SharedBody;
use super::view::HEAD_START;
use crate::wire::SILENCE;
use crate::wire::hook::Step;

impl FleetSession {
    /// Tells each worker that the run has ended. A member that is away gets time to come back. One that is busy
    /// or slow is waited for only if it saves the model or has `--once`, and only up to the deadline. Its
    /// connection may drop meanwhile, for up to [`SILENCE`] at a time.
    pub(super) fn end(&mut self, result: &Value, model: Option<Arc<SentModel>>) -> Result<()> {
        if !self.is_own_process() {
            return Ok(());
        }
        let (run, model, start) =
            (self.run.clone(), SharedBody::new(result, model)?, Instant::now());
        let mut missing = match &*lock(&run.roster) {
            ExpectedWorkers::Of(names) => names.clone(),
            _ => HashSet::new(),
        };
        // Without a round there has been no time for workers to come.
        let awaits_anyone = missing.is_empty() && self.head_start.is_first();
        let (mut told, mut looked) = (HashSet::new(), None);
        // The workers that save the model or have `--once`, and when each was last seen.
        let mut wanting = HashMap::new();
        run.has_ended.store(true, Ordering::Relaxed);
        self.open.clear();
        self.look()?;
        loop {
            let view = run.view.borrow();
            let is_new = looked.replace(view.taken) != Some(view.taken);
            for (name, seen) in view.workers.iter().filter(|(_, seen)| is_new && seen.fits()) {
                let is_member = run.expects(name);
                if (is_member || run.hook.alone) && told.insert(name.clone()) {
                    let mut pending = PendingCall::new(&run, name, Step::End);
                    if is_member && seen.profile.saves_model {
                        pending.shared = Some(model.clone());
                    }
                    if is_member && seen.profile.saves_model || seen.profile.once {
                        wanting.insert(name.clone(), Instant::now());
                    }
                    self.send(pending, None);
                }
            }
            for (handle, _) in self.open.values() {
                let is_there = view.has(&handle.target) || handle.leased_since().is_some();
                if let Some(last_there) = wanting.get_mut(&handle.target).filter(|_| is_there) {
                    *last_there = Instant::now();
                }
            }
            let is_over = match start.elapsed().checked_sub(HEAD_START) {
                None => self.open.is_empty() && missing.is_empty() && !awaits_anyone,
                Some(late) => {
                    let mut targets = self.open.values().map(|(handle, _)| &handle.target);
                    self.deadline.is_some_and(|deadline| late > deadline)
                        || !targets
                            .any(|name| wanting.get(name).is_some_and(|at| at.elapsed() < SILENCE))
                }
            };
            drop(view);
            if is_over {
                break;
            }
            if start.elapsed() > HEAD_START {
                self.notices.say("waiting for workers to take the final model".into());
            }
            self.keep_looking();
            if let Some(EndedCall { handle, answer, .. }) = self.next_answer(TICK)? {
                missing.remove(&handle.target);
                if let RawReply::Failed(Outcome::Raised(fault), _) = answer {
                    let name = text::line(&handle.target);
                    self.notices
                        .say(format!("worker {name} has not kept the final model: {fault}"));
                }
            }
            interrupt::check()?;
        }
        let mut missing: Vec<_> = missing
            .into_iter()
            .filter(|name| wanting.contains_key(name) || !told.contains(name))
            .collect();
        missing.sort_unstable();
        if !missing.is_empty() {
            self.notices.say(missed_the_end(&missing));
        }
        Ok(())
    }
}
