//! Commits a round: writes its model, and renames the checkpoint that names it into place.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use redpoll_aggregate::Aggregator;
use redpoll_tensor::Dict;
use redpoll_tensor::json::to_json;
use serde_json::json;

use super::best;
use crate::folder::history::LINE_FORMAT;
use crate::folder::{Checkpoint, RunFolder};
use crate::plan::Plan;
use crate::server::RoundEnd;
use crate::{Result, Round, config};

/// Writes the round's files, and then the checkpoint that names them: that is the commit.
pub(super) fn commit(
    plan: &Plan,
    RoundEnd { mut round, saves, roster }: RoundEnd,
    last: &Checkpoint,
    folder: &RunFolder,
    aggregator: Option<&mut Aggregator>,
) -> Result<(Checkpoint, Round)> {
    let settings = plan.settings.record(&plan.hooks.app, &last.config);
    let checksum = folder.write_model(round.number, &round.model)?;
    if let Some(aggregator) = aggregator.filter(|_| plan.settings.strategy.has_state()) {
        aggregator.combiner().save_state(&folder.strategy_state(round.number))?;
    }
    let checkpoint = Checkpoint {
        round: round.number,
        checksum,
        best: best::after(plan, folder, &mut round, checksum, last.best.clone())?,
        line: line(&round, last, &settings),
        settings,
        saves,
        reset: plan.settings.reset_state.clone(),
        roster: roster.unwrap_or_else(|| last.roster.clone()),
        ..last.without_clients()
    };
    folder.save(&checkpoint)?;
    Ok((checkpoint, round))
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
        line["settings"] = to_json(&settings.clone().into());
        line["settings"]["seed"] = last.seed.into();
        line["settings"]["strategy"] = last.strategy.as_str().into();
    } else if let changes = config::changes(&last.settings, settings)
        && !changes.is_empty()
    {
        line["changes"] = changes.into();
    }
    if !round.reset.is_empty() {
        line["reset_state"] = round.reset.clone().into();
    }
    // The timeline is the longest field, so it is written without being made a JSON tree first.
    let timeline = serde_json::to_string(&round.timeline).unwrap_or("{}".into());
    let mut text = line.to_string();
    text.pop();
    format!("{text},\"timeline\":{timeline}}}\n")
}

/// How long ago the round of the history's `line` began.
pub(super) fn age(line: &str) -> Option<Duration> {
    let line: serde_json::Value = serde_json::from_str(line).ok()?;
    let began = Duration::try_from_secs_f64(line["time"].as_f64()? - line["seconds"].as_f64()?);
    SystemTime::now().duration_since(UNIX_EPOCH).ok()?.checked_sub(began.ok()?)
}
