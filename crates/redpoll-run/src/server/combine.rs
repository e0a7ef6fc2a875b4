//! Combines one call's replies: its updates by a strategy, and its extras or values by their sum.
//!
//! A reply that spoils the result is refused then. That costs only its client, if the quorum holds.

use redpoll_aggregate::sums::{ValueSum, sum_values};
use redpoll_aggregate::{Baseline, Error as AggregateError, Strategy, Update};
use redpoll_sys::text;
use redpoll_tensor::{Model, Value};

use super::accept::refusal;
use super::request::ForClients;
use super::results::CallResults;
use super::state::{Occasion, ServerCore};
use crate::conflicts::check_compression_for;
use crate::error::describe_failures;
use crate::privacy::check_strategy;
use crate::{Error, Phase, Result};

/// The client that a strategy is told the mean comes from, under privacy terms and in an asynchronous run.
pub(super) const MEAN: &str = "mean";

/// Clients by their indices, each with why its reply is refused.
pub(super) type Refusals = Vec<(usize, String)>;

fn invalid<T>(reason: impl Into<String>) -> Result<T> {
    Err(Error::Invalid(reason.into()))
}

/// The sum of the extras or values in `results`, and the clients that it leaves out.
pub(super) fn sum(results: &CallResults) -> Result<(Value, Refusals)> {
    let what = match results.phase {
        Phase::Train => "extra",
        Phase::Query => "value",
        Phase::Evaluate => return invalid("scores have no sum: their metrics are pooled already"),
    };
    results.check_visible("extras")?;
    if let Some(update) = results.summed() {
        return match &update.extra {
            Value::None => invalid("the updates have no extras to sum"),
            total => Ok((total.clone(), Refusals::new())),
        };
    }
    let clients = results.in_name_order();
    let read = |number: usize| Ok(results.kept[&clients[number]].extra.get()?);
    let ValueSum { total, left_out } = sum_values(clients.len(), read)?;
    let cause = |why| format!("{}: its {what}{why}", refusal(results.phase));
    let refusals: Refusals =
        left_out.into_iter().map(|(n, why)| (clients[n], cause(why))).collect();
    match total {
        _ if clients.is_empty() => Ok((Value::Int(0), refusals)),
        Some(Value::None) if refusals.is_empty() => invalid("the updates have no extras to sum"),
        Some(Value::None) => invalid("most of the updates have no extra to sum"),
        Some(total) => Ok((total, refusals)),
        None => Err(Error::NoSum(describe(results, refusals, "no reply can be summed"))),
    }
}

fn describe(results: &CallResults, refusals: Refusals, why: &str) -> String {
    let named = refusals.into_iter().map(|(index, cause)| (results.names[index].clone(), cause));
    format!("{}: {why}{}", results.subject, describe_failures(&named.collect()))
}

/// What `strategy` is to step from, given that the clients were `sent` these models.
fn baseline_for(
    strategy: &Strategy,
    sent: &ForClients<Baseline>,
    updates: &[Update],
) -> Result<Baseline> {
    if let Some(same) = sent.for_all() {
        return Ok((**same).clone());
    }
    if strategy.steps_from_model() {
        let name = strategy.name();
        return invalid(format!(
            "{name} steps from one model, but Each gave the clients their own"
        ));
    }
    let Some(first) = updates.first() else {
        return invalid("there is no update to aggregate, and Each has sent no one model");
    };
    match updates.iter().find(|it| it.model.paired_with(first.model.layout()).is_err()) {
        Some(other) => {
            let [one, other] =
                [first, other].map(|it| text::line(it.client.as_deref().unwrap_or("")));
            invalid(format!(
                "Each gave {one} and {other} models of different layouts: no strategy combines those"
            ))
        }
        None => Ok(Baseline::of_update(first)?),
    }
}

impl ServerCore {
    /// The new model, by `strategy`. If all clients sat out, the model that they were sent.
    pub(super) fn aggregate(
        &mut self,
        results: &mut CallResults,
        is_earlier: bool,
        strategy: &Strategy,
    ) -> Result<Model> {
        let Some(sent) = results.baseline.clone() else {
            return invalid(match results.phase {
                Phase::Train => {
                    "updates of a train with check=False can't be aggregated: combine them yourself"
                }
                _ => "only the replies of train can be aggregated",
            });
        };
        if strategy.sends_an_extra() && !results.sent_strategys_extra {
            return invalid(format!(
                "{} sends its control as the extra: make it the run's strategy, and give train one model and no extra",
                strategy.name()
            ));
        }
        check_strategy(strategy, &self.start.plan.terms)?;
        check_compression_for(strategy, &self.start.plan.settings)?;
        if let Some(baseline) = sent.for_all().filter(|_| results.sum.is_some()) {
            return self.aggregate_sum(results, strategy, baseline);
        }
        // A hook may have caught a lost quorum's error from an earlier `sum` or `aggregate`.
        results.check_quorum()?;
        loop {
            let clients = results.in_name_order();
            let updates =
                clients.iter().map(|index| results.update(*index, strategy.reads_extras()));
            let updates = updates.collect::<Result<Vec<_>>>()?;
            let baseline = baseline_for(strategy, &sent, &updates)?;
            if updates.is_empty() {
                return Ok(baseline.model().clone());
            }
            let refusals = match self.step(strategy, &baseline, &updates) {
                Ok((model, distances)) => {
                    results.has_moved_control |= strategy.sends_an_extra();
                    self.check_fednova_at_sites(strategy, &updates);
                    let measures = updates.iter().map(|update| update.samples).zip(distances);
                    results.combined = Some(clients.into_iter().zip(measures).collect());
                    return Ok(model);
                }
                Err(Error::Aggregate(error)) => culprits(error, strategy, &baseline, &updates)?,
                Err(error) => return Err(error),
            };
            let refusals = refusals.into_iter().map(|(number, why)| {
                (clients[number], format!("{}: {why}", refusal(Phase::Train)))
            });
            self.refuse(results, is_earlier, refusals.collect())?;
            match results.repeatable.take().filter(|_| !results.is_summed) {
                Some(input) => {
                    self.collect(&input, results)?;
                    self.accept_saves(results);
                    results.repeatable = Some(input);
                }
                None => results.check_quorum()?,
            }
        }
    }

    /// The new model, where `strategy` gets one update: the mean.
    fn aggregate_sum(
        &mut self,
        results: &mut CallResults,
        strategy: &Strategy,
        sent: &Baseline,
    ) -> Result<Model> {
        let Some(mut mean) = results.summed().cloned() else { return Ok(sent.model().clone()) };
        if strategy.is_fednova() != results.is_per_step {
            return invalid(
                "under secure, sites apply fednova before they mask: use it as the run's strategy and for each aggregate(), or not at all",
            );
        }
        let is_whole_roster = results.scores().len() == results.names.len();
        if strategy.sends_an_extra() && mean.site_clients > 1 && !is_whole_roster {
            return invalid(
                "under secure, scaffold can count the clients behind sites only if all sites train in each round",
            );
        }
        (mean.model, mean.client) =
            (sent.model().with_data(mean.model.data().to_vec()), Some(MEAN.into()));
        mean.metrics = results.metrics()?.metrics.clone();
        let (model, _) = self.step(strategy, sent, &[mean])?;
        results.has_moved_control |= strategy.sends_an_extra();
        Ok(model)
    }

    pub(super) fn step(
        &mut self,
        strategy: &Strategy,
        baseline: &Baseline,
        updates: &[Update],
    ) -> Result<(Model, Vec<f64>)> {
        let (plan, number, mut warnings) = (&self.start.plan, self.start.number, Vec::new());
        let (result, distances) = self.tools.strategies.step(strategy, |combiner| {
            let stepped = combiner.step_from(baseline, updates, (number, plan.names.len()));
            warnings = combiner.warnings().to_vec();
            stepped
        })?;
        self.round
            .warnings
            .extend(warnings.into_iter().filter(|it| number <= 1 && plan.is_new(it)));
        let model = result.model().clone();
        self.tools.checked_model = Some(result.into_sent());
        Ok((model, distances))
    }

    /// Warns if a hook aggregates sites' updates by FedNova: each site has already combined its clients'
    /// updates by another strategy.
    fn check_fednova_at_sites(&mut self, strategy: &Strategy, updates: &[Update]) {
        if strategy.is_fednova()
            && self.start.occasion == Occasion::Round
            && !self.start.plan.settings.strategy.is_fednova()
            && updates.iter().any(|update| update.site_clients > 1)
        {
            self.warn_once(
                "sites apply fednova to their own clients only if it is the run's strategy",
            );
        }
    }

    /// The sum of the extras or values in `results`, without those that it refuses.
    pub(super) fn sum(&mut self, results: &mut CallResults, is_earlier: bool) -> Result<Value> {
        let (total, refusals) = sum(results)?;
        if results.combined.is_some() && !refusals.is_empty() {
            self.warn_once(
                "sum() has refused a client whose update is in the model that aggregate() gave before: take the sum first",
            );
        }
        self.refuse(results, is_earlier, refusals)?;
        results.check_quorum()?;
        results.is_summed = true;
        Ok(total)
    }

    /// Takes clients out of `results`. `is_earlier` says that a later `train` has followed their call.
    fn refuse(
        &mut self,
        results: &mut CallResults,
        is_earlier: bool,
        refusals: Refusals,
    ) -> Result<()> {
        if is_earlier && !refusals.is_empty() {
            let why = "a later train has built on these clients' state, so they can't be left out";
            return invalid(describe(results, refusals, why));
        }
        for (index, cause) in refusals {
            // If a sum has counted the change of a client's state, that state must stay.
            if !results.is_summed {
                self.roll_back(results, index);
            }
            if results.phase != Phase::Train {
                self.round
                    .add_failure(&results.names[index], format!("in {}: {cause}", results.label));
            }
            results.refuse(index, cause);
        }
        Ok(())
    }
}

/// The updates that have caused `error`, by their numbers, or `error` if none has. One huge update can
/// make the result infinite.
pub(super) fn culprits(
    error: AggregateError,
    strategy: &Strategy,
    baseline: &Baseline,
    updates: &[Update],
) -> Result<Refusals> {
    let found: Refusals = match &error {
        AggregateError::BadUpdate(bad) => {
            // The error names only the first, but all may have made the same mistake.
            let cause = |update: &Update| match update.client.as_deref() == Some(bad.peer()) {
                true => Ok(Some(bad.cause().into())),
                false => baseline.lack_of(update, strategy),
            };
            let causes = updates.iter().map(cause).collect::<Result<Vec<_>, _>>()?;
            (0..).zip(causes).filter_map(|(number, cause)| Some((number, cause?))).collect()
        }
        AggregateError::Round(_) => {
            let outliers =
                baseline.outliers(&updates.iter().map(|it| &it.model).collect::<Vec<_>>())?;
            let why = format!("it lies far from the rest, and with it {error}");
            outliers.into_iter().map(|number| (number, why.clone())).collect()
        }
        _ => Vec::new(),
    };
    if found.is_empty() { Err(error.into()) } else { Ok(found) }
}
