//! A round under way: whom it picks, and how it calls them.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use redpoll_runner::roll::enlist;
use redpoll_runner::{Call, Fault, Session, gather};
use redpoll_tensor::{Dict, Model};

use super::{Phase, Progress, Round};
use crate::client::loss::Loss;
use crate::client::messages::{Answer, Orders, Task};
use crate::plan::Plan;
use crate::saves::{Saves, Slots, Stamp};
use crate::watch::Status;
use crate::{Result, RoundFailed, seeds};

/// The calls of one client that a round's timeline keeps, since tries may have no end.
const MAX_STINTS: usize = 16;
/// So many clients that are still out are few enough to name.
const FEW: usize = 5;

pub(crate) struct Draft<'a> {
    pub(crate) start: Instant,
    pub(super) plan: &'a Plan,
    pub(super) config: &'a Dict,
    /// The roster, which grows if it `is_open`.
    pub(crate) names: Cow<'a, [String]>,
    pub(super) is_open: bool,
    /// Whether all may sit it out, as a site's clients may.
    pub(crate) may_be_empty: bool,
    /// The accepted saves of clients' state, this round's included.
    pub(crate) saves: Saves,
    slots: Slots<'a>,
    /// The saves that were committed before this coordinator started.
    pub(super) resumed_with: Option<&'a Saves>,
    pub(crate) round: Round,
}

impl<'a> Draft<'a> {
    pub(crate) fn new(
        plan: &'a Plan,
        number: u64,
        model: Model,
        config: &'a Dict,
        saves: Saves,
        slots: Slots<'a>,
    ) -> Self {
        let round = Round { number, model, ..Round::default() };
        Self {
            start: Instant::now(),
            plan,
            config,
            names: Cow::Borrowed(&plan.names),
            is_open: plan.is_open,
            may_be_empty: false,
            saves,
            slots,
            resumed_with: None,
            round,
        }
    }

    /// The places in the roster from which clients are picked: all of them or, if it is open, those
    /// of the workers that are there. If it `waits`, they are as many as the run wants.
    pub(super) fn available(
        &mut self,
        session: &mut dyn Session,
        waits: bool,
    ) -> Result<Vec<usize>> {
        if !self.is_open {
            return Ok((0..self.names.len()).collect());
        }
        let least = if waits { self.plan.settings.clients.len() } else { 0 };
        let there = enlist(session, &[], (least, usize::MAX), &self.plan.notify)?;
        let known: HashMap<_, _> = self.names.iter().cloned().zip(0..).collect();
        let places = there.into_iter().flatten().map(|name| {
            known.get(&name).copied().unwrap_or_else(|| {
                self.names.to_mut().push(name);
                self.names.len() - 1
            })
        });
        Ok(places.collect())
    }

    pub(super) fn pick(&self, phase: Phase, among: Vec<usize>, count: usize) -> Vec<usize> {
        let (seed, number) = (self.plan.settings.seed, self.round.number);
        seeds::pick(seed, number, phase.name(), &self.names, among, count)
    }

    /// Calls the clients at `places`, and hands `settle` each one's place and name, with its answer
    /// or the cause of its failure. Clients that are not there are waited for while successes are
    /// `needed`. `settle` says whether that was a success, and how many more are needed.
    pub(super) fn ask(
        &mut self,
        session: &mut dyn Session,
        phase: Phase,
        places: &[usize],
        needed: usize,
        mut settle: impl FnMut(usize, &str, Result<Answer, String>) -> Result<(bool, usize)>,
    ) -> Result<()> {
        let orders = Orders {
            round: self.round.number,
            model: self.round.model.clone(),
            config: self.plan.config_of(phase, self.round.number, self.config)?,
            clients: self.is_open.then_some(self.names.len()),
        };
        let (shared, settings) = (Arc::new(orders.into_value()), &self.plan.settings);
        let (stamp, simulates) = (Stamp::new(self.round.number)?, session.simulates());
        let calls = places.iter().map(|&index| {
            let (target, argument) =
                (self.names[index].clone(), self.task(index, stamp).to_value());
            Call { id: index, target, function: phase.name(), argument, shared: shared.clone() }
        });
        let read = |value, task: Task| {
            let mut answer =
                Answer::from_value(value, task.next).map_err(|error| error.to_string())?;
            if let Some((score, most)) = answer.score.as_mut().zip(settings.max_samples) {
                score.samples = score.samples.min(most);
            }
            Ok(answer)
        };
        let (mut out, calls): (BTreeSet<_>, Vec<_>) =
            (places.iter().copied().collect(), calls.collect());
        self.report(phase, places.len(), &out);
        let mut lost = BTreeMap::new();
        gather::<crate::Error>(
            session,
            calls,
            settings.deadline,
            needed,
            |place, time, result| {
                out.remove(&place);
                self.report(phase, places.len(), &out);
                let result =
                    result.map_err(|fault| self.cause_of(place, fault, simulates, &mut lost));
                let answer = result.and_then(|value| read(value, self.task(place, stamp)));
                for reason in answer.iter().flat_map(|answer| &answer.skipped) {
                    self.round
                        .skipped
                        .entry((phase.name(), reason.clone()))
                        .or_default()
                        .push(self.names[place].clone());
                }
                let (is_good, needed) = settle(place, &self.names[place], answer)?;
                let [start, end] = [time.start, time.end]
                    .map(|at| super::seconds(at.saturating_duration_since(self.start)));
                let stints = self.round.timeline.entry(self.names[place].clone()).or_default();
                stints.drain(..stints.len().saturating_sub(MAX_STINTS - 1));
                stints.push((phase.name(), start, end, is_good));
                Ok(needed)
            },
        )?;
        if lost.is_empty() {
            return Ok(());
        }
        let reason = "clients lack the state that this run's rounds made".into();
        Err(RoundFailed { round: self.round.number, reason, failures: lost }.into())
    }

    fn task(&self, index: usize, stamp: Stamp) -> Task {
        let accepted = self.saves.get(&self.names[index]);
        Task {
            index,
            accepted: accepted.cloned(),
            next: self.slots.next(&self.names[index], accepted, stamp),
        }
    }

    /// What to say of a client's `fault`. If its state is lost through the run's own folder, and so
    /// by no fault of the client's, the round must not go on without it: it is added to `lost`.
    fn cause_of(
        &self,
        place: usize,
        fault: Fault,
        simulates: bool,
        lost: &mut BTreeMap<String, String>,
    ) -> String {
        let client = &self.names[place];
        let Some((loss, save)) = Loss::of_kind(&fault.kind).zip(self.saves.get(client)) else {
            return fault.detail;
        };
        let cause = loss.explain(save, simulates, self.plan.resets(client));
        // Only a save from before the resume can have been overwritten by another copy of the run.
        // A worker that claims this of a later save fails alone, and can't stop the run.
        let is_from_before = self.resumed_with.and_then(|saves| saves.get(client)) == Some(save);
        if simulates || loss == Loss::Overwritten && is_from_before {
            lost.insert(client.clone(), cause.clone());
        }
        cause
    }

    /// Shows that of so many `calls`, those of the clients at the places `out` have not ended.
    fn report(&self, phase: Phase, calls: usize, out: &BTreeSet<usize>) {
        let done = calls - out.len();
        (self.plan.on_progress)(Progress { phase, done, calls });
        let out = out
            .iter()
            .take(if out.len() <= FEW { FEW } else { 0 })
            .map(|place| self.names[*place].clone());
        let (round, phase, notice) = (self.round.number, phase.name().into(), String::new());
        self.plan.beacon.change(|status| {
            *status = Status { round, phase, done, calls, out: out.collect(), notice }
        });
    }
}
