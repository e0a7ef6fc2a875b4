//! Does the I/O of an asynchronous run's calls: picks their clients, submits them, and polls for replies.
//!
//! A real worker's call is submitted as soon as it begins. A simulation knows beforehand when each call
//! ends, so it executes only the next few, and keeps few answers waiting however many clients train.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use redpoll_aggregate::Baseline;
use redpoll_runner::Call;
use redpoll_sys::interrupt::{self, TICK};
use redpoll_worker::client::details::CUSTOM_TRAIN;
use redpoll_worker::client::messages::ClientInput;
use redpoll_worker::client::save::{Save, Stamp};
use redpoll_worker::{Fault, seeds};

use super::clock::TimedTry;
use super::delivery::CallDelivery;
use super::input::{CallInput, SharedInput, TrySettings};
use super::request::ForClients;
use super::state::ServerCore;
use super::under_way::{CallProgress, UnderWay};
use crate::folder::RecordedCall;
use crate::{Phase, Result};

/// How often the run looks which real workers are there.
const LOOK: Duration = Duration::from_secs(1);

/// A call whose worker has been away for so long is given up, if another client can take its place.
const LONGEST_ABSENCE: Duration = Duration::from_secs(10);

impl ServerCore {
    /// Begins calls until `concurrency` are under way, of idle clients that are not `resting`.
    pub(super) fn begin_calls(
        &mut self,
        concurrency: usize,
        resting: &BTreeSet<usize>,
    ) -> Result<()> {
        if !self.start.plan.simulates {
            self.look_for_workers(concurrency, resting)?;
        }
        if self.tools.under_way.calls.len() >= concurrency {
            return Ok(());
        }
        let (under_way, roster) = (&self.tools.under_way, self.start.plan.names.len());
        let mut excluded: Vec<_> = under_way.calls.keys().chain(resting).copied().collect();
        // If nobody is there, absent workers are called, and the runner says whom it waits for.
        if let Some((present, _)) =
            under_way.present.as_ref().filter(|(present, _)| !present.is_empty())
        {
            excluded.extend((0..roster).filter(|index| !present.contains(index)));
        }
        excluded.sort_unstable();
        excluded.dedup();
        while self.tools.under_way.calls.len() < concurrency && excluded.len() < roster {
            let mut stream = seeds::stream(
                self.start.plan.settings.seed,
                self.tools.under_way.begun,
                "asynchronous",
                "",
            );
            let rank = (seeds::next_word(&mut stream) % (roster - excluded.len()) as u64) as usize;
            // The idle client of that rank comes after this many excluded ones.
            let skipped = excluded
                .iter()
                .enumerate()
                .take_while(|(before, index)| **index <= rank + before)
                .count();
            excluded.insert(skipped, rank + skipped);
            self.begin_call(rank + skipped)?;
        }
        Ok(())
    }

    fn begin_call(&mut self, index: usize) -> Result<()> {
        let (client, round) = (self.start.plan.names[index].clone(), self.start.number);
        let count = self.tools.under_way.count_call(&client);
        let timed = TimedTry { round, call: count, failed_tries: 0, config: &self.start.config };
        let ending = self.start.clock.map(|clock| clock.end_of(&self.start.plan, index, &timed));
        let (end, fault) = ending.transpose()?.unzip();
        let failure = fault.flatten().map(|fault| fault.detail);
        if self.start.plan.simulates && failure.is_none() {
            let model = self.shared_input(round)?.and_then(|shared| shared.model);
            self.round.bytes_down += self.tools.downlink.send_to_simulated(index, model.as_deref());
        }
        self.tools.under_way.add(index, RecordedCall { client, round, count, end, failure });
        Ok(())
    }

    /// Finds out who is there, and gives up calls whose workers have left while others are idle.
    fn look_for_workers(&mut self, concurrency: usize, resting: &BTreeSet<usize>) -> Result<()> {
        let (under_way, is_open) = (&self.tools.under_way, self.start.plan.is_open);
        let is_idle = under_way.calls.is_empty();
        // A fixed roster's first calls give its workers the time to show up.
        if !is_open && !under_way.has_submitted
            || under_way
                .present
                .as_ref()
                .is_some_and(|(all, at)| at.elapsed() < LOOK && !(is_idle && all.is_empty()))
        {
            return Ok(());
        }
        let present: BTreeSet<_> = match is_open {
            true => self.available(is_idle)?.into_iter().collect(),
            false => {
                let names = self.tools.session.presence()?.map(|it| it.names).unwrap_or_default();
                names.iter().filter_map(|name| self.index_of(name)).collect()
            }
        };
        let under_way = &mut self.tools.under_way;
        let idle =
            present.iter().filter(|it| !under_way.calls.contains_key(it) && !resting.contains(it));
        let spare = idle.count().saturating_sub(concurrency.saturating_sub(under_way.calls.len()));
        let mut gone = Vec::new();
        for (index, open) in under_way.open_calls() {
            open.absent_since =
                (!present.contains(&index)).then(|| open.absent_since.unwrap_or_else(Instant::now));
            gone.extend(
                open.absent_since.filter(|since| since.elapsed() > LONGEST_ABSENCE).map(|_| index),
            );
        }
        under_way.present = Some((present, Instant::now()));
        gone.into_iter()
            .take(spare)
            .try_for_each(|index| self.cut_off(index, "its worker is not there"))
    }

    fn cut_off(&mut self, index: usize, cause: &str) -> Result<()> {
        let obstacle = self.tools.session.obstacle(&self.start.plan.names[index]);
        self.tools.under_way.give_up(index, &obstacle.map_or(cause.into(), |why| why.to_string()));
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

    /// What the calls that began in `round` share, unless they are too stale.
    fn shared_input(&mut self, round: u64) -> Result<Option<SharedInput>> {
        let roster = self.start.plan.names.len();
        let Some(start) = self.tools.under_way.starts.get(&round) else { return Ok(None) };
        if let Some((shared, _)) = start.shared.as_ref().filter(|(_, then)| *then == roster) {
            return Ok(Some(shared.clone()));
        }
        let settings = TrySettings { round, ..self.try_settings_with(start.config.clone(), true) };
        let mut input = Self::training_input(&start.baseline);
        input.compress = self.compression_for(&input)?;
        let shared = input.shared_by_all(&settings)?;
        self.tools
            .under_way
            .starts
            .entry(round)
            .and_modify(|start| start.shared = Some((shared.clone(), roster)));
        Ok(Some(shared))
    }

    /// The call of the client at `index`, and the save that it is to make. `None` if it is too stale.
    fn training_call(&mut self, index: usize) -> Result<Option<(Call, Save)>> {
        let RecordedCall { client, round, count, .. } =
            self.tools.under_way.calls[&index].record.clone();
        let Some(shared) = self.shared_input(round)? else { return Ok(None) };
        let key = self.start.plan.simulates.then(|| self.key_of_simulated_clients()).transpose()?;
        let own =
            self.client_input(index, Stamp::new(self.start.number)?, key.as_ref(), (round, count));
        let (next, own) = (own.next.clone(), ClientInput { count: Some(count), ..own });
        Ok(Some((shared.into_call(UnderWay::id_of(index), &client, CUSTOM_TRAIN, own), next)))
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
        let (mut calls, mut owners) = (Vec::new(), Vec::new());
        for index in due {
            match self.training_call(index)? {
                Some((call, next)) => {
                    calls.push(call);
                    owners.push((index, next));
                }
                None if simulates => {}
                None => self.tools.under_way.give_up(index, "it is too stale"),
            }
        }
        let is_first = !self.tools.under_way.has_submitted;
        while is_first && !calls.is_empty() && !self.tools.session.ready(&calls, TICK)? {
            interrupt::check()?;
        }
        let deadline = self.start.plan.settings.deadline.filter(|_| !simulates);
        for (call, (index, next)) in calls.into_iter().zip(owners) {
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
