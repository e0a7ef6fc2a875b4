//! Does the I/O that a phase's policy asks for: starts calls, polls for replies, and checks each answer.
//!
//! An update arrives here from the runner, and goes into the aggregator.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use redpoll_aggregate::{Error as AggregateError, Update, samples_from_value};
use redpoll_runner::{Call, Error as RunnerError, Reply};
use redpoll_sys::interrupt::{self, TICK};
use redpoll_sys::notice::Notices;
use redpoll_tensor::{Model, Value, record};
use redpoll_worker::client::loss::StateLoss;
use redpoll_worker::client::messages::{Answer, ClientInput, RoundInput};
use redpoll_worker::client::save::Stamp;
use redpoll_worker::{Fault, Outcome, stages};

use super::Server;
use crate::error::describe_failures;
use crate::policy::{CallPolicy, NextStep, Success};
use crate::report::seconds;
use crate::watch::Status;
use crate::{Phase, Progress, Result, RoundFailed};

/// The calls of one client that a round's timeline keeps, since tries may have no end.
const MAX_TIMINGS: usize = 16;
/// The status names the clients that have not answered once they are at most this many.
const FEW: usize = 5;

/// The calls of one try.
struct Attempt {
    phase: Phase,
    stamp: Stamp,
    began: Instant,
    calls: usize,
    unanswered: BTreeSet<usize>,
    /// The clients whose state is lost through the run's own folder, with the causes.
    lost: BTreeMap<String, String>,
}

impl Server<'_> {
    /// Calls clients with `model` until `policy` has enough, or fails the round.
    pub(super) fn collect(
        &mut self,
        policy: &mut CallPolicy<'_>,
        phase: Phase,
        model: &Model,
    ) -> Result<()> {
        let (round, mut notices) =
            (self.round.number, Notices::new(self.start.plan.notify.clone()));
        let mut attempt = None;
        loop {
            let now = Instant::now();
            match (policy.next_step(&self.names, now), &mut attempt) {
                (NextStep::Wait(left), Some(attempt)) => self.poll(policy, attempt, now, left)?,
                (NextStep::CutOff(clients, cause), Some(attempt)) => {
                    self.session.cancel(&|call| attempt.unanswered.contains(&call.id))?;
                    for client in clients {
                        let (time, fault) = (attempt.began..now, Fault::new("Error", &cause));
                        self.settle(policy, attempt, client, time, Err(fault))?;
                    }
                }
                (_, Some(Attempt { lost, .. })) if !lost.is_empty() => {
                    let reason = "clients lack the state that this run's rounds made".into();
                    return Err(
                        RoundFailed { round, reason, failures: std::mem::take(lost) }.into()
                    );
                }
                (NextStep::ListAvailable, _) => policy.on_available(self.available(phase)?),
                (NextStep::Start(clients), _) => {
                    let started = attempt.insert(self.start_calls(phase, model, &clients)?);
                    policy.on_started(&clients, started.began);
                }
                (NextStep::Retry(reason, pause), _) => {
                    let causes = describe_failures(&policy.results().named_failures(&self.names));
                    notices.say(format!("round {round} is tried again: {reason}{causes}"));
                    interrupt::sleep(pause)?;
                }
                (NextStep::Fail(reason), _) => {
                    let failures = policy.results().named_failures(&self.names);
                    return Err(RoundFailed { round, reason, failures }.into());
                }
                (NextStep::Done, _) => return Ok(()),
                (NextStep::Wait(_) | NextStep::CutOff(..), None) => unreachable!("no call is open"),
            }
        }
    }

    /// The indices from which clients are picked: the whole roster's or, if that is open, those of the
    /// workers that are there. Training waits until they are as many as the run wants.
    fn available(&mut self, phase: Phase) -> Result<Vec<usize>> {
        let plan = self.start.plan;
        if !plan.is_open {
            return Ok((0..self.names.len()).collect());
        }
        let least = if phase == Phase::Train { plan.settings.clients.len() } else { 0 };
        let there =
            plan.wait_for_workers(self.session, &[], least..=usize::MAX)?.unwrap_or_default();
        let known: HashMap<_, _> = self.names.iter().map(String::as_str).zip(0..).collect();
        let found: Vec<_> = there.iter().map(|name| known.get(name.as_str()).copied()).collect();
        let indices = found.into_iter().zip(there).map(|(index, name)| {
            index.unwrap_or_else(|| {
                self.names.to_mut().push(name);
                self.names.len() - 1
            })
        });
        Ok(indices.collect())
    }

    fn start_calls(&mut self, phase: Phase, model: &Model, clients: &[usize]) -> Result<Attempt> {
        let (plan, round) = (self.start.plan, self.round.number);
        let input = RoundInput {
            round,
            model: model.clone(),
            config: plan.config_of(phase, round, self.start.config)?,
            clients: plan.is_open.then_some(self.names.len()),
        };
        let (shared, stamp) = (Arc::new(input.into_value()), Stamp::new(round)?);
        let calls = clients.iter().map(|&index| Call {
            id: index,
            target: self.names[index].clone(),
            function: phase.name(),
            argument: self.input_of(index, stamp).into_value(),
            shared: shared.clone(),
        });
        let calls: Vec<_> = calls.collect();
        let mut attempt = Attempt {
            phase,
            stamp,
            began: Instant::now(),
            calls: calls.len(),
            unanswered: clients.iter().copied().collect(),
            lost: BTreeMap::new(),
        };
        self.show_progress(&attempt);
        while !self.session.ready(&calls, TICK)? {
            interrupt::check()?;
        }
        attempt.began = Instant::now();
        calls.into_iter().try_for_each(|call| self.session.submit(call))?;
        Ok(attempt)
    }

    fn input_of(&self, index: usize, stamp: Stamp) -> ClientInput {
        let client = &self.names[index];
        let accepted = self.start.saves.get(client);
        let next = self.start.slots.next(client, accepted, stamp);
        ClientInput { index, accepted: accepted.cloned(), next }
    }

    fn poll(
        &mut self,
        policy: &mut CallPolicy<'_>,
        attempt: &mut Attempt,
        since: Instant,
        most: Duration,
    ) -> Result<()> {
        let reply = self.session.poll(most.min(TICK))?;
        interrupt::check()?;
        let (now, session) = (Instant::now(), &*self.session);
        match reply {
            None => {
                let held_up_until = |index: usize| session.held_up_until(&self.names[index]);
                policy.on_silence((since, now), || session.are_all_absent(), held_up_until);
                Ok(())
            }
            Some(Reply { outcome: Outcome::Raised(fault), .. })
                if fault.disk_error.is_some() && session.simulates() =>
            {
                Err(RunnerError::Disk(fault).into())
            }
            Some(Reply { call, outcome, began, at }) => {
                let time = began.unwrap_or(attempt.began)..at;
                match policy.on_reply(
                    call.id,
                    outcome,
                    (at, now),
                    session.held_up_until(&call.target),
                ) {
                    Some(result) => self.settle(policy, attempt, call.id, time, result),
                    None => Ok(self.session.submit(call)?),
                }
            }
        }
    }

    /// Checks the `result` of a call that took this `time`, and records it.
    fn settle(
        &mut self,
        policy: &mut CallPolicy<'_>,
        attempt: &mut Attempt,
        client: usize,
        time: Range<Instant>,
        result: Result<Value, Fault>,
    ) -> Result<()> {
        attempt.unanswered.remove(&client);
        self.show_progress(attempt);
        let result = match result {
            Ok(value) => self.accept(attempt, client, value)?,
            Err(fault) => Err(self.cause_of(attempt, client, fault)),
        };
        let [start, end] =
            [time.start, time.end].map(|at| seconds(at.saturating_duration_since(self.began)));
        let timings = self.round.timeline.entry(self.names[client].clone()).or_default();
        timings.drain(..timings.len().saturating_sub(MAX_TIMINGS - 1));
        timings.push((attempt.phase.name(), start, end, result.is_ok()));
        policy.on_result(client, result);
        Ok(())
    }

    /// Reads an answer, and gives the aggregator its update. The inner error is the client's failure.
    fn accept(
        &mut self,
        attempt: &Attempt,
        index: usize,
        value: Value,
    ) -> Result<Result<Success, String>> {
        let (mut answer, model) = match self.read(value) {
            Ok(read) => read,
            Err(cause) => return Ok(Err(cause)),
        };
        let client = &self.names[index];
        for reason in std::mem::take(&mut answer.skipped) {
            self.round
                .skipped
                .entry((attempt.phase.name(), reason))
                .or_default()
                .push(client.clone());
        }
        let refused = |cause: &str| Ok(Err(format!("its update is refused: {cause}")));
        match (attempt.phase, &answer.misfit, answer.score.as_ref().zip(self.aggregator.as_mut())) {
            (Phase::Train, Some(how), _) => return refused(how),
            (Phase::Train, None, Some((score, aggregator))) => {
                let mut update = Update::new(model.unwrap_or_default(), score.samples);
                update.metrics = score.metrics.clone();
                match aggregator.contribute(client, &update) {
                    Err(AggregateError::BadUpdate(bad)) => return refused(bad.cause()),
                    other => other?,
                }
            }
            _ => {}
        }
        let save = answer.save(self.input_of(index, attempt.stamp).next);
        Ok(Ok(Success { score: answer.score, save }))
    }

    /// The answer in `value`, within the run's limits, and its model.
    fn read(&self, value: Value) -> Result<(Answer, Option<Model>), String> {
        let mut answer = Answer::from_value(value).map_err(|error| error.to_string())?;
        // The worker's stages have done this too, unless it is an old or a dishonest one.
        stages::limit_answer(&mut answer);
        if let Some(score) = &mut answer.score {
            let claimed = samples_from_value(&record::to_value(&score.samples))?;
            score.samples = claimed.min(self.start.plan.settings.max_samples.unwrap_or(u64::MAX));
        }
        let model = answer.model.take().map(Model::from_value).transpose();
        Ok((answer, model.map_err(|error| error.to_string())?))
    }

    /// What to say of a client's `fault`. If its state is lost through the run's own folder, and so by
    /// no fault of the client's, the round must not go on without it.
    fn cause_of(&self, attempt: &mut Attempt, index: usize, fault: Fault) -> String {
        let (client, simulates) = (&self.names[index], self.session.simulates());
        let Some((loss, save)) = StateLoss::of_kind(&fault.kind).zip(self.start.saves.get(client))
        else {
            return fault.detail;
        };
        let cause = loss.explain(save, simulates, self.start.plan.resets(client));
        // Only a save from before the resume can have been overwritten by another copy of the run.
        // A worker that claims this of a later save fails alone, and can't stop the run.
        let is_from_before =
            self.start.resumed_with.and_then(|saves| saves.get(client)) == Some(save);
        if simulates || loss == StateLoss::Overwritten && is_from_before {
            attempt.lost.insert(client.clone(), cause.clone());
        }
        cause
    }

    fn show_progress(&self, Attempt { phase, calls, unanswered, .. }: &Attempt) {
        let (phase, calls, done) = (*phase, *calls, calls - unanswered.len());
        (self.start.plan.on_progress)(Progress { phase, done, calls });
        let named = unanswered.iter().take(if unanswered.len() <= FEW { FEW } else { 0 });
        let out = named.map(|index| self.names[*index].clone()).collect();
        let (round, phase, notice) = (self.round.number, phase.name().into(), String::new());
        let new = Status { round, phase, done, calls, out, notice };
        self.start.plan.status.change(|status| *status = new);
    }
}
