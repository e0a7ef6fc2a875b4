//! The requests of a run.

use std::time::Instant;

use redpoll_runner::Error as RunnerError;
use redpoll_tensor::Value;
use redpoll_tensor::codec::decode;
use redpoll_worker::child::StagedValue;
use redpoll_worker::client::messages::RoundInput;
use redpoll_worker::{CallError, Outcome, RunInfo};

use super::final_model;
use super::session::{LeaseSession, RequestResult, done};
use crate::body::Body;
use crate::checks::duration;
use crate::runtime::wait;
use crate::wire::hook::Step;
use crate::wire::{Frame, Hook};
use crate::{Error, Result};

/// The part of a request that is kept in memory: the run's config, and little else.
const MAX_PREAMBLE: u64 = 1 << 30;

impl LeaseSession<'_, '_> {
    pub(super) fn hook(&mut self, hook: Hook, first: &Frame) -> RequestResult {
        self.check_size("the model takes", first)?;
        if hook.preamble > first.size.min(MAX_PREAMBLE) {
            return Err(Error::Invalid("a run's config takes at most 1 GiB".into()));
        }
        let (runtime, files) = (&self.state.runtime, self.state.executor.files());
        let body = self.link.inbox.split(first, hook.preamble as usize, files);
        let Some((preamble, shared)) = wait(runtime, body)? else { return Ok(None) };
        let mut preamble = decode(&preamble.into())?;
        let shared = (first.size > hook.preamble).then(|| StagedValue::of_parts(&[shared], files));
        let shared = shared.transpose()?;
        if let Some(shared) = shared.as_ref().filter(|_| self.state.audit.is_kept()) {
            self.subject["round"] = shared.value()?.clone().take::<Option<u64>>("round")?.into();
            if let Some(query) = RoundInput::details_in(shared.value()?).query {
                self.subject["query"] = query.into();
            }
        }
        let age = duration(Some(hook.age))?;
        let run = RunInfo {
            id: hook.run.clone(),
            coordinator: hook.coordinator.clone(),
            version: hook.version.clone(),
            began: age.and_then(|age| Instant::now().checked_sub(age)),
            opening: preamble.take("opening")?,
        };
        let answer = self.step(&hook, &run, &preamble.take("argument")?, shared);
        if hook.step() == Step::End {
            self.state.executor.files().clear();
        }
        match &answer {
            Err(error @ Error::Runner(RunnerError::TurnedAway(why))) => {
                // No other run will come to that manager.
                if hook.alone {
                    self.state.stop = Some(Err(RunnerError::TurnedAway(why.clone()).into()));
                } else {
                    self.state.notices.say(error.to_string());
                }
            }
            Ok(_) if hook.step() == Step::Begin => self.state.notices.say("serving a run".into()),
            _ => {}
        }
        answer
    }

    /// `error`, with no more of the worker's own files in it than may leave the device.
    pub(super) fn without_paths(&self, error: Error) -> Error {
        let Error::Data(cause) = &error else { return error };
        self.state.executor.file_trouble(cause).map_or(error, Error::Other)
    }

    fn step(
        &mut self,
        hook: &Hook,
        run: &RunInfo,
        argument: &Value,
        shared: Option<StagedValue>,
    ) -> RequestResult {
        let (executor, inbox) = (&mut self.state.executor, &mut self.link.inbox);
        let mut is_wanted = || inbox.is_quiet();
        let nothing = |()| Some(Outcome::Returned(Value::None));
        let outcome = match (hook.step(), &shared) {
            (Step::Check, _) => executor.admit(run).map(nothing)?,
            (Step::Begin, _) => executor.begin_preparing(run).map(nothing)?,
            (Step::Prepare, _) => executor.prepare(run, &mut is_wanted)?,
            (Step::Call, None) => return Err(Error::garbled("a call has no model")),
            (Step::Call, Some(shared)) => {
                executor.call_hook(run, &hook.function, argument, shared, &mut is_wanted)?
            }
            (Step::End, _) => {
                executor.end(run, shared.as_ref(), &mut is_wanted)?;
                self.end(run, shared).map(nothing)?
            }
        };
        match outcome {
            None => Ok(None),
            Some(Outcome::Returned(value)) => done(Body::of(&value)?),
            Some(Outcome::Crashed(how)) => Err(CallError::Crashed(how).into()),
            Some(Outcome::Raised(fault)) => Err(CallError::from(fault).into()),
        }
    }

    fn end(&mut self, run: &RunInfo, result: Option<StagedValue>) -> Result<()> {
        let state = &mut *self.state;
        state.notices.forget();
        (state.log)("the run has ended");
        let mut saved = Ok(());
        if let Some((path, result)) = state.worker.save_model.as_ref().zip(result) {
            let (dir, files) = (&state.worker.dir, &state.files);
            saved = result
                .value()
                .and_then(|result| final_model::save(&run.id, result.clone(), path, dir, files))
                .map(|report| (state.log)(&report))
                .inspect_err(|error| (state.log)(&format!("its model is not saved: {error}")));
        }
        let failed = || Error::Other("the model can't be saved; the worker's log has more".into());
        let has_failed = saved.is_err();
        state.stop = state.worker.once.then(|| Ok(saved?));
        if has_failed { Err(failed()) } else { Ok(()) }
    }
}
