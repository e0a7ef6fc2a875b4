//! A run: its start, its loop of rounds, and its end.

use std::path::Path;
use std::sync::Arc;

use redpoll_aggregate::Aggregator;
use redpoll_runner::{Runner, Session};
use redpoll_sys::notice::Notify;
use redpoll_sys::{IoContext, random};
use redpoll_tensor::{Dict, Model, Value};
use redpoll_worker::App;
use redpoll_worker::client::messages::final_model;
use tempfile::TempDir;

use crate::folder::backup::BackedUp;
use crate::folder::{Checkpoint, RunFolder};
use crate::plan::{Plan, RunDirs};
use crate::resume::RunState;
use crate::round::{self, ActiveRun};
use crate::watch::{History, Record};
use crate::{Progress, Result, Round, Settings};

/// One training run, which goes on from whatever its folder holds.
pub struct Run {
    state: RunState,
    runner: Box<dyn Runner>,
    active: Option<ActiveRun>,
    /// The round after which the workers last heard that the run had ended.
    finished: u64,
    /// The round that the latest loop was to reach.
    last: u64,
    /// Where warnings go, if not where notices do.
    warn: Option<Notify>,
    _temporary: Option<TempDir>,
}

impl Run {
    /// Checks the settings, makes the first model, and reads how far the folder's run has come.
    pub fn new(app: App, settings: Settings, runner: impl Runner + 'static) -> Result<Self> {
        let plan = Plan::new(app, settings, &runner)?;
        let (out, temporary) = match &plan.settings.out {
            Some(out) => (std::path::absolute(out).cannot("use the folder", out)?, None),
            None => {
                let folder = TempDir::with_prefix("redpoll-")
                    .cannot("make a folder in", &std::env::temp_dir())?;
                (folder.path().to_owned(), Some(folder))
            }
        };
        let (state, runner) = (RunState::new(plan, out)?, Box::new(runner));
        let mut run = Self {
            state,
            runner,
            active: None,
            finished: 0,
            last: 0,
            warn: None,
            _temporary: temporary,
        };
        let folder = run
            .state
            .out
            .exists()
            .then(|| RunFolder::lock_if_writable(&run.state.out))
            .transpose()?;
        folder.iter().try_for_each(|folder| run.state.catch_up(folder))?;
        run.aggregator(folder.as_ref())?;
        run.runner.attach(&run.state.out)?;
        Ok(run)
    }

    /// Plays the rounds up to number `last`. When the iterator is dropped or has given an error, the
    /// workers end and the folder is free; a later call goes on from the last committed round.
    pub fn rounds(&mut self, last: u64) -> Rounds<'_> {
        Rounds { run: self, last }
    }

    /// The number of the last committed round; 0 before the first.
    pub fn round(&self) -> u64 {
        self.state.checkpoint.round
    }

    /// The last committed round's model, or the first model.
    pub fn model(&self) -> &Model {
        &self.state.model
    }

    /// The run's folder.
    pub fn out(&self) -> &Path {
        &self.state.out
    }

    /// Each round that the folder holds, those from before a resume too.
    pub fn history(&self) -> Result<Vec<Record>> {
        Ok(History::of(&self.state.out).records()?.to_vec())
    }

    /// The config of the next round.
    pub fn config(&self) -> &Dict {
        &self.state.checkpoint.config
    }

    /// Sets the config from the next round on, and checkpoints it.
    pub fn set_config(&mut self, config: Dict) -> Result<()> {
        if Value::are_identical_dicts(&config, self.config()) {
            return Ok(());
        }
        let opened =
            (self.active.is_none() && self.state.out.exists()).then(|| self.open()).transpose()?;
        let checkpoint =
            Checkpoint { config: Value::copied_dict(config)?, ..self.state.checkpoint.clone() };
        if let Some(folder) = opened.as_ref().or(self.active.as_ref().map(|active| &active.folder))
            && checkpoint.round > 0
        {
            folder.save(&checkpoint)?;
        }
        self.state.checkpoint = checkpoint;
        Ok(())
    }

    /// Locks the folder, and catches up with it.
    fn open(&mut self) -> Result<RunFolder> {
        let folder = RunFolder::lock(&self.state.out)?;
        self.state.catch_up(&folder).map(|()| folder)
    }

    fn aggregator(&self, folder: Option<&RunFolder>) -> Result<Aggregator> {
        let settings = &self.state.plan.settings;
        let mut aggregator =
            self.state.plan.aggregator(self.state.model.clone(), folder.map(RunFolder::scratch))?;
        if let Some(folder) = folder.filter(|_| self.round() > 0 && settings.strategy.has_state()) {
            aggregator
                .combiner()
                .load_state(&folder.present(folder.strategy_state(self.round()))?)?;
        }
        Ok(aggregator)
    }

    /// Whether the workers may lack the model of round `last`, as after a kill at the very end.
    fn must_deliver(&self, last: u64) -> bool {
        self.runner.delivers() && self.round() == last && self.finished != last
    }

    /// Takes the folder and starts the workers, unless nothing is left to do up to round `last`.
    fn activate(&mut self, last: u64) -> Result<Option<ActiveRun>> {
        let folder = self.open()?;
        self.show_warnings();
        if self.round() >= last && !self.must_deliver(last) {
            return Ok(None);
        }
        self.state.plan.status.open(&folder.scratch());
        let aggregator = Some(self.aggregator(Some(&folder))?);
        let id = self.state.checkpoint.id.clone().map_or_else(|| random::hex_digits(32), Ok)?;
        let dirs = RunDirs {
            id: self.state.checkpoint.id.insert(id).clone(),
            is_resumed: self.round() > 0,
            clients: folder.clients(),
            scratch: folder.scratch(),
        };
        let mut session = self.state.plan.start(&self.runner, dirs)?;
        self.state.settle_saves(&folder, session.simulates())?;
        self.notice_a_change_of_runner(session.as_ref());
        self.state.plan.settle_roster(session.as_mut(), &mut self.state.checkpoint.roster)?;
        let (backed_up, resumed_with) = (BackedUp::default(), self.state.checkpoint.saves.clone());
        Ok(Some(ActiveRun { session, aggregator, backed_up, resumed_with, folder }))
    }

    /// Says so if a simulation goes on with real workers, or the reverse, as after a forgotten flag.
    fn notice_a_change_of_runner(&self, session: &dyn Session) {
        // Only workers that were not named leave a trace: the roster.
        let was_named =
            matches!(self.state.checkpoint.settings.get("clients"), Some(Value::List(_)));
        if self.round() == 0 || was_named {
            return;
        }
        let what = match (self.state.checkpoint.roster.is_empty(), session.simulates()) {
            (true, false) => "was simulated, and goes on with real workers",
            (false, true) => "has had real workers, and goes on as a simulation",
            _ => return,
        };
        (self.state.plan.notify)(&format!("the run in this folder {what}"));
    }

    fn show_warnings(&mut self) {
        let warn = self.warn.as_ref().unwrap_or(&self.state.plan.notify);
        self.state
            .warnings
            .drain(..)
            .filter(|warning| self.state.plan.is_new(warning))
            .for_each(|warning| warn(&warning));
    }

    /// Plays one round, unless round `last` has been played. The run stays active after a round.
    #[doc(hidden)]
    pub fn next_round(&mut self, last: u64) -> Result<Option<Round>> {
        self.last = last;
        self.show_warnings();
        if self.active.is_none() && (self.round() < last || self.must_deliver(last)) {
            self.active = self.activate(last)?;
        }
        self.state.warn_of_changes(last);
        self.show_warnings();
        if self.round() >= last {
            self.pause();
            redpoll_sys::interrupt::check()?;
        }
        let Some(mut active) = self.active.take() else { return Ok(None) };
        let round = round::play(round::built_in, &mut self.state, &mut active)?;
        self.active = Some(active);
        Ok(Some(round))
    }

    /// Ends the workers and frees the folder.
    #[doc(hidden)]
    pub fn pause(&mut self) {
        if let Some(mut active) = self.active.take() {
            let Checkpoint { round, branch, .. } = &self.state.checkpoint;
            active.session.finish(&final_model(
                self.state.model.clone(),
                *round,
                self.last,
                branch,
            ));
            self.finished = self.round();
        }
    }

    /// Sets where the run says what it is waiting for; by default, to standard error.
    pub fn on_notice(&mut self, show: impl Fn(&str) + Send + Sync + 'static) {
        self.state.plan.notify = self.state.plan.status.also_to(Arc::new(show));
    }

    /// Sets where warnings about the folder go, and shows those that there are.
    #[doc(hidden)]
    pub fn on_warning(&mut self, show: impl Fn(&str) + Send + Sync + 'static) {
        self.warn = Some(Arc::new(show));
        self.show_warnings();
    }

    #[doc(hidden)]
    pub fn on_progress(&mut self, report: impl Fn(Progress) + Send + 'static) {
        self.state.plan.on_progress = Box::new(report);
    }
}

/// The rounds of a [`Run`], each given once it is committed.
pub struct Rounds<'a> {
    run: &'a mut Run,
    last: u64,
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
        self.run.next_round(self.last).inspect_err(|_| self.last = 0).transpose()
    }
}

impl Drop for Rounds<'_> {
    fn drop(&mut self) {
        self.run.pause();
    }
}
