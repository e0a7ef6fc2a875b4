//! Scores the new model, on clients and on the coordinator. A failure here costs no training.

use std::collections::BTreeMap;

use redpoll_runner::Session;
use redpoll_tensor::interrupt;

use super::{COORDINATOR, Draft, Phase};
use crate::client::guarded;
use crate::settings::share_of;
use crate::{Error, Result, seeds};

pub(super) fn evaluate(draft: &mut Draft<'_>, session: &mut dyn Session) -> Result<()> {
    if draft.round.number.checked_rem(draft.plan.settings.evaluate_every) == Some(0) {
        on_clients(draft, session)?;
        on_coordinator(draft)?;
    }
    Ok(())
}

fn on_clients(draft: &mut Draft<'_>, session: &mut dyn Session) -> Result<()> {
    let (settings, names) = (&draft.plan.settings, &draft.plan.names);
    let count = share_of(settings.evaluate_fraction, names.len());
    if count == 0 || draft.plan.hooks.app.evaluate.is_none() {
        return Ok(());
    }
    let picked =
        seeds::pick(settings.seed, draft.round.number, Phase::Evaluate.name(), names, count);
    let (mut scores, mut failures) = (BTreeMap::new(), Vec::new());
    draft.ask(session, Phase::Evaluate, &picked, 0, |place, answer| {
        match answer {
            Ok(answer) => scores.extend(answer.score.map(|score| (place, score))),
            Err(cause) => failures.push((place, cause)),
        }
        Ok(0)
    })?;
    draft.round.add_scores(Phase::Evaluate, names, &scores);
    for (place, cause) in failures {
        draft.round.add_failure(&names[place], format!("in evaluate: {cause}"));
    }
    Ok(())
}

fn on_coordinator(draft: &mut Draft<'_>) -> Result<()> {
    let Some(test) = &draft.plan.hooks.app.test else { return Ok(()) };
    let result = match draft.plan.context(seeds::TEST, draft.round.number, draft.config) {
        Ok(mut context) => guarded(|| test(draft.round.model.clone(), &mut context)),
        Err(Error::Hook { fault, .. }) => Err(fault),
        Err(other) => return Err(other),
    };
    // Ctrl-C in the hook is no failure of the test.
    interrupt::check()?;
    match result {
        Ok(metrics) => {
            draft
                .round
                .metrics
                .extend(metrics.into_iter().map(|(name, x)| (format!("test.{name}"), x)));
        }
        Err(fault) => draft.round.add_failure(COORDINATOR, format!("in test: {}", fault.detail)),
    }
    Ok(())
}
