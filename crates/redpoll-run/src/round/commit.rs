//! Makes a round last.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use redpoll_aggregate::Aggregator;
use redpoll_tensor::Dict;
use serde_json::json;

use super::{Draft, Round, best};
use crate::folder::history::LINE_FORMAT;
use crate::folder::{Checkpoint, Folder};
use crate::{Result, config};

/// Writes the round's files, and then the checkpoint that names them: that is the commit.
pub(super) fn commit(
    draft: Draft<'_>,
    last: &Checkpoint,
    folder: &Folder,
    aggregator: &mut Aggregator,
) -> Result<(Checkpoint, Round)> {
    let Draft { plan, config, names, is_open, saves, mut round, .. } = draft;
    let settings = plan.settings.record(&plan.hooks.app, config);
    let checksum = folder.write_model(round.number, &round.model)?;
    if plan.settings.strategy.has_state() {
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
        roster: if is_open { names.into_owned() } else { last.roster.clone() },
        ..last.clone()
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
        line["settings"] = config::to_json(&settings.clone().into());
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
