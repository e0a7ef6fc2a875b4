//! Does the I/O that a call's policy asks for: starts its clients' calls, and polls for their replies.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::{Duration, Instant};

use redpoll_privacy::ByteArray;
use redpoll_privacy::noise::PrivacyKey;
use redpoll_runner::{Call, Error as RunnerError, Reply};
use redpoll_sys::interrupt::{self, TICK};
use redpoll_sys::notice::Notices;
use redpoll_tensor::{Dict, Value};
use redpoll_worker::capabilities::CUSTOM_CALLS;
use redpoll_worker::client::details::ReplyLimit;
use redpoll_worker::client::loss::StateLoss;
use redpoll_worker::client::messages::ClientInput;
use redpoll_worker::client::save::{Save, Stamp};
use redpoll_worker::{Fault, Outcome};

use super::clock::TimedTry;
use super::delivery::CallDelivery;
use super::input::{CallInput, ClientShare, SharedInput, TrySettings};
use super::payload::{answer_bytes, bytes_sent_for, extra_bytes};
use super::results::CallResults;
use super::state::{Occasion, ServerCore};
use super::under_way::UnderWay;
use crate::error::describe_failures;
use crate::policy::{NextStep, Success};
use crate::report::seconds;
use crate::{Phase, Progress, Result};

/// The calls of one client that a round's timeline keeps, since tries may have no end.
const MAX_TIMINGS: usize = 16;

pub(super) const STATE_IS_LOST: &str = "clients lack the state that this run's rounds made";

/// The calls of one try.
struct Attempt<'a> {
    input: &'a CallInput,
    stamp: Stamp,
    began: Instant,
    calls: usize,
    unanswered: BTreeSet<usize>,
    /// The clients whose state is lost through the run's own folder, with the causes.
    lost: BTreeMap<String, String>,
}

impl ServerCore {
    /// Calls clients until the policy of `results` has enough, or fails. No call is left open.
    pub(super) fn collect(&mut self, input: &CallInput, results: &mut CallResults) -> Result<()> {
        results.forget_derived();
        let followed = self.follow_policy(input, results);
        self.start.plan.status.on_phase_end();
        followed.inspect_err(|_| _ = self.tools.session.cancel(&|_| true))
    }

    fn follow_policy(&mut self, input: &CallInput, results: &mut CallResults) -> Result<()> {
        let (mut attempt, mut notices) = (None, Notices::new(self.start.plan.notify.clone()));
        loop {
            let now = Instant::now();
            match (results.policy.next_step(&self.start.plan.names, now), &mut attempt) {
                (NextStep::Wait(left), Some(attempt)) => self.poll(results, attempt, now, left)?,
                (NextStep::CutOff(clients, cause), Some(attempt)) => {
                    self.tools.session.cancel(&|call| attempt.unanswered.contains(&call.id))?;
                    for client in clients {
                        let obstacle = self.tools.session.obstacle(&self.start.plan.names[client]);
                        let cause = obstacle.map_or(cause.clone(), |why| why.to_string());
                        self.settle(results, attempt, client, attempt.began..now, Err(cause));
                    }
                }
                (_, Some(Attempt { lost, .. })) if !lost.is_empty() => {
                    let error = results.failed(STATE_IS_LOST.into(), std::mem::take(lost));
                    self.trouble = Some(error.to_string());
                    return Err(error);
                }
                (NextStep::ListAvailable, _) => {
                    let is_first = results.policy.failed_tries() == 0;
                    let is_fixed = is_first && input.waits
                        || matches!(input.delivery, CallDelivery::Protected(_));
                    let mut available =
                        match input.named.as_ref().or(self.online.as_ref().filter(|_| is_fixed)) {
                            Some(known) => known.clone(),
                            None => self.available(input.waits)?,
                        };
                    if let CallDelivery::Protected(call) = &input.delivery {
                        available.retain(|index| *index < call.roster);
                    }
                    if !self.waits_for_training() {
                        available.retain(|index| self.tools.under_way.is_free(*index));
                    }
                    results.policy.on_available(available);
                    results.names = self.start.plan.names.clone();
                }
                (NextStep::Start(clients), _) => {
                    attempt = Some(self.start_try(input, results, clients)?)
                }
                (NextStep::Retry(reason, pause), _) => {
                    let (failures, tries) = (results.failures(), results.policy.failed_tries());
                    self.start.plan.status.on_retry(tries, &reason, &failures);
                    let causes = describe_failures(&failures);
                    notices.say(format!("{} is tried again: {reason}{causes}", results.subject));
                    match &mut self.start.clock {
                        Some(clock) if input.phase == Phase::Train => {
                            clock.now += pause.as_secs_f64()
                        }
                        _ => interrupt::sleep(pause)?,
                    }
                    interrupt::check()?;
                }
                (NextStep::Fail(_), _) if input.delivery.may_fall_short() => return Ok(()),
                (NextStep::Fail(reason), _) => {
                    return Err(results.failed(reason, results.failures()));
                }
                (NextStep::Done, _) => return Ok(()),
                (NextStep::Wait(_) | NextStep::CutOff(..), None) => unreachable!("no call is open"),
            }
        }
    }

    /// Calls `clients`, but for those that the simulated clock rules out.
    fn start_try<'a>(
        &mut self,
        input: &'a CallInput,
        results: &mut CallResults,
        mut clients: Vec<usize>,
    ) -> Result<Attempt<'a>> {
        let mut attempt = Attempt {
            input,
            stamp: Stamp::new(self.start.number)?,
            began: Instant::now(),
            calls: clients.len(),
            unanswered: clients.iter().copied().collect(),
            lost: BTreeMap::new(),
        };
        if let Some(clock) = self.start.clock.as_mut().filter(|_| input.phase == Phase::Train) {
            let timed = TimedTry {
                round: self.start.number,
                call: input.details.number,
                failed_tries: results.policy.failed_tries(),
                config: &self.start.config,
            };
            for (client, fault) in clock.play(&self.start.plan, &clients, &timed)? {
                let time = attempt.began..attempt.began;
                self.settle(results, &mut attempt, client, time, Err(fault.detail));
            }
            clients.retain(|client| attempt.unanswered.contains(client));
        }
        let calls = self.calls_of(input, &clients, attempt.stamp)?;
        for call in calls.iter().filter(|_| self.start.plan.simulates) {
            self.round.bytes_down +=
                self.tools.downlink.send_to_simulated(call.id, call.model.as_deref())
                    + extra_bytes(call);
        }
        self.show_progress(&attempt);
        while !self.tools.session.ready(&calls, TICK)? {
            self.start.plan.show_obstacles(&*self.tools.session);
            interrupt::check()?;
        }
        attempt.began = Instant::now();
        calls.into_iter().try_for_each(|call| self.tools.session.submit(call))?;
        results.policy.on_started(&clients, attempt.began);
        Ok(attempt)
    }

    pub(super) fn try_settings(&self, phase: Phase, sends_ties_once: bool) -> Result<TrySettings> {
        let config = self.start.plan.config_of(phase, self.start.number, &self.start.config)?;
        // A step of `compress_down` fits only a model whose tied tensors were sent once, whoever is there.
        let sends_steps = self.start.plan.settings.compress_down.is_some();
        Ok(self.try_settings_with(config, sends_ties_once || sends_steps))
    }

    pub(super) fn try_settings_with(&self, config: Dict, sends_ties_once: bool) -> TrySettings {
        let plan = &self.start.plan;
        TrySettings {
            round: self.start.number,
            config,
            clients: plan.is_open.then_some(plan.names.len()),
            max_reply: plan.settings.max_reply.try_into().unwrap_or(usize::MAX),
            sends_ties_once,
            models: self.tools.downlink.models.clone(),
        }
    }

    fn calls_of(&self, input: &CallInput, clients: &[usize], stamp: Stamp) -> Result<Vec<Call>> {
        let plan = &self.start.plan;
        let (function, shares, id) = match &input.delivery {
            CallDelivery::Plain => {
                let names = clients.iter().map(|index| &*plan.names[*index]);
                let takes_ties = |name| self.tools.session.has_capability(name, CUSTOM_CALLS);
                let settings = self.try_settings(input.phase, names.clone().all(takes_ties))?;
                (input.function(&settings), input.shares(names, &settings)?, None)
            }
            CallDelivery::Protected(call) => {
                // A site's noised vector takes a word for each element.
                let words =
                    if call.is_at_sites { 8 * call.encoding.words(&<_>::default()) } else { 0 };
                let limit = ReplyLimit { sent: call.limit.sent.max(words), ..call.limit };
                let shared =
                    SharedInput { value: call.shared.clone(), model: call.model.clone(), limit };
                let share = |_| ClientShare { shared: shared.clone(), own_value: None };
                (
                    call.function,
                    clients.iter().map(share).collect(),
                    call.is_at_sites.then_some(&call.id),
                )
            }
            CallDelivery::Step(step) => {
                let (function, limit) =
                    (step.function, ReplyLimit { sent: step.bytes, max_reply: 0 });
                let call = |&id: &usize| {
                    let (target, shared) = (plan.names[id].clone(), step.shared[&id].clone());
                    Call { id, target, function, argument: Value::None, shared, model: None, limit }
                };
                return Ok(clients.iter().map(call).collect());
            }
        };
        let key = (plan.simulates && input.phase == Phase::Train)
            .then(|| self.key_of_simulated_clients())
            .transpose()?;
        let call = |(&index, share): (&usize, ClientShare)| {
            let own = self.client_input(
                index,
                stamp,
                key.as_ref(),
                self.start.number,
                input.details.number,
            );
            let own = ClientInput { extra: share.own_value, id: id.cloned(), ..own };
            share.shared.into_call(index, &plan.names[index], function, own)
        };
        Ok(clients.iter().zip(shares).map(call).collect())
    }

    /// The part of a call's input that every kind of call has, for the client at `index`.
    ///
    /// A simulated client that trains needs `key` for `ctx.private`. Its own key is derived from `key`,
    /// the call's `round` and the call's `number`.
    pub(super) fn client_input(
        &self,
        index: usize,
        stamp: Stamp,
        key: Option<&PrivacyKey>,
        round: u64,
        number: u64,
    ) -> ClientInput {
        let client = &self.start.plan.names[index];
        let (accepted, next) =
            (self.start.saves.get(client).cloned(), self.next_save(index, stamp));
        let steps_key = key
            .map(|it| it.for_steps(client, self.start.privacy.place_of(client), (round, number)));
        ClientInput {
            index,
            accepted,
            next,
            extra: None,
            id: None,
            steps_key,
            is_guarded: false,
            count: None,
        }
    }

    /// The key for simulated clients' `ctx.private`. Only rounds and `init` advance the ledger, so any
    /// other call gets a new random key.
    pub(super) fn key_of_simulated_clients(&self) -> Result<PrivacyKey> {
        Ok(match self.start.occasion {
            Occasion::Round | Occasion::Init => self.tools.privacy.key(),
            _ => PrivacyKey(ByteArray::random()?),
        })
    }

    fn next_save(&self, index: usize, stamp: Stamp) -> Save {
        let client = &self.start.plan.names[index];
        self.start.slots.next(client, self.start.saves.get(client), stamp)
    }

    /// The session's next reply, if one comes within `most` and before the next look for Ctrl-C.
    pub(super) fn next_reply(&mut self, most: Duration) -> Result<Option<Reply>> {
        let reply = self.tools.session.poll(most.min(TICK))?;
        interrupt::check()?;
        self.start.plan.show_obstacles(&*self.tools.session);
        match reply {
            Some(Reply { outcome: Outcome::Raised(fault), .. })
                if fault.disk_error.is_some() && self.start.plan.simulates =>
            {
                Err(RunnerError::Disk(fault).into())
            }
            other => Ok(other),
        }
    }

    fn poll(
        &mut self,
        results: &mut CallResults,
        attempt: &mut Attempt<'_>,
        since: Instant,
        most: Duration,
    ) -> Result<()> {
        let reply = match self.next_reply(most)? {
            Some(reply) if UnderWay::owns(&reply.call) => {
                return self.tools.hear_of_training(reply);
            }
            other => other,
        };
        let (now, session, names) = (Instant::now(), &*self.tools.session, &self.start.plan.names);
        let Reply { call, outcome, began, at, origin, is_first } = match reply {
            None => {
                let held_up_until = |index: usize| session.held_up_until(&names[index]);
                let are_all_absent = || session.are_all_absent(&|call| !UnderWay::owns(call));
                results.policy.on_silence(since, now, are_all_absent, held_up_until);
                return Ok(());
            }
            Some(reply) => reply,
        };
        let held_up_until = session.held_up_until(&call.target);
        if is_first {
            self.round.first_calls.insert((call.target.clone(), attempt.input.phase.name()));
        }
        if !self.start.plan.simulates {
            self.round.bytes_down += bytes_sent_for(&call, &origin);
        }
        if let Outcome::Returned(answer) = &outcome {
            self.round.bytes_up += answer_bytes(answer);
        }
        self.round.evidence.add(&call.target, attempt.input.phase, &outcome, origin)?;
        let result = match results.policy.on_reply(call.id, outcome, at, now, held_up_until) {
            None => return Ok(self.tools.session.submit(call)?),
            Some(Err(fault)) => match &attempt.input.delivery {
                CallDelivery::Protected(protected) if StateLoss::of_kind(&fault.kind).is_none() => {
                    self.on_protected_failure(protected, results, call.id, fault.detail)?
                }
                _ => Err(self.cause_of(&mut attempt.lost, call.id, fault)),
            },
            Some(Ok(answer)) => {
                let (index, next) = (call.id, self.next_save(call.id, attempt.stamp));
                match &attempt.input.delivery {
                    CallDelivery::Plain => {
                        self.accept(attempt.input, results, index, next, call.limit, answer)?
                    }
                    CallDelivery::Protected(call) => {
                        self.accept_protected(call, results, index, next, answer)?
                    }
                    CallDelivery::Step(step) => results.accept_step(step, index, answer)?,
                }
            }
        };
        self.settle(results, attempt, call.id, began.unwrap_or(attempt.began)..at, result);
        Ok(())
    }

    /// Records the `result` of a call that took this `time`.
    fn settle(
        &mut self,
        results: &mut CallResults,
        attempt: &mut Attempt<'_>,
        client: usize,
        time: Range<Instant>,
        result: Result<Success, String>,
    ) {
        attempt.unanswered.remove(&client);
        self.record_timing(client, attempt.input.name(), time, result.is_ok());
        results.policy.on_result(client, result);
        let (plan, failures) = (&self.start.plan, &results.policy.results().failures);
        plan.status.on_result(&plan.names[client], failures.get(&client), failures.len());
        self.show_progress(attempt);
    }

    pub(super) fn record_timing(
        &mut self,
        client: usize,
        hook: &'static str,
        time: Range<Instant>,
        has_succeeded: bool,
    ) {
        let [start, end] =
            [time.start, time.end].map(|at| seconds(at.saturating_duration_since(self.began)));
        let timings = self.round.timeline.entry(self.start.plan.names[client].clone()).or_default();
        timings.drain(..timings.len().saturating_sub(MAX_TIMINGS - 1));
        timings.push((hook, start, end, has_succeeded));
    }

    /// What to say of a client's `fault`. If its state is lost through the run's own folder, and so by
    /// no fault of the client's, the round must not go on without it, and the cause is added to `lost`.
    pub(super) fn cause_of(
        &self,
        lost: &mut BTreeMap<String, String>,
        index: usize,
        fault: Fault,
    ) -> String {
        let (client, simulates) = (&self.start.plan.names[index], self.start.plan.simulates);
        let Some((loss, save)) = StateLoss::of_kind(&fault.kind).zip(self.start.saves.get(client))
        else {
            return fault.detail;
        };
        let cause = loss.explain(save, simulates, self.start.plan.resets(client));
        // Only a save from before the resume can have been overwritten by another copy of the run.
        // A worker that claims this of a later save fails alone, and can't stop the run.
        let is_from_before =
            self.start.resumed_with.as_ref().and_then(|saves| saves.get(client)) == Some(save);
        if simulates || loss == StateLoss::Overwritten && is_from_before {
            lost.insert(client.clone(), cause.clone());
        }
        cause
    }

    fn show_progress(&self, Attempt { input, calls, unanswered, .. }: &Attempt<'_>) {
        let (phase, calls, done) = (input.phase, *calls, calls - unanswered.len());
        (self.start.plan.on_progress)(Progress { phase, done, calls });
        let out = unanswered.iter().map(|index| &self.start.plan.names[*index]);

        self.start.plan.status.on_progress(self.round.number, input.name(), (done, calls), out);
    }
}
