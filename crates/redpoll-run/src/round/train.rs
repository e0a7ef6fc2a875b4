//! Has the picked clients train until there is a quorum, and combines their updates.

use std::collections::BTreeMap;

use redpoll_aggregate::{Aggregator, Error as AggregateError, Update};

use super::{Draft, Phase};
use crate::client::messages::Answer;
use crate::run::Active;
use crate::settings::{quorum_of, share_of};
use crate::{Result, RoundFailed, seeds};

pub(super) fn train(draft: &mut Draft<'_>, active: &mut Active) -> Result<()> {
    let (settings, names, number) = (&draft.plan.settings, &draft.plan.names, draft.round.number);
    let count = share_of(settings.fraction, names.len());
    let needed = quorum_of(settings.quorum, count);
    let mut waiting = seeds::pick(settings.seed, number, Phase::Train.name(), names, count);
    let (mut scores, mut failures, mut saved) = (BTreeMap::new(), BTreeMap::new(), Vec::new());

    // What the round lacks, if so many clients have failed and so many have given updates.
    let shortfall = |failed: usize, updates: usize| {
        if count - failed < needed {
            Some(format!(
                "{} of {count} clients succeeded, and the quorum is {needed}",
                count - failed
            ))
        } else if updates == 0 {
            Some("every client that succeeded sat it out".to_owned())
        } else {
            settings.strategy.check_count(updates).err().map(|error| error.to_string())
        }
    };
    // How many more must succeed. Too few updates call for one more, as often as it takes.
    let lacking = |succeeded: usize, updates: usize| {
        let has_too_few = updates == 0 || settings.strategy.check_count(updates).is_err();
        needed.saturating_sub(succeeded).max(has_too_few.into())
    };
    for retries_left in (0..=settings.retries).rev() {
        let mut succeeded = count - waiting.len();
        let lack = lacking(succeeded, scores.len());
        failures.clear();
        draft.ask(active.session.as_mut(), Phase::Train, &waiting, lack, |place, answer| {
            let accepted = match answer {
                Ok(answer) => accept(&mut active.aggregator, &names[place], answer)?,
                Err(cause) => Err(cause),
            };
            match accepted {
                Ok(answer) => {
                    succeeded += 1;
                    saved.extend(answer.saved.then_some(place));
                    scores.extend(answer.score.map(|score| (place, score)));
                }
                Err(cause) => drop(failures.insert(place, cause)),
            }
            Ok(lacking(succeeded, scores.len()))
        })?;
        waiting = failures.keys().copied().collect();
        let Some(reason) = shortfall(failures.len(), scores.len()) else { break };
        if retries_left == 0 || waiting.is_empty() {
            let failures = failures.into_iter().map(|(place, cause)| (names[place].clone(), cause));
            return Err(RoundFailed { round: number, reason, failures: failures.collect() }.into());
        }
    }

    let result = active.aggregator.aggregate()?;
    let round = &mut draft.round;
    (round.model, round.samples) = (result.model, result.samples);
    round.clients = scores.keys().map(|place| names[*place].clone()).collect();
    round.add_scores(Phase::Train, names, &scores);
    failures.into_iter().for_each(|(place, cause)| round.add_failure(&names[place], cause));
    saved.into_iter().for_each(|place| *draft.saves.entry(names[place].clone()).or_default() += 1);
    Ok(())
}

/// Gives the aggregator the answer's update, if it has one. The inner error is the client's.
fn accept(
    aggregator: &mut Aggregator,
    client: &str,
    mut answer: Answer,
) -> Result<Result<Answer, String>> {
    let Some(score) = &answer.score else { return Ok(Ok(answer)) };
    let update = Update::new(answer.model.take().unwrap_or_default(), score.samples);
    match aggregator.contribute(client, &update) {
        Ok(()) => Ok(Ok(answer)),
        Err(AggregateError::BadUpdate(bad)) => {
            Ok(Err(format!("its update is refused: {}", bad.cause())))
        }
        Err(other) => Err(other.into()),
    }
}
