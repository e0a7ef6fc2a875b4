//! Makes a round last.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use redpoll_tensor::{Dict, text};
use serde_json::json;

use super::{Draft, Round};
use crate::folder::history::LINE_FORMAT;
use crate::folder::{Best, Checkpoint};
use crate::plan::Plan;
use crate::run::Active;
use crate::{Result, config};

/// Writes the round's files, and then the checkpoint that names them: that is the commit.
pub(super) fn commit(
    draft: Draft<'_>,
    last: &Checkpoint,
    active: &mut Active,
) -> Result<(Checkpoint, Round)> {
    let Draft { plan, config, names, is_open, saves, mut round, .. } = draft;
    let settings = plan.settings.record(&plan.hooks.app, config);
    let checksum = active.folder.write_model(round.number, &round.model)?;
    if plan.settings.strategy.has_state() {
        active.aggregator.combiner().save_state(&active.folder.strategy_state(round.number))?;
    }
    let checkpoint = Checkpoint {
        round: round.number,
        checksum,
        best: best(plan, &mut round, last.best.clone())?,
        line: line(&round, last, &settings),
        settings,
        saves,
        roster: if is_open { names.into_owned() } else { last.roster.clone() },
        ..last.clone()
    };
    active.folder.save(&checkpoint)?;
    Ok((checkpoint, round))
}

/// The best round so far. A tie keeps the earlier.
fn best(plan: &Plan, round: &mut Round, best: Option<Best>) -> Result<Option<Best>> {
    let (Some(goal), Some((metric, more_is_better))) =
        (&plan.settings.keep_best, plan.settings.goal(&plan.hooks.app)?)
    else {
        return Ok(best);
    };
    let Some(&value) = round.metrics.get(metric) else {
        let phase = metric.split_inclusive('.').next().unwrap_or_default();
        let others: Vec<_> = round.metrics.keys().filter(|name| name.starts_with(phase)).collect();
        if !others.is_empty() && best.is_none() {
            let (metric, others) = (text::line(metric), text::some_of(&others));
            round
                .warnings
                .push(format!("keep_best: round {} has no {metric}, only {others}", round.number));
        }
        return Ok(best);
    };
    let wins = match best.as_ref().filter(|best| best.goal == *goal) {
        Some(best) if more_is_better => value > best.value,
        Some(best) => value < best.value,
        None => !value.is_nan(),
    };
    Ok(if wins { Some(Best { goal: goal.clone(), round: round.number, value }) } else { best })
}

/// The round's line in the history. The first has the settings; later ones say what has changed.
fn line(round: &Round, last: &Checkpoint, settings: &Dict) -> String {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let mut line = json!({
        "format": LINE_FORMAT,
        "round": round.number,
        "time": now.as_millis() as f64 / 1e3,
        "seconds": round.seconds,
        "metrics": round.metrics,
        "samples": round.samples,
        "clients": round.clients,
        "client_metrics": round.client_metrics,
        "failures": round.failures,
        "distances": round.distances,
    });
    if round.number == 1 {
        line["settings"] = config::to_json(&settings.clone().into());
        line["settings"]["seed"] = last.seed.into();
        line["settings"]["strategy"] = last.strategy.as_str().into();
    } else if let changes = config::changes(&last.settings, settings)
        && !changes.is_empty()
    {
        line["changes"] = changes.into();
    }
    // It is the longest field, and this spares it a tree of its own.
    let timeline = serde_json::to_string(&round.timeline).unwrap_or("{}".into());
    let mut text = line.to_string();
    text.pop();
    format!("{text},\"timeline\":{timeline}}}\n")
}

/// How long ago the round of the history's `line` began.
pub(crate) fn age(line: &str) -> Option<Duration> {
    let line: serde_json::Value = serde_json::from_str(line).ok()?;
    let began = Duration::try_from_secs_f64(line["time"].as_f64()? - line["seconds"].as_f64()?);
    SystemTime::now().duration_since(UNIX_EPOCH).ok()?.checked_sub(began.ok()?)
}
