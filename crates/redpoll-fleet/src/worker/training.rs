//! Answers a run's requests on a fleet's worker.

use std::time::Instant;

use redpoll_runner::Error as RunnerError;
use redpoll_sys::random;
use redpoll_tensor::{Data, Value, record};
use redpoll_worker::apps::RunHeader;
use redpoll_worker::child::StagedValue;
use redpoll_worker::{CallError, Origin, Outcome, RunInfo};
use serde_json::json;

use super::call_watch::{CallWatch, WatchFindings};
use super::holdings::KeptAnswer;
use super::receive::ReceivedBody;
use super::session::{LeaseSession, RequestResult};
use super::state::FleetWorker;
use crate::body::Body;
use crate::checks::duration;
use crate::wire::frame::Head;
use crate::wire::hook::Step;
use crate::wire::{BodyPosition, Done, Frame, Hook};
use crate::{Error, Result};

impl LeaseSession<'_, '_> {
    pub(super) fn hook(&mut self, hook: Hook, first: &Frame) -> RequestResult {
        if self.answer_again(&hook)? {
            return Ok(None);
        }
        let (mut preamble, shared) = match self.receive(&hook, first)? {
            ReceivedBody::Whole(preamble, shared) => (preamble, shared.map(|it| *it)),
            ReceivedBody::CutOff => return Ok(None),
            ReceivedBody::Unusable => {
                let holdings = self.state.holdings.of(&hook.run).describe();
                let received = holdings.shared.as_ref().map(|it| it.offset);
                self.subject = json!({"message": "holdings", "run": hook.run, "model": holdings.model, "received": received});
                return Ok(Some((
                    Done { holdings: Some(holdings), ..Done::default() },
                    Body::default(),
                )));
            }
        };
        let age = duration(Some(hook.age))?;
        let header: Option<_> = record::from_value(preamble.take("header")?)?;
        let run = RunInfo {
            id: hook.run.clone(),
            coordinator: hook.coordinator.clone(),
            header: header.unwrap_or_else(|| RunHeader::of_version(&hook.version)),
            began: age.and_then(|age| Instant::now().checked_sub(age)),
            opening: preamble.take("opening")?,
        };
        let (argument, shared) = match shared {
            Some(offer) if hook.step() == Step::Offer => (offer.value()?.clone().copied()?, None),
            shared => (preamble.take("argument")?, shared),
        };
        if self.state.audit.is_kept() {
            let shared = shared.as_ref().map(StagedValue::value).transpose()?;
            self.state.audit.add_request(&mut self.subject, &run, &argument, shared)?;
        }
        let mut found = WatchFindings::default();
        let mut answer = self.step(&hook, &run, argument, shared, &mut found);
        if found.has_new_lease {
            self.start_anew();
        }
        self.state.stop = found.fatal.map(Err).or(self.state.stop.take());
        if hook.outlasts_a_cut() {
            self.keep(&hook, &mut answer)?;
        }
        if hook.step() == Step::End {
            self.state.holdings.forget(&hook.run);
            self.state.executor.files().clear();
        }
        match &answer {
            Err(error @ Error::Runner(RunnerError::TurnedAway(why))) => {
                // A run's own manager gets no other run, so the worker stops, unless the run may be started
                // again with an app that fits.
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

    /// Keeps the answer to `hook`, in case the connection is lost before the answer has arrived.
    fn keep(&mut self, hook: &Hook, answer: &mut RequestResult) -> Result<()> {
        let (head, body) = match answer {
            Ok(Some((done, body))) => {
                done.start = Some(BodyPosition { id: random::hex_digits(32)?, offset: 0 });
                if self.state.worker.in_process {
                    // The app may change its arrays in another run's call.
                    body.0 = Data::copy_all(&body.0)?;
                }
                (Head::Done(done.clone()), body.clone())
            }
            Err(Error::Call(failure)) => {
                (Head::Failure(Error::Call(failure.clone()).into()), Body::default())
            }
            _ => return Ok(()),
        };
        let (request, approved) = (hook.request.clone(), self.announced.approved.clone());
        *self.state.holdings.answer_for(hook) = Some(KeptAnswer { request, head, body, approved });
        Ok(())
    }

    /// `error`, without details of the worker's own files that may not leave the device.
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
        found: &mut WatchFindings,
    ) -> RequestResult {
        let FleetWorker { executor, leases, audit, log, .. } = &mut *self.state;
        let (link, frame_id, profile) = (&mut self.link, &mut self.frame_id, &self.announced);
        let mut watch = CallWatch { hook, link, frame_id, leases, profile, audit, found };
        let mut is_wanted = || watch.is_wanted();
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
                log("the run has ended");
                // An export needs the app's process, which the end frees.
                let saved = shared.iter().try_for_each(|result| executor.save_model(run, result));
                executor.end(run, shared.as_ref(), &mut is_wanted)?;
                // Only a site's end can be called off. The site then stays, to be told the end again.
                if watch.found.is_called_off {
                    log(
                        "the final model may not have reached all of this site's workers; start the run at the top again",
                    );
                    return Ok(None);
                }
                self.end(saved).map(nothing)?
            }
        };
        match outcome {
            None => Ok(None),
            Some(Outcome::Returned(value)) => {
                let origin = self.state.executor.origin(run).filter(|_| hook.step() == Step::Call);
                let Origin { code, is_audited: audited, .. } = origin.unwrap_or_default();
                code.iter().for_each(|code| self.subject["code"] = code.as_str().into());
                Ok(Some((Done { code, audited, ..Done::default() }, Body::of(&value)?)))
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
