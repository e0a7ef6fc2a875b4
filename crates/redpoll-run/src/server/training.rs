//! Does the I/O of an asynchronous run's calls: submits them, polls for their replies, and cuts them off.
//!
//! A real worker's call is submitted as soon as it begins. A simulation knows beforehand when each call
//! ends, so it executes only the next few, and keeps few answers waiting however many clients train.

use std::time::{Duration, Instant};

use redpoll_aggregate::Baseline;
use redpoll_runner::Call;
use redpoll_sys::interrupt::{self, TICK};
use redpoll_worker::Fault;
use redpoll_worker::client::details::CUSTOM_TRAIN;
use redpoll_worker::client::messages::ClientInput;
use redpoll_worker::client::save::{Save, Stamp};

use super::delivery::CallDelivery;
use super::input::{CallInput, SharedInput, TrySettings};
use super::request::ForClients;
use super::state::{Occasion, ServerCore};
use super::under_way::{CallProgress, SharedForRoster, UnderWay};
use crate::folder::RecordedCall;
use crate::policy::ABSENT;
use crate::{Phase, Result};

impl ServerCore {
    /// Whether an evaluation or a query waits for the workers that are training, or leaves them out.
    /// It waits in a simulation, between rounds, and if `keep_best` needs every client's score.
    pub(super) fn waits_for_training(&self) -> bool {
        let plan = &self.start.plan;
        let compares_scores =
            plan.settings.keep_best.as_ref().is_some_and(|it| it.starts_with("evaluate."));
        plan.simulates || compares_scores || self.start.occasion == Occasion::Aside
    }

    /// Waits until each open call has ended, or its worker has left.
    pub(super) fn finish_open_training(&mut self) -> Result<()> {
        while self.tools.under_way.has_open_calls() {
            if self.look_for_workers()? {
                self.tools
                    .under_way
                    .abandoned()
                    .into_iter()
                    .try_for_each(|index| self.cut_off(index, ABSENT))?;
            }
            self.poll_training()?;
        }
        Ok(())
    }

    pub(super) fn cut_off(&mut self, index: usize, cause: &str) -> Result<()> {
        let obstacle = self.tools.session.obstacle(&self.start.plan.names[index]);
        self.give_up(index, &obstacle.map_or(cause.into(), |why| why.to_string()))
    }

    /// Makes any call of the client at `index` fail for this `cause`.
    pub(super) fn give_up(&mut self, index: usize, cause: &str) -> Result<()> {
        self.tools.under_way.give_up(index, cause);
        Ok(self.tools.session.cancel(&|call| call.id == UnderWay::id_of(index))?)
    }

    /// The input of the calls that start from `baseline`.
    pub(super) fn training_input(baseline: &Baseline) -> CallInput {
        CallInput {
            phase: Phase::Train,
            details: <_>::default(),
            model: ForClients::All(baseline.model().clone().into()),
            value: ForClients::All(<_>::default()),
            baseline: Some(ForClients::All(baseline.clone().into())),
            named: None,
            waits: false,
            delivery: CallDelivery::Plain,
            compress: None,
        }
    }

    /// What the calls that began in `round` share.
    pub(super) fn shared_input(&mut self, round: u64) -> Result<SharedInput> {
        let roster_size = self.start.plan.names.len();
        let start = &self.tools.under_way.starts[&round];
        if let Some(shared) = start.shared.as_ref().filter(|it| it.roster_size == roster_size) {
            return Ok(shared.input.clone());
        }
        let settings = TrySettings { round, ..self.try_settings_with(start.config.clone(), true) };
        let mut input = Self::training_input(&start.baseline);
        input.compress = self.compression_for(&input)?;
        let shared = input.shared_by_all(&settings)?;
        let kept = SharedForRoster { input: shared.clone(), roster_size };
        self.tools.under_way.starts.entry(round).and_modify(|start| start.shared = Some(kept));
        Ok(shared)
    }

    /// The call of the client at `index`, and the save that it is to make.
    fn training_call(&mut self, index: usize) -> Result<(Call, Save)> {
        let RecordedCall { client, round, count, .. } =
            self.tools.under_way.calls[&index].record.clone();
        let key = self.start.plan.simulates.then(|| self.key_of_simulated_clients()).transpose()?;
        let own =
            self.client_input(index, Stamp::new(self.start.number)?, key.as_ref(), round, count);
        let (next, own) = (own.next.clone(), ClientInput { count: Some(count), ..own });
        Ok((
            self.shared_input(round)?.into_call(UnderWay::id_of(index), &client, CUSTOM_TRAIN, own),
            next,
        ))
    }

    /// Gives the session the calls that are due, in a step that `lacks` so many updates.
    pub(super) fn submit_due_calls(&mut self, lacks: usize) -> Result<()> {
        let (under_way, simulates) = (&self.tools.under_way, self.start.plan.simulates);
        let is_waiting =
            |index: &usize| matches!(under_way.calls[index].progress, CallProgress::Waiting);
        let due: Vec<_> = match simulates {
            true => under_way
                .in_turn()
                .take(lacks.max(under_way.lookahead))
                .filter(is_waiting)
                .collect(),
            false => under_way.calls.keys().copied().filter(is_waiting).collect(),
        };
        let made = due.iter().map(|index| self.training_call(*index));
        let (calls, saves): (Vec<_>, Vec<_>) = made.collect::<Result<_>>()?;
        let is_first = !self.tools.under_way.has_submitted;
        while is_first && !calls.is_empty() && !self.tools.session.ready(&calls, TICK)? {
            self.start.plan.show_obstacles(&*self.tools.session);
            interrupt::check()?;
        }
        let deadline = self.start.plan.settings.deadline.filter(|_| !simulates);
        for (call, (index, next)) in calls.into_iter().zip(due.into_iter().zip(saves)) {
            // A worker that was cut off sets up again first, and no other waits for that.
            if is_first
                || simulates
                || self.tools.session.ready(std::slice::from_ref(&call), Duration::ZERO)?
            {
                self.tools.session.submit(call)?;
                self.tools.under_way.on_submitted(index, next, deadline);
            }
        }
        Ok(())
    }

    /// Waits a moment for a reply, and cuts off the calls that have missed the deadline.
    pub(super) fn poll_training(&mut self) -> Result<()> {
        let since = Instant::now();
        let reply = self.next_reply(TICK)?;
        let deadline = self.start.plan.settings.deadline.filter(|_| !self.start.plan.simulates);
        // Replies come in their order, so all that came before this time have been seen.
        let (seen_until, mut late) = (reply.as_ref().map_or(since, |reply| reply.at), Vec::new());
        reply.into_iter().try_for_each(|reply| self.tools.hear_of_training(reply))?;
        let (now, names, session) = (Instant::now(), &self.start.plan.names, &self.tools.session);
        for (index, open) in self.tools.under_way.open_calls().filter(|_| deadline.is_some()) {
            let was_late = open.timing.time_left(seen_until).is_zero();
            open.timing.on_poll(now);
            if was_late && open.timing.is_over(now, |index| session.held_up_until(&names[index])) {
                late.push((index, Fault::missed(open.timing.deadline).detail));
            }
        }
        late.into_iter().try_for_each(|(index, cause)| self.cut_off(index, &cause))
    }
}
