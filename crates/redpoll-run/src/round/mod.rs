//! One round of a run: the round's function, then evaluation, then the commit.

mod best;
mod commit;

use std::sync::Arc;

use redpoll_sys::interrupt;
use redpoll_sys::notice::Notices;
use redpoll_tensor::{Dict, Model, Value};
use redpoll_worker::client::guarded;
use redpoll_worker::seeds;
use redpoll_worker::stages::limit_metrics;

use crate::active::ActiveRun;
use crate::error::{COORDINATOR, describe_failures};
use crate::plan::Plan;
use crate::policy::pause_after;
use crate::resume::RunState;
use crate::server::{Occasion, RoundEnd, RoundHook, SMALL_MODEL, Server};
use crate::{Error, Result, Round, RoundFailed, tensorboard};

/// The built-in round.
fn built_in(model: Model, server: &Server) -> Result<Model> {
    server.train(model)?.aggregate()
}

/// Makes a round's model from the last one: by the app's round hook, or else by the built-in round.
fn function(plan: &Plan, model: Model, server: &Server) -> Result<Model> {
    let hook = plan.hooks.app.round_hook.as_ref().and_then(|it| it.downcast_ref::<RoundHook>());
    let Some(hook) = hook else { return built_in(model, server) };
    let model = guarded(|| hook(model, server)).map_err(|it| Error::of_hook(seeds::ROUND, it))?;
    refuse_none(seeds::ROUND, model)
}

/// `model`, unless it shows that the `hook` which gave it has forgotten to return one.
pub(crate) fn refuse_none(hook: &str, model: Model) -> Result<Model> {
    match model.any_value() {
        Some(Value::None) => {
            Err(Error::Invalid(format!("the app's {hook} returned None, not a model")))
        }
        _ => Ok(model),
    }
}

/// An asynchronous run's model in its file, unless it is small. Calls hold their model for many rounds.
fn stored_model(run: &RunState, active: &ActiveRun) -> Result<Option<Model>> {
    let (checkpoint, is_large) = (&run.checkpoint, run.model.layout().bytes() > SMALL_MODEL);
    let is_wanted =
        run.plan.settings.asynchronous.is_some() && is_large && checkpoint.is_committed();
    is_wanted
        .then(|| active.folder.starting_model(checkpoint, checkpoint.round, &run.model))
        .transpose()
}

/// Runs the round after the last committed one. Unless the new round is committed, the run stays as it
/// was.
pub(crate) fn play(run: &mut RunState, active: &mut ActiveRun) -> Result<Round> {
    let plan = &run.plan;
    if let Some(interval) = plan.settings.interval.filter(|_| !plan.has_simulated_clock())
        && run.checkpoint.round > 0
        && let Some(age) = commit::age(&run.checkpoint)
    {
        interrupt::sleep(interval.saturating_sub(age))?;
    }
    let stored = stored_model(run, active)?;
    let mut server = active.open_server(run, Occasion::Round, run.checkpoint.round + 1)?;
    let made = match plan.settings.asynchronous {
        Some(setting) => server.step_asynchronously(setting, &run.model, stored),
        None => function(plan, run.model.clone(), &server),
    };
    let played = made.and_then(|model| {
        let model = server.end_function(&model, Some(&run.model))?;
        if server.round().checked_rem(plan.settings.evaluate_every) == Some(0) {
            score(plan, &server, &model)?;
        }
        Ok(model)
    });
    let end = active.close_server(server);
    let (model, end) = (played?, end?);
    let round = commit(run, active, model, end)?;
    active.last = run.plan.hooks.app.round_hook.is_some().then(|| Arc::new(round.clone()));
    Ok(round)
}

/// Scores the run's first model, and commits that as round 0. There is no later chance of that score, so
/// clients that fail it count as they do in training.
pub(crate) fn score_first(run: &mut RunState, active: &mut ActiveRun) -> Result<Round> {
    let (mut notices, mut tries) = (Notices::new(run.plan.notify.clone()), 0);
    loop {
        let server = active.open_server(run, Occasion::Round, 0)?;
        let scored = score(&run.plan, &server, &run.model);
        let end = active.close_server(server);
        let end = scored.and(end)?;
        // A second sum, over more sites, would give those sites' scores away.
        let has_a_sum = run.plan.terms.secure.is_some()
            && end.round.metrics.keys().any(|name| name.starts_with("evaluate."));
        let mut failures = end.round.failures.clone();
        failures.remove(COORDINATOR);
        let shortfall = end.round.evaluation_shortfall.clone();
        let Some(reason) = shortfall.filter(|_| !has_a_sum && !failures.is_empty()) else {
            return commit(run, active, run.model.clone(), end);
        };
        if run.plan.terms.secure.is_some() {
            let privacy = active.privacy()?;
            privacy.drop_calls();
            privacy.save()?;
        }
        let subject = "round 0 (evaluate_first)".to_owned();
        if tries >= run.plan.settings.retries {
            return Err(RoundFailed { round: 0, reason, failures, subject }.into());
        }
        notices.say(format!("{subject} is tried again: {reason}{}", describe_failures(&failures)));
        interrupt::sleep(pause_after(tries))?;
        tries += 1;
    }
}

fn score(plan: &Plan, server: &Server, model: &Model) -> Result<()> {
    server.evaluate_round(model.clone().into())?;
    server.record(|round, config| test(plan, config, model, round))
}

/// Commits the round that has made `model`, and moves the run on to it.
pub(crate) fn commit(
    run: &mut RunState,
    active: &mut ActiveRun,
    model: Model,
    mut end: RoundEnd,
) -> Result<Round> {
    if !end.privacy.is_empty() {
        active.privacy()?.store()?;
    }
    let (folder, mut notices) = (&active.folder, Notices::new(run.plan.notify.clone()));
    let _no_backup = folder.lock_commits(|| notices.say("waiting for a backup to end".into()))?;
    let (state, is_init) = (end.state.clone(), end.is_init);
    end.round.model = model.clone();
    let (checkpoint, mut round) =
        commit::commit(run, end, folder, active.tools()?, &active.known_code)?;
    (run.checkpoint, run.model, active.state) = (checkpoint, model, state);
    if !is_init {
        active.known_code.extend(round.evidence.code.clone());
    }
    if run.checkpoint.is_kept && !run.plan.simulates {
        active.kept.push(run.checkpoint.saves.clone());
    }
    if run.plan.is_open {
        run.plan.names = run.checkpoint.roster.clone().into();
    }
    let mut warnings = active.folder.publish(&run.checkpoint)?;
    if run.plan.settings.tensorboard && run.checkpoint.has_line() {
        let appended = tensorboard::append(&run.out, &run.checkpoint.line);
        warnings.extend(appended.err().map(tensorboard::warning));
    }
    round.warnings.extend(warnings.into_iter().filter(|warning| run.plan.is_new(warning)));
    Ok(round)
}

/// Has the app's `test` score the round's model on the coordinator. Its failure costs no training.
fn test(plan: &Plan, config: &Dict, model: &Model, round: &mut Round) -> Result<()> {
    let Some(test) = &plan.hooks.app.test else { return Ok(()) };
    let result = match plan.context(seeds::TEST, round.number, config) {
        Ok(mut context) => guarded(|| test(model.clone(), &mut context))
            .map(|metrics| (metrics, context.test_pooled, context.skipped_metrics)),
        Err(Error::Hook { fault, .. }) => Err(fault),
        Err(other) => return Err(other),
    };
    // Ctrl-C in the hook is no failure of the test.
    interrupt::check()?;
    match result {
        Ok((mut metrics, mut pooled, mut skipped)) => {
            limit_metrics(&mut metrics, &mut pooled, &mut skipped);
            round.skipped.extend(skipped.into_iter().map(|why| ((seeds::TEST, why), Vec::new())));
            round.add_metrics(seeds::TEST, metrics, pooled);
        }
        Err(fault) if fault.disk_error.is_some() => {
            return Err(Error::Hook { hook: seeds::TEST, fault });
        }
        Err(fault) => round.add_failure(COORDINATOR, format!("in test: {}", fault.detail)),
    }
    Ok(())
}
