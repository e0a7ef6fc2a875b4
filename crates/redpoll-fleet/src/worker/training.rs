//! The requests of a run.

use std::time::Instant;

use redpoll_runner::Error as RunnerError;
use redpoll_tensor::codec::decode;
use redpoll_tensor::{Value, record};
use redpoll_worker::apps::RunHeader;
use redpoll_worker::child::StagedValue;
use redpoll_worker::{CallError, Origin, Outcome, RunInfo};

use super::session::{LeaseSession, RequestResult};
use crate::body::Body;
use crate::checks::duration;
use crate::runtime::wait;
use crate::wire::hook::Step;
use crate::wire::{Done, Frame, Hook};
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
        let age = duration(Some(hook.age))?;
        let header: Option<_> = record::from_value(preamble.take("header")?)?;
        let run = RunInfo {
            id: hook.run.clone(),
            coordinator: hook.coordinator.clone(),
            header: header.unwrap_or_else(|| RunHeader::of_version(&hook.version)),
            began: age.and_then(|age| Instant::now().checked_sub(age)),
            opening: preamble.take("opening")?,
        };
        let argument = preamble.take("argument")?;
        if self.state.audit.is_kept() {
            let shared = shared.as_ref().map(StagedValue::value).transpose()?;
            self.state.audit.add_request(&mut self.subject, &run, &argument, shared)?;
        }
        let answer = self.step(&hook, &run, argument, shared);
        if hook.step() == Step::End {
            self.state.executor.files().clear();
        }
        match &answer {
            Err(error @ Error::Runner(RunnerError::TurnedAway(why))) => {
                // No other run will come to that manager, though this one may be started with another app.
                if hook.alone && !self.state.executor.served().waits_after(&run.header) {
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
        argument: Value,
        shared: Option<StagedValue>,
    ) -> RequestResult {
        let (executor, inbox) = (&mut self.state.executor, &mut self.link.inbox);
        let mut is_wanted = || inbox.is_quiet();
        let nothing = |()| Some(Outcome::Returned(Value::None));
        let outcome = match (hook.step(), &shared) {
            (Step::Check, _) => executor.admit(run).map(drop).map(nothing)?,
            (Step::Offer, _) => executor.take_offer(run, argument).map(nothing)?,
            (Step::Begin, _) => executor.begin_preparing(run).map(drop).map(nothing)?,
            (Step::Prepare, _) => executor.prepare(run, &mut is_wanted)?,
            (Step::Call, None) => return Err(Error::garbled("a call has no model")),
            (Step::Call, Some(shared)) => {
                executor.call_hook(run, &hook.function, &argument, shared, &mut is_wanted)?
            }
            (Step::End, _) => {
                (self.state.log)("the run has ended");
                // An export needs the app's process, which the end frees.
                let saved = shared.iter().try_for_each(|result| executor.save_model(run, result));
                executor.end(run, shared.as_ref(), &mut is_wanted)?;
                self.end(saved).map(nothing)?
            }
        };
        match outcome {
            None => Ok(None),
            Some(Outcome::Returned(value)) => {
                let origin = self.state.executor.origin(run).filter(|_| hook.step() == Step::Call);
                let Origin { code, is_audited: audited } = origin.unwrap_or_default();
                code.iter().for_each(|code| self.subject["code"] = code.as_str().into());
                Ok(Some((Done { module: 0, code, audited }, Body::of(&value)?)))
            }
            Some(Outcome::Crashed(how)) => Err(CallError::Crashed(how).into()),
            Some(Outcome::Raised(fault)) => Err(CallError::from(fault).into()),
        }
    }

    fn end(&mut self, saved: redpoll_worker::Result<()>) -> Result<()> {
        let state = &mut *self.state;
        state.notices.forget();
        let failed = || Error::Other("the model can't be saved; the worker's log has more".into());
        let has_failed = saved.is_err();
        state.stop = state.worker.once.then(|| Ok(saved?));
        if has_failed { Err(failed()) } else { Ok(()) }
    }
}
