//! A round under way: whom it picks, and how it calls them.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Instant;

use redpoll_runner::roll::enlist;
use redpoll_runner::{Call, Session, gather};
use redpoll_tensor::{Dict, Model};

use super::{Phase, Progress, Round};
use crate::client::messages::{Answer, Orders, Task};
use crate::plan::Plan;
use crate::watch::Status;
use crate::{Result, seeds};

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
    /// How many saves of each client's state are accepted, this round's included.
    pub(crate) saves: BTreeMap<String, u64>,
    pub(crate) round: Round,
}

impl<'a> Draft<'a> {
    pub(crate) fn new(
        plan: &'a Plan,
        number: u64,
        model: Model,
        config: &'a Dict,
        saves: BTreeMap<String, u64>,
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
        let calls = places.iter().map(|&index| {
            let target = self.names[index].clone();
            let task = Task { index, saves: self.saves.get(&target).copied().unwrap_or(0) };
            let (function, argument) = (phase.name(), task.into_value());
            Call { id: index, target, function, argument, shared: shared.clone() }
        });
        let read = |value| {
            let mut answer = Answer::from_value(value).map_err(|error| error.to_string())?;
            if let Some((score, most)) = answer.score.as_mut().zip(settings.max_samples) {
                score.samples = score.samples.min(most);
            }
            Ok(answer)
        };
        let (mut out, calls): (BTreeSet<_>, Vec<_>) =
            (places.iter().copied().collect(), calls.collect());
        self.report(phase, places.len(), &out);
        gather(session, calls, settings.deadline, needed, |place, time, result| {
            out.remove(&place);
            self.report(phase, places.len(), &out);
            let (is_good, needed) = settle(place, &self.names[place], result.and_then(read))?;
            let [start, end] = [time.start, time.end]
                .map(|at| super::seconds(at.saturating_duration_since(self.start)));
            let stints = self.round.timeline.entry(self.names[place].clone()).or_default();
            stints.drain(..stints.len().saturating_sub(MAX_STINTS - 1));
            stints.push((phase.name(), start, end, is_good));
            Ok(needed)
        })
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
