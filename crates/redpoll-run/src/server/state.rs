//! A round under way: its roster, its clients' accepted state, and what it has recorded so far.

use std::borrow::Cow;
use std::path::Path;
use std::time::Instant;

use redpoll_aggregate::Aggregator;
use redpoll_runner::Session;
use redpoll_tensor::Dict;

use crate::error::clients_named;
use crate::plan::Plan;
use crate::policy::{CallPolicy, CallRules, Goal};
use crate::report::seconds;
use crate::saves::{Saves, Slots};
use crate::{Phase, Round};

/// What a round starts from.
pub(crate) struct RoundStart<'a> {
    pub(crate) plan: &'a Plan,
    pub(crate) number: u64,
    pub(crate) config: &'a Dict,
    /// The accepted saves of clients' state.
    pub(crate) saves: Saves,
    pub(crate) slots: Slots<'a>,
    /// The saves that were committed before this coordinator started. A site has none.
    pub(crate) resumed_with: Option<&'a Saves>,
    /// Whether all clients may sit it out, as a site's may.
    pub(crate) may_be_empty: bool,
    /// Where updates wait that don't fit in memory.
    pub(crate) scratch: &'a Path,
}

/// Calls one round's clients. `train` and `evaluate` are in `replies.rs`.
pub(crate) struct Server<'a> {
    pub(super) start: RoundStart<'a>,
    pub(super) session: &'a mut dyn Session,
    /// It holds the last round's model and the strategy's state. Without one, `train` makes one.
    pub(super) aggregator: &'a mut Option<Aggregator>,
    /// The roster, which grows if it is open.
    pub(super) names: Cow<'a, [String]>,
    /// The last `train`, until it has been recorded. Combining its updates may yet refuse some.
    pub(super) training: Option<CallPolicy<'a>>,
    pub(super) began: Instant,
    pub(crate) round: Round,
}

/// What a round leaves behind.
pub(crate) struct RoundEnd {
    pub(crate) round: Round,
    pub(crate) saves: Saves,
    /// The roster, if it is open.
    pub(crate) roster: Option<Vec<String>>,
}

impl<'a> Server<'a> {
    pub(crate) fn new(
        start: RoundStart<'a>,
        session: &'a mut dyn Session,
        aggregator: &'a mut Option<Aggregator>,
    ) -> Self {
        let (names, began) = (Cow::Borrowed(&start.plan.names[..]), Instant::now());
        let round = Round { number: start.number, ..Round::default() };
        Self { start, session, aggregator, names, training: None, began, round }
    }

    /// The policy of a new call of `phase`.
    pub(super) fn policy(&self, phase: Phase) -> CallPolicy<'a> {
        let RoundStart { plan, number, may_be_empty, .. } = self.start;
        let settings = &plan.settings;
        let (goal, fraction) = match phase {
            Phase::Train => {
                (Goal::Updates { strategy: &settings.strategy, may_be_empty }, settings.fraction)
            }
            Phase::Evaluate => (Goal::Scores, settings.evaluate_fraction),
        };
        CallPolicy::new(CallRules {
            goal,
            seed: (settings.seed, number, phase.name()),
            fraction,
            quorum: settings.quorum,
            deadline: settings.deadline.filter(|_| !self.session.simulates()),
            retries: settings.retries,
            is_open: plan.is_open,
        })
    }

    /// Records the last `train` in the round, and accepts the state that its clients have saved.
    pub(super) fn record_training(&mut self) {
        let Some(results) = self.training.take().map(CallPolicy::into_results) else { return };
        let (round, names) = (&mut self.round, &self.names);
        round.clients = results.scores.keys().map(|index| names[*index].clone()).collect();
        round.add_scores(Phase::Train, names, &results.scores);
        round.failures = results.named_failures(names);
        let mut unstamped = Vec::new();
        for (index, save) in results.succeeded {
            let Some(save) = save else { continue };
            unstamped.extend(save.stamp.is_none().then_some(&names[index]));
            self.start.saves.insert(names[index].clone(), save);
        }
        if !unstamped.is_empty() && self.start.plan.is_new("unstamped saves") {
            round.warnings.push(format!(
                "upgrade Redpoll at {}: the first release keeps no ctx.state for backups, and may mix up the state of a run and its copy",
                clients_named(&unstamped)
            ));
        }
    }

    /// Ends the round. Nothing of it lasts until it is committed.
    pub(crate) fn finish(mut self) -> RoundEnd {
        self.record_training();
        let (mut round, plan) = (self.round, self.start.plan);
        round.seconds = seconds(self.began.elapsed());
        round.add_warnings(plan);
        let roster = plan.is_open.then(|| self.names.into_owned());
        RoundEnd { round, saves: self.start.saves, roster }
    }
}
