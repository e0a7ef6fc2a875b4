//! Answers a run's calls, within the site's policy and privacy terms, and hears its end.

use std::time::Instant;

use redpoll_sys::text;
use redpoll_tensor::Value;

use super::prepare::ancestors_of;
use super::state::Executor;
use crate::apps::Obstacle;
use crate::child::{IsWanted, StagedValue};
use crate::client::details::{MASK, OPEN, TRAIN, hook_of};
use crate::client::messages::ClientInput;
use crate::client::state;
use crate::guard::{Admission, GuardError};
use crate::served_runs::ServedRun;
use crate::service::{EXPORT, INVOKE};
use crate::stages::{HookCall, compress};
use crate::{CHECK, END, Fault, Origin, Outcome, Result, RunInfo};

// After a revocation, a call normally waits for a new approval. If one of the worker's other apps can serve
// the run instead, nothing would end that wait, so the call is refused with one of these reasons.
const REVOKED: &str = "it has revoked the app that was to answer this call";
const MADE_BY_A_REVOKED_APP: &str = "it has revoked the app that made its reply to this round: give a secure run --abandon-round, and another a new version";

impl Executor {
    /// Answers a call of `run`: by one of the app's hooks, whose answer passes through the stages, the
    /// policy and the guard, or by the guard alone.
    pub fn call_hook(
        &mut self,
        run: &RunInfo,
        function: &str,
        argument: &Value,
        shared: &StagedValue,
        is_wanted: IsWanted<'_>,
    ) -> Result<Option<Outcome>> {
        self.last_code = None;
        if [INVOKE, END, EXPORT].contains(&function) {
            // A run must not get at functions, or at modules, by way of a hook's name.
            return Ok(Some(Outcome::Raised(Fault::new("Error", "that is no hook"))));
        }
        let (hook, value) = (text::line(hook_of(function)), shared.value()?);
        if [MASK, OPEN].contains(&function) {
            // `mask` and `open` reach no app, but they send what an app has made, so that app must still be
            // approved.
            if let Err(unapproved @ Obstacle::Unapproved(_)) = self.apps.choose(run)? {
                return Err(unapproved.into());
            } else if self.was_last_served_by_a_revoked_app(run)? {
                return self.refuse(&hook, MADE_BY_A_REVOKED_APP);
            }
            let answer =
                if function == MASK { self.guard.mask(value) } else { self.guard.open(value) };
            return self.outcome_of(&hook, answer).map(Some);
        }
        let index = self.begin_preparing(run)?;
        let allowed = self.policy.check_config(&run.opening);
        if let Err(refusal) = allowed.and_then(|()| self.policy.check_call(function, value)) {
            return self.outcome_of(&hook, Err(GuardError::Refused(refusal))).map(Some);
        }
        if function == CHECK {
            return self.check(index, run, shared, is_wanted);
        }
        self.inherit_state(run, argument)?;
        let call =
            match self.guard.admit((run, self.folder.state_of(&run.id)), function, argument, value)
            {
                Ok(Admission::Admitted(call)) => call,
                Ok(Admission::Answered(_)) if self.was_last_served_by_a_revoked_app(run)? => {
                    return self.refuse(&hook, MADE_BY_A_REVOKED_APP);
                }
                Ok(Admission::Answered(answer)) => {
                    return Ok(Some(self.compress(run, argument, value, answer)));
                }
                Err(error) => return self.outcome_of(&hook, Err(error)).map(Some),
            };
        match self.finish_preparing(index, run, is_wanted)? {
            Some(Outcome::Returned(_)) => {}
            Some(failed) if call.hides_failures() => {
                let released = self.guard.release(*call, failed);
                return self.outcome_of(&hook, released.map(|it| it.answer)).map(Some);
            }
            unprepared => return Ok(unprepared),
        }
        // The loading and `setup` may have taken long, and the app may have been revoked meanwhile.
        let is_shipped = self.apps.all[index].is_shipped();
        if self.admit(run)? != index {
            return self.refuse(&hook, REVOKED);
        }
        self.record_serving(index, run)?;
        if hook == TRAIN
            && let Err(error) = self.count_training(run)
        {
            return self.outcome_of(&hook, Err(error)).map(Some);
        }
        let (start, copy) = (Instant::now(), &mut self.apps.all[index].copies.current);
        self.last_code.clone_from(&copy.identity.digest);
        let Some(outcome) = copy.app.call(
            &self.worker.name,
            function,
            call.argument.clone(),
            Some(shared),
            is_wanted,
        )?
        else {
            (self.log)(&format!("{hook} was called off"));
            return self.begin_preparing(run).map(|_| None);
        };
        if let Outcome::Returned(_) = outcome {
            (self.log)(&format!("{hook} took {:.2} s", start.elapsed().as_secs_f64()));
        }
        let outcome = self.policy.limit(self.stages.limit(value, outcome), call.must_keep_layout());
        let released = self.guard.release(*call, outcome);
        let is_abandoned = !released.as_ref().is_ok_and(|it| !it.is_in_place_of_a_failure);
        if is_abandoned && self.guard.counts_steps() && hook == TRAIN {
            // The app's memory may hold private steps that were never charged to the ledger.
            self.apps.all[index].copies.current.app.stop();
        }
        let outcome = match self.outcome_of(&hook, released.map(|it| it.answer))? {
            Outcome::Returned(answer) => self.compress(run, argument, value, answer),
            failed => failed,
        };
        // If the app's process is gone, the next one starts now, and not in the next call's time. If the
        // app has been revoked during the call, its reply stays here.
        if self.begin_preparing(run)? != index && is_shipped {
            return self.refuse(&hook, REVOKED);
        }
        Ok(Some(outcome))
    }

    /// Passes an `answer` that the guard has released through the last stage.
    fn compress(&self, run: &RunInfo, argument: &Value, shared: &Value, answer: Value) -> Outcome {
        let (client, state_dir) = (&self.worker.name, &self.folder.state_of(&run.id));
        let call = HookCall { client, argument, shared, state_dir };
        self.redaction.apply("compression", compress(&call, Outcome::Returned(answer)))
    }

    fn was_last_served_by_a_revoked_app(&self, run: &RunInfo) -> Result<bool> {
        if self.worker.apps.is_none() {
            return Ok(false);
        }
        let last = ServedRun::of(&self.folder.dir, &run.id)?.served_with.pop();
        Ok(last.is_some_and(|(_, it)| it.is_shipped && !self.apps.may_run(&it.app)))
    }

    fn refuse(&self, hook: &str, why: &str) -> Result<Option<Outcome>> {
        self.outcome_of(hook, Err(GuardError::Refused(Fault::refusal(why)))).map(Some)
    }

    /// What `run` is told of the answer that `call_hook` has last given, if it asks.
    pub fn origin(&self, run: &RunInfo) -> Option<Origin> {
        let origin = Origin {
            code: self.last_code.clone(),
            is_audited: self.worker.audit.is_some(),
            held_model: None,
        };
        run.header.wants_origin.then_some(origin)
    }

    /// Answers whether the app at `index` gets through `setup`, and whether it could still train.
    fn check(
        &mut self,
        index: usize,
        run: &RunInfo,
        shared: &StagedValue,
        is_wanted: IsWanted<'_>,
    ) -> Result<Option<Outcome>> {
        if let Err(error) = self.record_with_a_training_left(run) {
            return self.outcome_of(CHECK, Err(error)).map(Some);
        }
        match self.finish_preparing(index, run, is_wanted)? {
            Some(Outcome::Returned(_)) => {}
            unprepared => return Ok(unprepared),
        }
        let copy = &mut self.apps.all[index].copies.current;
        self.last_code.clone_from(&copy.identity.digest);
        let outcome =
            copy.app.call(&self.worker.name, CHECK, Value::None, Some(shared), is_wanted)?;
        // Whatever the app's process says here has passed no stage and no guard.
        let is_ready = |outcome| match outcome {
            Outcome::Returned(_) => Outcome::Returned(Value::None),
            failed => failed,
        };
        Ok(self.redact(CHECK, outcome.map(is_ready)))
    }

    /// For a fork, brings over the state that the call with this `argument` goes on from.
    fn inherit_state(&self, run: &RunInfo, argument: &Value) -> Result<()> {
        if run.header.forked_from.is_empty() {
            return Ok(());
        }
        let Some(save) = ClientInput::from_value(argument.clone())?.accepted else { return Ok(()) };
        let earlier = ancestors_of(run).map(|id| self.folder.state_of(id));
        Ok(state::inherit(&self.folder.state_of(&run.id), earlier, &self.worker.name, &save)?)
    }

    /// The record of `run`, unless `--max-rounds` allows no more training for it.
    fn record_with_a_training_left(&self, run: &RunInfo) -> Result<ServedRun, GuardError> {
        let served = ServedRun::of(&self.folder.dir, &run.id)?;
        match self.policy.max_rounds.filter(|most| served.trainings >= *most) {
            Some(most) => Err(GuardError::Refused(Fault::refusal(&format!(
                "it has trained for this run as often as its --max-rounds {most} allows"
            )))),
            None => Ok(served),
        }
    }

    /// Counts a `train` against `--max-rounds`, before its hook is called. One that a run makes again
    /// counts again, since the run could otherwise ask for round 1 without end.
    fn count_training(&self, run: &RunInfo) -> Result<(), GuardError> {
        if self.policy.max_rounds.is_some() {
            let mut served = self.record_with_a_training_left(run)?;
            served.trainings += 1;
            served.save(&self.folder.dir)?;
        }
        Ok(())
    }

    /// As much of the guard's `result` for `what` as may leave the device.
    fn outcome_of(&self, what: &str, result: Result<Value, GuardError>) -> Result<Outcome> {
        match result {
            Ok(answer) => Ok(Outcome::Returned(answer)),
            Err(GuardError::Refused(fault)) => {
                (self.log)(&format!("{what}: {fault}"));
                Ok(Outcome::Raised(Fault::new(fault.kind, &fault.detail)))
            }
            Err(GuardError::Failed(outcome)) => Ok(self.redaction.apply(what, outcome)),
            Err(GuardError::Files(error)) => Err(error.into()),
        }
    }

    /// Frees what `run` has held. Its final model is `shared`, if the worker has been sent it.
    pub fn end(
        &mut self,
        run: &RunInfo,
        shared: Option<&StagedValue>,
        is_wanted: IsWanted<'_>,
    ) -> Result<()> {
        // A worker that is not in the run has heard no opening.
        if self.passes_calls_on && run.opening != Value::None {
            let index = self.begin_preparing(run)?;
            if let Some(Outcome::Returned(_)) = self.finish_preparing(index, run, is_wanted)? {
                let app = &mut self.apps.all[index].copies.current.app;
                let outcome = app.call("", END, Value::None, shared, is_wanted)?;
                self.redact("ending the run", outcome);
            }
        }
        self.apps.all.iter_mut().for_each(|app| app.copies.end(&run.coordinator));
        self.apps.unload_shipped(run);
        Ok(())
    }
}
