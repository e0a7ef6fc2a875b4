//! Which clients have succeeded so far, by their indices in the roster, and whether that is enough.

use std::collections::BTreeMap;

use redpoll_aggregate::Strategy;
use redpoll_worker::Score;
use redpoll_worker::client::save::Save;

use crate::shares::quorum_of;

/// What a phase is to bring.
#[derive(Clone)]
pub(crate) enum Goal {
    /// A quorum, with enough replies for the `strategy`. With none at all if the call `may_be_empty`.
    Updates { strategy: Strategy, may_be_empty: bool },
    /// Whatever scores there are. No absent client is waited for, and nobody is tried again.
    Scores,
}

/// An answer that has been accepted.
#[derive(Default)]
pub(crate) struct Success {
    /// `None` if the client sat out.
    pub(crate) score: Option<Score>,
    /// The new save of its state, if it has made one.
    pub(crate) save: Option<Save>,
}

pub(crate) struct Quorum {
    goal: Goal,
    /// The share of the picked clients that must succeed.
    share: f64,
    /// The fewest replies that can be combined, unless there are none.
    pub(super) least: usize,
    pub(crate) picked: usize,
    /// The clients that have succeeded, each with the new save of its state if it has made one.
    pub(crate) succeeded: BTreeMap<usize, Option<Save>>,
    /// The scores of the clients that succeeded and did not sit out. A query's have no samples.
    pub(crate) scores: BTreeMap<usize, Score>,
    pub(crate) failures: BTreeMap<usize, String>,
}

impl Quorum {
    pub(super) fn new(goal: Goal, share: f64) -> Self {
        let (succeeded, scores, failures) = <_>::default();
        Self { goal, share, least: 0, picked: 0, succeeded, scores, failures }
    }

    /// How many clients must succeed.
    pub(crate) fn count(&self) -> usize {
        quorum_of(self.share, self.picked)
    }

    /// Whether the round goes on, whatever comes of the phase.
    pub(crate) fn is_optional(&self) -> bool {
        matches!(self.goal, Goal::Scores)
    }

    /// How many of the clients that have succeeded may yet be lost.
    pub(crate) fn spare(&self) -> usize {
        self.succeeded.len().saturating_sub(if self.is_optional() { 0 } else { self.count() })
    }

    /// Records a client's result, in place of an earlier one.
    pub(super) fn add(&mut self, client: usize, result: Result<Success, String>) {
        match result {
            Ok(Success { score, save }) => {
                self.failures.remove(&client);
                self.succeeded.insert(client, save);
                self.scores.extend(score.map(|score| (client, score)));
            }
            Err(cause) => {
                self.succeeded.remove(&client);
                self.scores.remove(&client);
                self.failures.insert(client, cause);
            }
        }
    }

    /// Why the updates can't be combined, however many clients have succeeded.
    fn too_few_updates(&self) -> Option<String> {
        let Goal::Updates { strategy, may_be_empty } = &self.goal else { return None };
        match self.scores.len() {
            0 if *may_be_empty => None,
            0 => Some("every client that succeeded sat it out".to_owned()),
            updates if updates < self.least => Some(format!(
                "{updates} clients have a reply for its sum, and min is {}",
                self.least
            )),
            updates => strategy.check_count(updates).err().map(|error| error.to_string()),
        }
    }

    /// How many more must succeed. Too few updates call for one more, as often as it takes.
    pub(super) fn lacking(&self) -> usize {
        match self.goal {
            Goal::Scores => 0,
            Goal::Updates { .. } => (self.count().saturating_sub(self.succeeded.len()))
                .max(self.too_few_updates().is_some().into()),
        }
    }

    /// Why the goal is not reached.
    pub(crate) fn shortfall(&self) -> Option<String> {
        let (count, picked, quorum) = (self.succeeded.len(), self.picked, self.count());
        match self.goal {
            Goal::Updates { .. } if count < quorum => {
                Some(format!("{count} of {picked} clients succeeded, and the quorum is {quorum}"))
            }
            _ => self.too_few_updates(),
        }
    }

    /// Before another try: if fewer clients have succeeded or are `available` than were picked, the
    /// quorum is a share of that smaller number.
    pub(super) fn shrink_to(&mut self, available: &[usize]) {
        let others = available.iter().filter(|client| !self.succeeded.contains_key(client));
        self.picked = self.picked.min(self.succeeded.len() + others.count());
    }

    /// Before another try: clients that sat out are asked again, if it is updates that are lacking.
    pub(super) fn reopen(&mut self) {
        if self.succeeded.len() >= self.count() {
            self.succeeded.retain(|client, _| self.scores.contains_key(client));
        }
    }

    /// Each failed client's cause, by its name in the roster `names`.
    pub(crate) fn named_failures(&self, names: &[String]) -> BTreeMap<String, String> {
        self.failures.iter().map(|(index, cause)| (names[*index].clone(), cause.clone())).collect()
    }
}
