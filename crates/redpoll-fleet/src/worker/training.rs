//! The requests of a run.

use std::time::Instant;

use redpoll_runner::child::Parcel;
use redpoll_runner::functions::CallError;
use redpoll_runner::{Engagement, Error as RunnerError, Outcome};
use redpoll_sys::text;
use redpoll_tensor::Value;
use redpoll_tensor::codec::decode;

use super::final_model;
use super::session::{Answer, Session, done};
use crate::link::Body;
use crate::runtime::wait;
use crate::wire::hook::Step;
use crate::wire::{self, Frame, Hook};
use crate::{Error, Result};

/// The part of a request that is kept in memory: the run's config, and little else.
const MAX_PREAMBLE: u64 = 1 << 30;

impl Session<'_, '_> {
    pub(super) fn hook(&mut self, hook: Hook, first: &Frame) -> Answer {
        self.check_size("the model takes", first)?;
        if hook.preamble > first.size.min(MAX_PREAMBLE) {
            return Err(Error::Invalid("a run's config takes at most 1 GiB".into()));
        }
        let (runtime, folder) = (&self.serving.runtime, self.serving.executor.scratch());
        let body = self.link.inbox.split(first, hook.preamble as usize, folder);
        let Some((preamble, shared)) = wait(runtime, body)? else { return Ok(None) };
        let mut preamble = decode(&preamble.into())?;
        let shared = (first.size > hook.preamble).then_some(shared);
        if let Some(shared) = shared.as_ref().filter(|_| self.serving.audit.is_kept()) {
            self.subject["round"] = decode(&shared.open()?)?.take::<Option<u64>>("round")?.into();
        }
        let age = wire::duration(Some(hook.age))?;
        let run = Engagement {
            id: hook.run.clone(),
            coordinator: hook.coordinator.clone(),
            version: hook.version.clone(),
            began: age.and_then(|age| Instant::now().checked_sub(age)),
            opening: preamble.take("opening")?,
        };
        let answer = self.step(&hook, &run, &preamble.take("argument")?, shared);
        match &answer {
            Err(error @ Error::Runner(RunnerError::TurnedAway(why))) => {
                // No other run will come to that manager.
                if hook.alone {
                    self.serving.stop = Some(Err(RunnerError::TurnedAway(why.clone()).into()));
                } else {
                    self.serving.notices.say(error.to_string());
                }
            }
            Ok(_) if hook.step() == Step::Begin => self.serving.notices.say("serving a run".into()),
            _ => {}
        }
        answer
    }

    /// `error`, with no more of the worker's own files in it than may leave the device.
    pub(super) fn without_paths(&self, error: Error) -> Error {
        let Error::Data(cause) = &error else { return error };
        self.serving.executor.file_trouble(cause).map_or(error, Error::Other)
    }

    fn step(
        &mut self,
        hook: &Hook,
        run: &Engagement,
        argument: &Value,
        shared: Option<Parcel>,
    ) -> Answer {
        let (executor, inbox) = (&mut self.serving.executor, &mut self.link.inbox);
        let mut is_wanted = || inbox.is_quiet();
        let nothing = |()| Some(Outcome::Returned(Value::None));
        let outcome = match (hook.step(), &shared) {
            (Step::Check, _) => executor.admit(run).map(nothing)?,
            (Step::Begin, _) => executor.begin_preparing(run).map(nothing)?,
            (Step::Prepare, _) => executor.prepare(run, &mut is_wanted)?,
            (Step::Call, None) => return Err(Error::garbled("a call has no model")),
            (Step::Call, Some(shared)) => match executor.prepare(run, &mut is_wanted)? {
                Some(Outcome::Returned(_)) => {
                    let outcome =
                        executor.call(&hook.function, argument, shared, &mut is_wanted)?;
                    if outcome.is_none() {
                        (self.serving.log)(&format!(
                            "{} was called off",
                            text::line(&hook.function)
                        ));
                    }
                    // If its process is gone, the next one starts now, and not in the next call's time.
                    executor.begin_preparing(run)?;
                    outcome
                }
                failed => failed,
            },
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

    fn end(&mut self, run: &Engagement, result: Option<Parcel>) -> Result<()> {
        let serving = &mut *self.serving;
        serving.notices.forget();
        (serving.log)("the run has ended");
        let mut saved = Ok(());
        if let Some((path, result)) = serving.worker.save_model.as_ref().zip(result) {
            let (dir, files) = (&serving.worker.dir, &serving.files);
            saved = result
                .open()
                .and_then(|data| final_model::save(&run.id, decode(&data)?, path, dir, files))
                .map(|report| (serving.log)(&report))
                .inspect_err(|error| (serving.log)(&format!("its model is not saved: {error}")));
        }
        let failed = || Error::Other("the model can't be saved; the worker's log has more".into());
        let has_failed = saved.is_err();
        serving.stop = serving.worker.once.then(|| Ok(saved?));
        if has_failed { Err(failed()) } else { Ok(()) }
    }
}
