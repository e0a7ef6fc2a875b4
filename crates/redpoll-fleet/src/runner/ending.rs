//! Tells the workers that a run has ended, and hands the final model to those who save it.

use std::collections::HashSet;
use std::time::Instant;

use redpoll_runner::{Outcome, Result};
use redpoll_sys::interrupt::{self, TICK};
use redpoll_sys::process::lock;
use redpoll_sys::text;
use redpoll_tensor::Value;

use super::errand::{Answer, Errand, Roster};
use super::lookout::HEAD_START;
use super::session::{Answered, Coordinator};
use crate::link::Body;
use crate::wire::hook::Step;

impl Coordinator {
    /// A member that is away gets the time to come back. One that is busy, or slow, is waited for
    /// only if the end matters to it, and up to the deadline.
    pub(super) fn end(&mut self, model: &Value) -> Result<()> {
        if !self.is_own_process() {
            return Ok(());
        }
        let (office, model, start) = (self.office.clone(), Body::of(model)?, Instant::now());
        let mut missing = match &*lock(&office.roster) {
            Roster::Of(names) => names.clone(),
            _ => HashSet::new(),
        };
        // Without a round there has been no time for workers to come.
        let awaits_anyone = missing.is_empty() && self.head_start.is_first();
        let (mut told, mut keen, mut looked) = (HashSet::new(), HashSet::new(), None);
        self.open.clear();
        self.look()?;
        loop {
            let view = office.view.borrow();
            let is_new = looked.replace(view.taken) != Some(view.taken);
            for (name, seen) in view.workers.iter().filter(|(_, seen)| is_new && seen.fits) {
                let is_member = office.expects(name);
                if (is_member || office.hook.alone) && told.insert(name.clone()) {
                    let mut errand = Errand::new(&office, name, Step::End);
                    if is_member && seen.profile.saves_model {
                        errand.shared = model.clone();
                    }
                    if is_member && seen.profile.saves_model || seen.profile.once {
                        keen.insert(name.clone());
                    }
                    self.send(errand, None);
                }
            }
            let is_over = match start.elapsed().checked_sub(HEAD_START) {
                None => self.open.is_empty() && missing.is_empty() && !awaits_anyone,
                Some(late) => {
                    let mut targets = self.open.values().map(|(sent, _)| &sent.target);
                    self.patience.is_some_and(|patience| late > patience)
                        || !targets.any(|name| keen.contains(name) && view.has(name))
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
            if let Some(Answered { sent, answer, .. }) = self.next_answer(TICK)? {
                missing.remove(&sent.target);
                if let Answer::Failed(Outcome::Raised(fault)) = answer {
                    let name = text::line(&sent.target);
                    self.notices
                        .say(format!("worker {name} has not kept the final model: {fault}"));
                }
            }
            interrupt::check()?;
        }
        let mut missing: Vec<_> = missing
            .into_iter()
            .filter(|name| keen.contains(name) || !told.contains(name))
            .collect();
        missing.sort_unstable();
        if !missing.is_empty() {
            self.notices.say(format!(
                "{} did not hear the end this time; a worker that lacks the final model gets it when the run is started again",
                text::some_of(&missing)
            ));
        }
        Ok(())
    }
}
