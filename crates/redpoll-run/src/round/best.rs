//! Which round has the best model, by `keep_best`.

use redpoll_sys::text;

use crate::folder::{Best, RunFolder};
use crate::plan::Plan;
use crate::{Result, Round};

/// How many evaluations there have been without a new `best`, given that count `before` this `round`.
pub(super) fn evaluations_since(
    plan: &Plan,
    round: &Round,
    best: Option<&Best>,
    before: u64,
) -> Result<u64> {
    let goal = plan.settings.goal(&plan.hooks.app)?;
    let is_scored = goal.is_some_and(|(metric, _)| round.metrics.contains_key(metric));
    Ok(if best.is_some_and(|it| it.round == round.number) {
        0
    } else {
        before + u64::from(is_scored)
    })
}

/// The best round so far, given the `checksum` of this round's model. A tie keeps the earlier.
pub(super) fn after(
    plan: &Plan,
    folder: &RunFolder,
    round: &mut Round,
    checksum: u32,
    best: Option<Best>,
) -> Result<Option<Best>> {
    let (Some(goal), Some((metric, more_is_better))) =
        (&plan.settings.keep_best, plan.settings.goal(&plan.hooks.app)?)
    else {
        return Ok(best);
    };
    let number = round.number;
    let Some(&value) = round.metrics.get(metric) else {
        let phase = metric.split_inclusive('.').next().unwrap_or_default();
        let others: Vec<_> = round.metrics.keys().filter(|name| name.starts_with(phase)).collect();
        if !others.is_empty() && best.is_none() {
            let (metric, others) = (text::line(metric), text::some_of(&others));
            round
                .warnings
                .push(format!("keep_best: round {number} has no {metric}, only {others}"));
        }
        return Ok(best);
    };
    let wins = match best.as_ref().filter(|best| best.goal == *goal) {
        Some(best) if more_is_better => value > best.value,
        Some(best) => value < best.value,
        None => !value.is_nan(),
    };
    if !wins {
        return Ok(best);
    }
    if let Some(why) = objection(round, metric) {
        round.warnings.push(format!("keep_best: round {number} can't be the best: {why}"));
        return Ok(best);
    }
    if let Some(old) = best.filter(|best| best.goal != *goal) {
        let kept = folder.keep_best_aside(old.round)?;
        round.warnings.push(format!(
            "keep_best has changed, and counts from round {number} on. The best model by {} is kept as {}",
            text::line(&old.goal), text::path(&kept)
        ));
    }
    Ok(Some(Best { goal: goal.clone(), round: number, value, checksum: Some(checksum) }))
}

/// Why the round's `metric` rests on too few clients to be compared with other rounds'.
fn objection(round: &Round, metric: &str) -> Option<String> {
    let values = || round.client_metrics.values().filter_map(|own| own.get(metric));
    let (count, finite) = (values().count(), values().filter(|value| value.is_finite()).count());
    if 2 * finite < count && !round.pooled.contains_key(metric) {
        return Some(format!(
            "{} is finite at only {finite} of {count} clients",
            text::line(metric)
        ));
    }
    round.evaluation_shortfall.clone().filter(|_| metric.starts_with("evaluate."))
}
