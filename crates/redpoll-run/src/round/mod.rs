//! One round of a run: the round's function, then evaluation, then the commit.

mod best;
mod commit;

use redpoll_aggregate::Aggregator;
use redpoll_runner::Session;
use redpoll_sys::interrupt;
use redpoll_sys::notice::Notices;
use redpoll_tensor::{Dict, Model};
use redpoll_worker::client::guarded;
use redpoll_worker::seeds;
use redpoll_worker::stages::limit_metrics;

use crate::error::COORDINATOR;
use crate::folder::RunFolder;
use crate::folder::backup::BackedUp;
use crate::plan::Plan;
use crate::resume::RunState;
use crate::saves::{Saves, Slots};
use crate::server::{RoundStart, Server};
use crate::{Error, Result, Round};

/// Makes a round's model from the last one.
pub(crate) type RoundFunction = fn(Model, &mut Server<'_>) -> Result<Model>;

/// The built-in round.
pub(crate) fn built_in(model: Model, server: &mut Server<'_>) -> Result<Model> {
    server.train(model)?.aggregate()
}

/// What a run holds only while it plays rounds. The workers end before the folder is let go.
pub(crate) struct ActiveRun {
    pub(crate) session: Box<dyn Session>,
    pub(crate) aggregator: Option<Aggregator>,
    pub(crate) backed_up: BackedUp,
    /// The saves that the folder had when the run took it.
    pub(crate) resumed_with: Saves,
    pub(crate) folder: RunFolder,
}

/// Plays the round after the run's last. Unless it is committed, the run stays as it was.
pub(crate) fn play(
    function: RoundFunction,
    run: &mut RunState,
    active: &mut ActiveRun,
) -> Result<Round> {
    let (plan, last, folder) = (&run.plan, &run.checkpoint, &active.folder);
    if let Some(interval) = plan.settings.interval
        && let Some(age) = commit::age(&last.line)
    {
        interrupt::sleep(interval.saturating_sub(age))?;
    }
    let mut saves = last.saves.clone();
    let reset = plan.reset_state(&mut saves, &last.reset)?;
    let mut warnings = active.backed_up.refresh(folder);
    warnings.retain(|warning| plan.is_new(warning));
    if let (0, Some(aggregator)) = (last.round, &mut active.aggregator) {
        warnings.extend_from_slice(aggregator.combiner().warnings());
    }
    let kept = active.backed_up.saves().chain([&last.saves]).collect();
    let start = RoundStart {
        plan,
        number: last.round + 1,
        config: &last.config,
        saves,
        slots: Slots { branch: &last.branch, kept },
        resumed_with: Some(&active.resumed_with),
        may_be_empty: false,
        scratch: &folder.scratch(),
    };
    let mut server = Server::new(start, active.session.as_mut(), &mut active.aggregator);
    (server.round.reset, server.round.warnings) = (reset, warnings);

    let model = function(run.model.clone(), &mut server)?;
    server.round.model = model.clone();
    if server.round.number.checked_rem(plan.settings.evaluate_every) == Some(0) {
        server.evaluate(&model)?;
        test(plan, &last.config, &mut server.round)?;
    }
    let end = server.finish();

    let mut notices = Notices::new(plan.notify.clone());
    let _no_backup = folder.lock_commits(|| notices.say("waiting for a backup to end".into()))?;
    let (checkpoint, mut round) =
        commit::commit(plan, end, last, folder, active.aggregator.as_mut())?;
    (run.checkpoint, run.model) = (checkpoint, model);
    if run.plan.is_open {
        run.plan.names.clone_from(&run.checkpoint.roster);
    }
    let warnings = folder.publish(&run.checkpoint)?;
    round.warnings.extend(warnings.into_iter().filter(|warning| run.plan.is_new(warning)));
    Ok(round)
}

/// Has the app's `test` score the round's model on the coordinator. Its failure costs no training.
fn test(plan: &Plan, config: &Dict, round: &mut Round) -> Result<()> {
    let Some(test) = &plan.hooks.app.test else { return Ok(()) };
    let result = match plan.context(seeds::TEST, round.number, config) {
        Ok(mut context) => guarded(|| test(round.model.clone(), &mut context))
            .map(|metrics| (metrics, context.skipped_metrics)),
        Err(Error::Hook { fault, .. }) => Err(fault),
        Err(other) => return Err(other),
    };
    // Ctrl-C in the hook is no failure of the test.
    interrupt::check()?;
    match result {
        Ok((mut metrics, mut skipped)) => {
            limit_metrics(&mut metrics, &mut skipped);
            round.skipped.extend(skipped.into_iter().map(|why| ((seeds::TEST, why), Vec::new())));
            round.metrics.extend(metrics.into_iter().map(|(name, x)| (format!("test.{name}"), x)));
        }
        Err(fault) if fault.disk_error.is_some() => {
            return Err(Error::Hook { hook: seeds::TEST, fault });
        }
        Err(fault) => round.add_failure(COORDINATOR, format!("in test: {}", fault.detail)),
    }
    Ok(())
}
