//! Has the picked clients train until there is a quorum, and combines their updates.

use std::collections::BTreeMap;
use std::time::Duration;

use redpoll_aggregate::{Aggregator, Error as AggregateError, Strategy, Update};
use redpoll_runner::Session;
use redpoll_sys::interrupt;
use redpoll_sys::notice::Notices;

use super::{Draft, Phase};
use crate::client::messages::Answer;
use crate::error::describe_failures;
use crate::saves::Save;
use crate::settings::{quorum_of, share_of};
use crate::{Result, RoundFailed, Score};

/// What a round has got so far, by its clients' places in the roster. It does no I/O.
struct Harvest<'a> {
    strategy: &'a Strategy,
    picked: usize,
    quorum: usize,
    may_be_empty: bool,
    /// With the new save of each one's state, if it has made one.
    succeeded: BTreeMap<usize, Option<Save>>,
    /// Of those that gave updates.
    scores: BTreeMap<usize, Score>,
    failures: BTreeMap<usize, String>,
}

impl Harvest<'_> {
    fn add(&mut self, place: usize, answer: Result<Answer, String>) {
        match answer {
            Ok(answer) => {
                self.failures.remove(&place);
                self.succeeded.insert(place, answer.saved);
                self.scores.extend(answer.score.map(|score| (place, score)));
            }
            Err(cause) => {
                self.succeeded.remove(&place);
                self.scores.remove(&place);
                self.failures.insert(place, cause);
            }
        }
    }

    /// Why the updates can't be combined, however many clients have succeeded.
    fn too_few_updates(&self) -> Option<String> {
        match self.scores.len() {
            0 if self.may_be_empty => None,
            0 => Some("every client that succeeded sat it out".to_owned()),
            updates => self.strategy.check_count(updates).err().map(|error| error.to_string()),
        }
    }

    /// How many more must succeed. Too few updates call for one more, as often as it takes.
    fn lacking(&self) -> usize {
        self.quorum
            .saturating_sub(self.succeeded.len())
            .max(self.too_few_updates().is_some().into())
    }

    fn shortfall(&self) -> Option<String> {
        let Self { picked, quorum, .. } = self;
        match self.succeeded.len() {
            count if count < *quorum => {
                Some(format!("{count} of {picked} clients succeeded, and the quorum is {quorum}"))
            }
            _ => self.too_few_updates(),
        }
    }

    /// Before another try: the quorum is of no more than have succeeded or are `available`.
    fn shrink_to(&mut self, available: &[usize], share: f64) {
        let others = available.iter().filter(|place| !self.succeeded.contains_key(place));
        self.picked = self.picked.min(self.succeeded.len() + others.count());
        self.quorum = quorum_of(share, self.picked);
    }

    /// Before another try: those that sat out are asked again, if it is updates that are lacking.
    fn reopen(&mut self) {
        if self.succeeded.len() >= self.quorum {
            self.succeeded.retain(|place, _| self.scores.contains_key(place));
        }
    }

    fn named_failures(&self, names: &[String]) -> BTreeMap<String, String> {
        self.failures.iter().map(|(place, cause)| (names[*place].clone(), cause.clone())).collect()
    }
}

pub(crate) fn train(
    draft: &mut Draft<'_>,
    session: &mut dyn Session,
    aggregator: &mut Aggregator,
) -> Result<()> {
    let (settings, number) = (&draft.plan.settings, draft.round.number);
    let available = draft.available(session, true)?;
    let picked = share_of(settings.fraction, available.len());
    let mut harvest = Harvest {
        strategy: &settings.strategy,
        picked,
        quorum: quorum_of(settings.quorum, picked),
        may_be_empty: draft.may_be_empty,
        succeeded: BTreeMap::new(),
        scores: BTreeMap::new(),
        failures: BTreeMap::new(),
    };
    let mut waiting = draft.pick(Phase::Train, available, picked);
    let (first, mut notices) = (waiting.clone(), Notices::new(draft.plan.notify.clone()));
    for tries in 0.. {
        // A worker that has left is not waited for if a further try can take another.
        let waits = !draft.is_open || tries >= settings.retries;
        let needed = |harvest: &Harvest<'_>| if waits { harvest.lacking() } else { 0 };
        draft.ask(session, Phase::Train, &waiting, needed(&harvest), |place, client, answer| {
            let accepted = match answer {
                Ok(answer) => accept(aggregator, client, answer)?,
                Err(cause) => Err(cause),
            };
            let is_good = accepted.is_ok();
            harvest.add(place, accepted);
            Ok((is_good, needed(&harvest)))
        })?;
        let Some(reason) = combine(draft, &mut harvest, aggregator)? else { break };
        let failures = harvest.named_failures(&draft.names);
        if tries >= settings.retries {
            return Err(RoundFailed { round: number, reason, failures }.into());
        }
        let causes = describe_failures(&failures);
        notices.say(format!("round {number} is tried again: {reason}{causes}"));
        interrupt::sleep(pause_after(tries))?;
        let mut candidates =
            if draft.is_open { draft.available(session, true)? } else { first.clone() };
        harvest.shrink_to(&candidates, settings.quorum);
        if combine(draft, &mut harvest, aggregator)?.is_none() {
            break;
        }
        harvest.reopen();
        candidates.retain(|place| !harvest.succeeded.contains_key(place));
        // Those that have failed go last.
        let (failed, fresh) =
            candidates.into_iter().partition(|place| harvest.failures.contains_key(place));
        let count = harvest.picked.saturating_sub(harvest.succeeded.len());
        waiting = draft.pick(Phase::Train, fresh, count);
        waiting.extend(draft.pick(Phase::Train, failed, count - waiting.len()));
    }

    let (round, names) = (&mut draft.round, &draft.names);

    round.clients = harvest.scores.keys().map(|place| names[*place].clone()).collect();
    round.add_scores(Phase::Train, names, &harvest.scores);
    round.failures = harvest.named_failures(names);
    let saved: Vec<_> = harvest
        .succeeded
        .into_iter()
        .filter_map(|(place, save)| Some((names[place].clone(), save?)))
        .collect();
    let unstamped = saved.iter().filter(|(_, save)| save.stamp.is_none());
    let unstamped: Vec<_> = unstamped.map(|(client, _)| client.clone()).collect();
    if !unstamped.is_empty() && draft.plan.is_new("unstamped saves") {
        round.warnings.push(format!(
            "upgrade Redpoll at {}: the first release keeps no ctx.state for backups, and may mix up the state of a run and its copy",
            super::clients_named(&unstamped)
        ));
    }
    draft.saves.extend(saved);
    Ok(())
}

/// Makes the round's model, or gives the reason why the harvest is not enough for that.
fn combine(
    draft: &mut Draft<'_>,
    harvest: &mut Harvest<'_>,
    aggregator: &mut Aggregator,
) -> Result<Option<String>> {
    while harvest.shortfall().is_none() && !harvest.scores.is_empty() {
        match aggregator.aggregate_and_measure() {
            Ok((result, distances)) => {
                let round = &mut draft.round;
                (round.model, round.samples, round.distances) =
                    (result.model, result.samples, distances);
                break;
            }
            // The result is not finite, which one huge update is enough for.
            Err(error @ AggregateError::Round(_)) => {
                let outliers = aggregator.drop_outliers()?;
                if outliers.is_empty() {
                    return Err(error.into());
                }
                let cause = format!(
                    "its update is refused: it lies far from the rest, and with it {error}"
                );
                for (place, name) in draft.names.iter().enumerate() {
                    if outliers.binary_search(name).is_ok() {
                        harvest.add(place, Err(cause.clone()));
                    }
                }
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(harvest.shortfall())
}

/// Clients that fail at once, and for long, must not keep the run spinning.
fn pause_after(tries: u64) -> Duration {
    match tries {
        0..2 => Duration::ZERO,
        _ => Duration::from_millis(250 << (tries - 2).min(7)),
    }
}

/// Gives the aggregator the answer's update, if it has one. The inner error is the client's.
fn accept(
    aggregator: &mut Aggregator,
    client: &str,
    mut answer: Answer,
) -> Result<Result<Answer, String>> {
    let refused = |cause: &str| Ok(Err(format!("its update is refused: {cause}")));
    if let Some(how) = &answer.misfit {
        return refused(how);
    }
    let Some(score) = &answer.score else { return Ok(Ok(answer)) };
    let mut update = Update::new(answer.model.take().unwrap_or_default(), score.samples);
    update.metrics = score.metrics.clone();
    match aggregator.contribute(client, &update) {
        Ok(()) => Ok(Ok(answer)),
        Err(AggregateError::BadUpdate(bad)) => refused(bad.cause()),
        Err(other) => Err(other.into()),
    }
}
