//! A run's loop of rounds: when it stops, and what workers get at its end.

use std::sync::Arc;

use redpoll_tensor::{Model, Value};
use redpoll_worker::client::messages::RunEnding;
use redpoll_worker::sent_model::SentModel;

use super::Run;
use crate::active::ActiveRun;
use crate::folder::status::{RunCondition, StatusWriter};
use crate::folder::{Checkpoint, RunFolder};
use crate::resume::{RunState, no_model};
use crate::server::Downlink;
use crate::settings::check_can_play;
use crate::{Deliver, Error, Result, Round, round};

impl Run {
    /// Runs the rounds up to number `last`, or until the run is stopped. When the iterator is dropped or
    /// has given an error, the workers end and the folder is free; a later call goes on from the last
    /// committed round.
    pub fn rounds(&mut self, last: u64) -> Rounds<'_> {
        Rounds { run: self, last: Some(last) }
    }

    /// Whether its round hook or its `patience` has stopped the run, so that it has no more rounds.
    pub fn is_stopped(&self) -> bool {
        self.state.checkpoint.is_last || self.is_out_of_patience()
    }

    fn is_out_of_patience(&self) -> bool {
        let (settings, checkpoint) = (&self.state.plan.settings, &self.state.checkpoint);
        // A new `keep_best` has had no evaluation yet.
        let is_same_goal =
            checkpoint.settings.get("keep_best") == Some(&settings.keep_best.clone().into());
        is_same_goal && settings.patience.is_some_and(|most| checkpoint.since_best >= most)
    }

    /// Why the run has no more rounds, if it has stopped itself.
    fn reason_to_stop(&self) -> Option<String> {
        let (round, Checkpoint { best, since_best, is_last, .. }) =
            (self.round(), &self.state.checkpoint);
        if self.is_out_of_patience() {
            let best = best.as_ref().map_or("none".into(), |it| format!("round {}", it.round));
            return Some(format!(
                "patience has stopped the run after round {round}: the best is {best}, and {since_best} evaluations have not beaten it"
            ));
        }
        is_last.then(|| format!("the app's round hook has stopped the run after round {round}"))
    }

    /// Says why the run ends before round `last`: always for `patience`, and for a round hook only to a
    /// run that has been started again.
    fn explain_stop(&self, last: u64) {
        let is_news = self.round() < last && (self.is_out_of_patience() || self.active.is_none());
        let plan = &self.state.plan;
        if let Some(notice) = self.reason_to_stop().filter(|it| is_news && plan.is_new(it)) {
            (plan.notify)(&notice);
        }
    }

    /// Whether the first model is yet to be scored.
    fn must_score_first(&self) -> bool {
        self.state.plan.settings.evaluate_first && !self.state.checkpoint.has_line()
    }

    /// The round at which a loop up to `last` ends.
    fn end_of(&self, last: u64) -> u64 {
        if self.is_stopped() { last.min(self.round()) } else { last }
    }

    /// Whether the workers may lack the model of round `last`, as after a kill at the very end.
    fn must_deliver(&self, last: u64) -> bool {
        self.runner.delivers() && self.round() == last && self.finished != last
    }

    /// Takes the folder and starts the workers, unless nothing is left to do up to round `last`.
    fn activate(&mut self, last: u64) -> Result<Option<ActiveRun>> {
        let folder = self.open()?;
        self.show_warnings();
        let last = self.end_of(last);
        if self.round() >= last && !self.must_deliver(last) && !self.must_score_first() {
            return Ok(None);
        }
        ActiveRun::start(&mut self.state, &*self.runner, folder, true).map(Some)
    }

    /// Runs one round, unless round `last` has been run. The run stays active after a round.
    #[doc(hidden)]
    pub fn next_round(&mut self, last: u64) -> Result<Option<Round>> {
        self.show_warnings();
        let end = self.end_of(last);
        let has_work = self.round() < end || self.must_score_first();
        if has_work {
            check_can_play(&self.state.plan.hooks.app)?;
            self.can_play.then_some(()).ok_or_else(no_model)?;
        }
        self.state.last_round = Some(last);
        if self.active.is_none() && (has_work || self.must_deliver(end)) {
            self.active = self.activate(last)?;
        }
        if let Some(status) = self.active.as_mut().and_then(|it| it.status.as_mut()) {
            status.set_last_round(last);
        }
        self.last = self.end_of(last);
        self.state.warn_of_changes(self.last);
        self.explain_stop(last);
        self.show_warnings();
        if self.round() >= self.last && !self.must_score_first() {
            self.pause();
            redpoll_sys::interrupt::check()?;
            let exported = self.export();
            self.record_export(&exported, last);
            exported?;
        }
        let Some(mut active) = self.active.take() else { return Ok(None) };
        let play = if self.must_score_first() { round::score_first } else { round::play };
        let round = play(&mut self.state, &mut active);
        let round = active.record_failure(round)?;
        (self.active, self.last) = (Some(active), self.end_of(last));
        Ok(Some(round))
    }

    /// An export comes after the rounds have finished. If it fails, so has the run, until a later export works.
    fn record_export(&self, exported: &Result<()>, last: u64) {
        let outdated = if exported.is_ok() { RunCondition::Failed } else { RunCondition::Finished };
        match (StatusWriter::reopen(&self.state.out, outdated, last), exported) {
            (Some(mut status), Ok(())) => status.on_end(self.round(), self.reason_to_stop()),
            (Some(mut status), Err(error)) => status.on_error(error),
            (None, _) => {}
        }
    }

    /// Ends the workers and frees the folder.
    #[doc(hidden)]
    pub fn pause(&mut self) {
        let Some(mut active) = self.active.take() else { return };
        if let Some(status) = &mut active.status {
            status.on_end(self.round(), self.reason_to_stop());
        }
        if let Some(tools) = &mut active.tools {
            let mut prepare = || {
                tools.call_off_training()?;
                self.final_model(&active.folder, &tools.downlink)
            };
            match self.runner.delivers().then(&mut prepare).transpose() {
                Ok(ending) => {
                    let (result, model) = ending.unwrap_or_default();
                    tools.session.finish(&result, model);
                }
                Err(error) => {
                    (self.state.plan.notify)(&format!("the workers get no model: {error}"))
                }
            }
        }
        self.finished = self.round();
    }

    /// What workers hear at the end, with the model that `deliver` names.
    fn final_model(
        &self,
        folder: &RunFolder,
        downlink: &Downlink,
    ) -> Result<(Value, Option<Arc<SentModel>>)> {
        let (model, model_round) = self.model_to_deliver(folder)?;
        let (round, branch) = (self.round(), self.state.checkpoint.branch.clone());
        let model_round =
            Some(model_round).filter(|_| self.state.plan.settings.deliver == Deliver::Best);
        let result =
            RunEnding { round, last: self.last, branch, model_round }.with_model(model.clone());
        downlink.models.describe(&result, Some(&model)).map(|sent| (result, sent))
    }

    /// The model that `deliver` names, and its round.
    pub(super) fn model_to_deliver(&self, folder: &RunFolder) -> Result<(Model, u64)> {
        let RunState { plan, checkpoint, model, .. } = &self.state;
        if plan.settings.deliver == Deliver::Last {
            return Ok((model.clone(), checkpoint.round));
        }
        let none = || {
            Error::Invalid("deliver is best, and no round has had the metric of keep_best".into())
        };
        let best = folder.best_model(checkpoint)?.ok_or_else(none)?;
        let round = checkpoint.best.as_ref().map_or(checkpoint.round, |best| best.round);
        // A file forgets the model's form, so it gets that of the last one where it can.
        let in_form = best
            .paired_with(model.layout())
            .ok()
            .filter(|_| best.any_value().or(model.any_value()).is_none());
        Ok((in_form.map_or(best, |data| model.with_data(data)), round))
    }
}

/// The rounds of a [`Run`], each given once it is committed. The iterator ends after an error.
pub struct Rounds<'a> {
    run: &'a mut Run,
    /// `None` after an error.
    last: Option<u64>,
}

impl Rounds<'_> {
    /// The run, for setting its config between rounds.
    pub fn run(&mut self) -> &mut Run {
        self.run
    }
}

impl Iterator for Rounds<'_> {
    type Item = Result<Round>;

    fn next(&mut self) -> Option<Self::Item> {
        self.run.next_round(self.last?).inspect_err(|_| self.last = None).transpose()
    }
}

impl Drop for Rounds<'_> {
    fn drop(&mut self) {
        self.run.pause();
    }
}
