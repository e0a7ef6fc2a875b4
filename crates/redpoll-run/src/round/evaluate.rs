//! Scores the new model, on clients and on the coordinator. A failure here costs no training.

use std::collections::BTreeMap;

use redpoll_runner::Session;
use redpoll_sys::interrupt;

use super::{COORDINATOR, Draft, Phase};
use crate::client::guarded;
use crate::client::messages::limit_metrics;
use crate::settings::{quorum_of, share_of};
use crate::{Error, Result, seeds};

pub(super) fn evaluate(draft: &mut Draft<'_>, session: &mut dyn Session) -> Result<()> {
    if draft.round.number.checked_rem(draft.plan.settings.evaluate_every) == Some(0) {
        evaluate_on_clients(draft, session)?;
        on_coordinator(draft)?;
    }
    Ok(())
}

/// Gives the samples of all scores together.
pub(crate) fn evaluate_on_clients(draft: &mut Draft<'_>, session: &mut dyn Session) -> Result<u64> {
    let share = draft.plan.settings.evaluate_fraction;
    if share == 0.0 || draft.plan.hooks.app.evaluate.is_none() {
        return Ok(0);
    }
    let available = draft.available(session, false)?;
    let count = share_of(share, available.len());
    let picked = draft.pick(Phase::Evaluate, available, count);
    let (mut scores, mut failures) = (BTreeMap::new(), Vec::new());
    draft.ask(session, Phase::Evaluate, &picked, 0, |place, _, answer| {
        let is_good = answer.is_ok();
        match answer {
            Ok(answer) => scores.extend(answer.score.map(|score| (place, score))),
            Err(cause) => failures.push((place, cause)),
        }
        Ok((is_good, 0))
    })?;
    let (succeeded, quorum) =
        (picked.len() - failures.len(), quorum_of(draft.plan.settings.quorum, picked.len()));
    if succeeded < quorum && !picked.is_empty() {
        let shortfall = format!(
            "{succeeded} of {} clients evaluated, and the quorum is {quorum}",
            picked.len()
        );
        draft.round.evaluation_shortfall = Some(shortfall);
    }
    let names = &draft.names;
    draft.round.add_scores(Phase::Evaluate, names, &scores);
    for (place, cause) in failures {
        draft.round.add_failure(&names[place], format!("in evaluate: {cause}"));
    }
    Ok(scores.values().fold(0, |sum, score| score.samples.saturating_add(sum)))
}

fn on_coordinator(draft: &mut Draft<'_>) -> Result<()> {
    let Some(test) = &draft.plan.hooks.app.test else { return Ok(()) };
    let result = match draft.plan.context(seeds::TEST, draft.round.number, draft.config) {
        Ok(mut context) => guarded(|| test(draft.round.model.clone(), &mut context))
            .map(|metrics| (metrics, context.skipped_metrics)),
        Err(Error::Hook { fault, .. }) => Err(fault),
        Err(other) => return Err(other),
    };
    // Ctrl-C in the hook is no failure of the test.
    interrupt::check()?;
    match result {
        Ok((mut metrics, mut skipped)) => {
            limit_metrics(&mut metrics, &mut skipped);
            draft
                .round
                .skipped
                .extend(skipped.into_iter().map(|why| ((seeds::TEST, why), Vec::new())));
            draft
                .round
                .metrics
                .extend(metrics.into_iter().map(|(name, x)| (format!("test.{name}"), x)));
        }
        Err(fault) if fault.disk_error.is_some() => {
            return Err(Error::Hook { hook: seeds::TEST, fault });
        }
        Err(fault) => draft.round.add_failure(COORDINATOR, format!("in test: {}", fault.detail)),
    }
    Ok(())
}
