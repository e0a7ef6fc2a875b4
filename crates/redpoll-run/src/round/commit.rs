//! Commits a round: writes its model, and renames the checkpoint that names it into place.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use redpoll_privacy::accounting::epsilon_of;
use redpoll_sys::seconds::unix_now;
use redpoll_sys::text;
use redpoll_tensor::Dict;
use redpoll_tensor::json::{count_items, elements, to_json, to_json_with};
use serde_json::{Value as Json, json};

use super::best;
use crate::evidence::KnownCode;
use crate::folder::history::{LINE_FORMAT, PRIVATE_LINE_FORMAT};
use crate::folder::{BeyondTheLine, CallsRecord, Checkpoint, ModelForm, RunFolder, ServerState};
use crate::plan::Plan;
use crate::resume::RunState;
use crate::server::{RoundEnd, ServerTools};
use crate::{Result, Round, config};

/// Writes the round's files, and then the checkpoint that names them: that is the commit. An `init` that
/// has used its server is committed as round 0, and has no line in the history.
pub(super) fn commit(
    run: &RunState,
    RoundEnd {
        mut round,
        config,
        next_config,
        state,
        clock,
        saves,
        privacy,
        roster,
        is_last,
        is_init,
    }: RoundEnd,
    folder: &RunFolder,
    ServerTools { strategies, downlink, under_way, .. }: &ServerTools,
    known_code: &KnownCode,
) -> Result<(Checkpoint, Round)> {
    let (plan, last, number) = (&run.plan, &run.checkpoint, round.number);
    let settings = plan.settings.record(&plan.hooks.app, &config);
    let (checksum, sha256) = folder.write_model(number, &round.model)?;
    if plan.settings.strategy.has_state() {
        strategies.own.save_state(&folder.strategy_state(number))?;
    }
    let server_state = ServerState { state, strategies: strategies.state_of_others() };
    if !server_state.is_empty() {
        server_state.save(&folder.server_state_of(number))?;
    }
    if !downlink.feedback.is_empty() {
        folder.write_feedback(number, &downlink.feedback)?;
    }
    let calls = under_way.record();
    let starting_models =
        calls.as_ref().map(|calls| write_calls(run, calls, number, folder)).transpose()?;
    round.epsilon = match &plan.terms.privacy {
        Some(terms) => Some(epsilon_of(&[terms.charge(privacy.releases)], terms.delta)),
        None => privacy.most_spent_on_records().map(|(_, epsilon)| epsilon),
    };
    let best = best::after(plan, folder, &mut round, checksum, last.best.clone())?;
    let since_best = best::evaluations_since(plan, &round, best.as_ref(), last.since_best)?;
    let mut apps = last.apps.clone();
    let has_new_app = !is_init && apps.last().is_none_or(|(_, app)| *app != plan.code.identity);
    apps.extend(has_new_app.then(|| (number, plan.code.identity.clone())));
    round.evidence.code.retain(|client, digest| known_code.get(client) != Some(digest));
    let line = match is_init {
        true => String::new(),
        _ if round.is_private => private_line(&mut round, plan, &sha256),
        _ => line(&mut round, run, &settings, &sha256, has_new_app),
    };
    let has_inits_form = !is_init
        && last.form.is_none()
        && round.model.any_value().is_none()
        && round.model.layout().is_identical_to(run.model.layout())
        && round.model.metadata() == run.model.metadata();
    let checkpoint = Checkpoint {
        round: number,
        checksum,
        best,
        since_best,
        is_kept: !is_init && plan.settings.keep_every.is_some_and(|every| number % every == 0),
        apps,
        line,
        privacy: (!privacy.is_empty()).then_some(privacy),
        beyond_the_line: BeyondTheLine::of(&round),
        form: (!has_inits_form).then(|| ModelForm::of(&round.model)),
        has_init: last.has_init || is_init,
        has_server_state: !server_state.is_empty(),
        has_calls: calls.is_some(),
        feedback_since: plan
            .settings
            .compress
            .filter(|it| it.has_feedback())
            .map(|_| last.feedback_since.unwrap_or(number)),
        starting_models: starting_models.unwrap_or_default(),
        has_feedback: !downlink.feedback.is_empty(),
        is_last,
        clock,
        config: next_config.unwrap_or(config),
        settings,
        saves,
        reset: plan.settings.reset_state.clone(),
        roster: roster.unwrap_or_else(|| last.roster.clone()),
        ..last.without_clients()
    };
    folder.save(&checkpoint)?;
    Ok((checkpoint, round))
}

/// Writes the `calls` that are under way after round `number`, and gives their models' rounds and checksums.
fn write_calls(
    run: &RunState,
    calls: &CallsRecord,
    number: u64,
    folder: &RunFolder,
) -> Result<Vec<(u64, u32)>> {
    calls.save(&folder.calls_of(number))?;
    let models = calls.starts.iter().map(|start| {
        let round = start.round - 1;
        // Only the run's first model may lack a file, and then this is round 1.
        let write = || folder.write_model(round, &run.model).map(|(checksum, _)| checksum);
        Ok((round, run.checkpoint.checksum_of(round).map_or_else(write, Ok)?))
    });
    models.collect()
}

/// The round's line in the history. The first has the settings; later ones say what has changed.
fn line(
    round: &mut Round,
    run: &RunState,
    settings: &Dict,
    model_sha256: &str,
    has_new_app: bool,
) -> String {
    let (plan, last) = (&run.plan, &run.checkpoint);
    let mut line = json!({
        "format": LINE_FORMAT,
        "round": round.number,
        "time": unix_now(),
        "seconds": round.seconds,
        "metrics": round.metrics,
        "samples": round.samples,
        "clients": round.clients,
        "client_metrics": round.client_metrics,
        "failures": round.failures,
        "distances": round.distances,
        "bytes_up": round.bytes_up,
        "bytes_down": round.bytes_down,
        "run": last.id,
        "model_sha256": model_sha256,
    });
    if !last.has_line() {
        line["settings"] = to_json(&settings.clone().into());
        line["settings"]["seed"] = last.seed.into();
        line["settings"]["strategy"] = last.strategy.as_str().into();
        if let Some(secure) = plan.terms.secure {
            line["settings"]["secure"] = secure.to_string().into();
        }
    } else if let changes = config::changes(&last.settings, settings)
        && !changes.is_empty()
    {
        line["changes"] = changes.into();
    }
    add_evidence(&mut line, round, run, has_new_app);
    if let Some(epsilon) = round.epsilon {
        line["epsilon"] = epsilon.into();
    }
    if !round.staleness.is_empty() {
        line["staleness"] = round.staleness.clone().into();
    }
    if let Some(clock) = round.clock {
        line["clock"] = clock.into();
    }
    if !round.pooled.is_empty() {
        line["pooled"] = pooled_json(round, plan);
    }
    if !round.reset.is_empty() {
        line["reset_state"] = round.reset.clone().into();
    }
    if !round.first_calls.is_empty() {
        line["first_calls"] = json!(round.first_calls);
    }
    // The timeline is the longest field, so it is written without being made a JSON tree first.
    let timeline = serde_json::to_string(&round.timeline).unwrap_or("{}".into());
    let mut text = line.to_string();
    text.pop();
    format!("{text},\"timeline\":{timeline}}}\n")
}

/// Adds what is new of the code that has made `round`, and of the run that it goes on from.
fn add_evidence(line: &mut Json, round: &Round, run: &RunState, has_new_app: bool) {
    let (plan, last) = (&run.plan, &run.checkpoint);
    if let Some((id, from)) = last.forked_from.first().filter(|(_, from)| from + 1 == round.number)
    {
        line["fork"] =
            json!({"run": id, "round": from, "seed": last.seed, "strategy": last.strategy});
    }
    if has_new_app {
        line["app"] = json!(plan.code.identity);
        if let Some(manifest) = &plan.code.manifest {
            (line["app"]["entry"], line["app"]["files"]) =
                (json!(manifest.entry), json!(manifest.files));
        }
    }
    if !round.evidence.code.is_empty() {
        line["code"] = json!(round.evidence.code);
    }
    if !round.evidence.updates.is_empty() {
        line["updates"] = json!(round.evidence.updates);
    }
}

/// The line of a round under privacy, which has nothing that the noise does not cover.
fn private_line(round: &mut Round, plan: &Plan, model_sha256: &str) -> String {
    let mut line = json!({
        "format": PRIVATE_LINE_FORMAT,
        "round": round.number,
        "model_sha256": model_sha256,
        "epsilon": round.epsilon,
        "metrics": round.metrics,
    });
    if !round.pooled.is_empty() {
        line["pooled"] = pooled_json(round, plan);
    }
    format!("{line}\n")
}

/// The round's pooled metrics, as far as a line has room for them. Each that is left out gets a warning.
fn pooled_json(round: &mut Round, plan: &Plan) -> Json {
    const MOST_ITEMS: usize = 1 << 18;
    let (mut room, mut shown) = (MOST_ITEMS, serde_json::Map::new());
    for (name, metric) in &round.pooled {
        let value = metric.to_value();
        if let Some(left) = room.checked_sub(count_items(&value)) {
            room = left;
            shown.insert(name.clone(), to_json_with(&value, &elements));
            continue;
        }
        let warning = format!(
            "the history has only the headline of {}: a round's line holds {MOST_ITEMS} pooled numbers",
            text::line(name)
        );
        round.warnings.extend(plan.is_new(&warning).then_some(warning));
    }
    shown.into()
}

/// How long ago the round of `checkpoint` began.
pub(super) fn age(checkpoint: &Checkpoint) -> Option<Duration> {
    let line: Json = serde_json::from_str(&checkpoint.line).ok()?;
    let in_line = || Some(line["time"].as_f64()? - line["seconds"].as_f64()?);
    let began = Duration::try_from_secs_f64(
        in_line().or(checkpoint.privacy.as_ref().and_then(|it| it.began))?,
    );
    SystemTime::now().duration_since(UNIX_EPOCH).ok()?.checked_sub(began.ok()?)
}
