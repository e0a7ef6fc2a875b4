//! One round of an asynchronous run: takes updates in their turn until it has enough, and steps.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use redpoll_aggregate::{Baseline, Update, UpdateStart};
use redpoll_sys::interrupt;
use redpoll_sys::notice::Notices;
use redpoll_tensor::Model;
use redpoll_worker::Outcome;

use super::accept::refusal;
use super::collect::STATE_IS_LOST;
use super::combine::{MEAN, culprits};
use super::payload::answer_bytes;
use super::results::CallResults;
use super::state::ServerCore;
use super::under_way::{CallStart, EndedTraining, UnderWay};
use crate::error::describe_failures;
use crate::folder::RecordedCall;
use crate::policy::{Goal, pause_after};

use crate::{Asynchronous, Error, Phase, Progress, Result};

/// A step does not try all of a large roster. It stops once `concurrency` and so many more clients in a row
/// have given no update.
const MOST_RESTING: usize = 1000;

/// The updates that a step has taken so far.
struct OpenStep {
    setting: Asynchronous,
    /// The results, whose indices and names stand for answers in the order of arrival, and not for the
    /// roster.
    results: CallResults,
    /// For each answer, its client's index in the roster and the round in which its call began.
    sources: Vec<(usize, u64)>,
    /// The clients that have failed or sat out since the last update. They are not called before the next.
    resting: BTreeSet<usize>,
    failed_tries: u64,
    notices: Notices,
}

impl ServerCore {
    /// The model after `model`. The calls that begin now hold that as `stored`, if it is given.
    pub(super) fn step_asynchronously(
        &mut self,
        setting: Asynchronous,
        model: &Model,
        stored: Option<Model>,
    ) -> Result<Model> {
        let (baseline, round) = (self.baseline_of(model)?, self.start.number);
        self.warn_of_buffers_in(model)?;
        let start = CallStart {
            baseline: stored.map_or_else(|| Ok(baseline.clone()), Baseline::new)?,
            config: self.start.plan.config_of(Phase::Train, round, &self.start.config)?,
            shared: None,
        };
        if setting.concurrency.min(self.start.plan.names.len()) as u64
            > setting.max_staleness.saturating_add(1).saturating_mul(setting.every as u64)
        {
            self.warn_once("concurrency is more than max_staleness times every, so updates of ordinary speed will be dropped: raise max_staleness");
        }
        self.tools.under_way.starts.insert(round, start);
        let results = CallResults {
            names: Arc::default(),
            ..self.new_results(&Self::training_input(&baseline), Goal::Scores)
        };
        let (sources, resting, failed_tries) = Default::default();
        let notices = Notices::new(self.start.plan.notify.clone());
        let mut step = OpenStep { setting, results, sources, resting, failed_tries, notices };
        let model = loop {
            self.fill(&mut step)?;
            if let Some(model) = self.combine_step(&mut step, &baseline)? {
                break model;
            }
        };
        self.round.staleness =
            step.results.kept.keys().map(|at| round - step.sources[*at].1).collect();
        self.tools.under_way.end_round();
        self.start.plan.status.on_phase_end();
        self.register(step.results).map(|_| model)
    }

    /// Takes updates until `step` has as many as it needs.
    fn fill(&mut self, step: &mut OpenStep) -> Result<()> {
        let Asynchronous { every, concurrency, .. } = step.setting;
        self.show_step(step);
        while let lacks @ 1.. = every.saturating_sub(step.results.kept.len()) {
            // All calls that end together are taken before any is replaced.
            let under_way = &self.tools.under_way;
            let next_end =
                under_way.in_turn().next().map(|index| under_way.calls[&index].record.end);
            let has_ended =
                next_end.is_some_and(|end| end <= self.start.clock.map(|clock| clock.now));
            if !has_ended && step.resting.len() < MOST_RESTING + concurrency {
                self.begin_calls(concurrency, &step.resting)?;
            }
            self.submit_due_calls(lacks)?;
            if let Some((index, call, ended)) = self.tools.under_way.take_next() {
                self.take_call(step, index, call, ended)?;
                self.show_step(step);
            } else if self.is_exhausted(step) {
                self.try_again(step)?;
            } else {
                self.poll_training()?;
            }
            interrupt::check()?;
        }
        Ok(())
    }

    /// Whether no call is under way, and none can begin. A worker that is only connecting again is waited for.
    fn is_exhausted(&self, step: &OpenStep) -> bool {
        let UnderWay { calls, attendance, .. } = &self.tools.under_way;
        let may_come = |index: usize| !step.resting.contains(&index) && !attendance.has_left(index);
        calls.is_empty() && !attendance.away().any(may_come)
    }

    /// Every client has failed or sat out since the last update. Fails unless the run has a retry left.
    fn try_again(&mut self, step: &mut OpenStep) -> Result<()> {
        let (has, every) = (step.results.kept.len(), step.setting.every);
        let reason = format!(
            "it has {has} of {every} updates, and since then each client has failed or sat out"
        );
        if step.failed_tries >= self.start.plan.settings.retries {
            return Err(step.results.failed(reason, self.round.failures.clone()));
        }
        self.start.plan.status.on_retry(step.failed_tries + 1, &reason, &self.round.failures);
        let causes = describe_failures(&self.round.failures);
        step.notices.say(format!("{} is tried again: {reason}{causes}", step.results.subject));
        let pause = pause_after(step.failed_tries);
        match &mut self.start.clock {
            Some(clock) => clock.now += pause.as_secs_f64(),
            None => interrupt::sleep(pause)?,
        }
        step.failed_tries += 1;
        step.resting.clear();
        Ok(())
    }

    /// Takes the `call` of the client at `index`, whose turn it is.
    fn take_call(
        &mut self,
        step: &mut OpenStep,
        index: usize,
        call: RecordedCall,
        EndedTraining { result, time, origin, bytes_down }: EndedTraining,
    ) -> Result<()> {
        match self.start.clock.as_mut().zip(call.end) {
            Some((clock, end)) => clock.now = clock.now.max(end),
            None => self.round.bytes_down += bytes_down,
        }
        let (client, at) = (&call.client, step.sources.len());
        step.sources.push((index, call.round));
        Arc::make_mut(&mut step.results.names).push(client.clone());
        let mut lost = BTreeMap::new();
        let accepted = match result {
            Err(fault) => Err(self.cause_of(&mut lost, index, fault)),
            Ok((answer, next, limit)) => {
                let answer = answer.get()?;
                self.round.bytes_up += answer_bytes(&answer);
                self.round.evidence.add(
                    client,
                    Phase::Train,
                    &Outcome::Returned(answer.clone()),
                    origin,
                )?;
                let input =
                    Self::training_input(&self.tools.under_way.starts[&call.round].baseline);
                // Even a stale answer is read, since its private steps count.
                self.accept(&input, &mut step.results, at, next, limit, answer)?
            }
        };
        if !lost.is_empty() {
            return Err(step.results.failed(STATE_IS_LOST.into(), lost));
        }
        let (staleness, most) = (self.start.number - call.round, step.setting.max_staleness);
        self.record_timing(index, Phase::Train.name(), time, accepted.is_ok() && staleness <= most);
        let is_new_failure = accepted.is_err() && !self.round.failures.contains_key(client);
        let failed = self.round.failures.len() + usize::from(is_new_failure);
        self.start.plan.status.on_result(client, accepted.as_ref().err(), failed);
        match accepted {
            Err(cause) => {
                self.round.add_failure(client, cause);
                step.resting.insert(index);
            }
            Ok(_) if staleness > most => {
                let cause = format!(
                    "its update is dropped: its staleness is {staleness}, and max_staleness is {most}"
                );
                self.round.add_failure(client, cause);
                step.results.kept.remove(&at);
            }
            Ok(success) => {
                if let Some(save) = success.save.clone() {
                    let before = Arc::make_mut(&mut self.start.saves).insert(client.clone(), save);
                    step.results.replaced_saves.insert(at, before);
                }
                match success.score {
                    Some(_) => step.resting.clear(),
                    None => _ = step.resting.insert(index),
                }
                step.results.policy.on_result(at, Ok(success));
            }
        }
        Ok(())
    }

    /// The model that the strategy makes of the updates in `step`. `None` if some have spoilt it, and have
    /// been taken out.
    fn combine_step(&mut self, step: &mut OpenStep, baseline: &Baseline) -> Result<Option<Model>> {
        let (settings, results) = (self.start.plan.settings.clone(), &mut step.results);
        let answers: Vec<_> = results.kept.keys().copied().collect();
        let updates =
            answers.iter().map(|at| results.update(*at, false)).collect::<Result<Vec<_>>>()?;
        let starts = answers.iter().map(|at| {
            let round = step.sources[*at].1;
            let model = self.tools.under_way.starts[&round].baseline.model();
            UpdateStart { model, discount: step.setting.discount(self.start.number - round) }
        });
        let stepped = baseline.moved_by(&updates, &starts.collect::<Vec<_>>(), &settings.buffers);
        let stepped = stepped.map_err(Error::from).and_then(|moved| {
            let mut mean = Update::new(moved, results.samples().min(1 << 53));
            (mean.client, mean.metrics) = (Some(MEAN.into()), results.metrics()?.metrics.clone());
            self.step(&settings.strategy, baseline, &[mean])
        });
        let error = match stepped {
            Err(Error::Aggregate(error)) => error,
            other => return other.map(|(model, _)| Some(model)),
        };
        // A quick client may have sent most of the updates, so each is judged once, by its farthest.
        let distances =
            baseline.distances(&updates.iter().map(|it| &it.model).collect::<Vec<_>>())?;
        let mut by_distance: Vec<_> = answers.iter().zip(updates).zip(distances).collect();
        by_distance.sort_by(|(_, a), (_, b)| a.total_cmp(b));
        let farthest: BTreeMap<_, _> = by_distance
            .into_iter()
            .map(|((at, update), _)| (step.sources[*at].0, update))
            .collect();
        let (clients, updates): (Vec<_>, Vec<_>) = farthest.into_iter().unzip();
        for (number, why) in culprits(error, &settings.strategy, baseline, &updates)? {
            let index = clients[number];
            // Only the client's committed state is sure to be still there. So all of its updates in this
            // step are dropped, and so is an open call that builds on them.
            for at in (0..step.sources.len()).rev().filter(|at| step.sources[*at].0 == index) {
                self.roll_back(results, at);
                results.refuse(at, format!("{}: {why}", refusal(Phase::Train)));
            }
            self.give_up(index, "its call had built on an update that was refused")?;
            step.resting.insert(index);
        }
        Ok(None)
    }

    fn show_step(&self, step: &OpenStep) {
        let (phase, done, calls) = (Phase::Train, step.results.kept.len(), step.setting.every);
        (self.start.plan.on_progress)(Progress { phase, done, calls });
        self.start.plan.status.on_progress(
            self.round.number,
            phase.name(),
            (done, calls),
            [].iter(),
        );
    }
}
