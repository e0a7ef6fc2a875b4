//! A run: its start, its loop of rounds, and its end.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use redpoll_aggregate::Aggregator;
use redpoll_runner::{Error as RunnerError, Runner, Session};
use redpoll_store::Id;
use redpoll_sys::IoContext;
use redpoll_sys::notice::Notify;
use redpoll_tensor::{Dict, Model, Value};
use tempfile::TempDir;

use crate::client::messages::final_model;
use crate::folder::backup::BackedUp;
use crate::folder::{Checkpoint, Folder};
use crate::plan::{Plan, Premises};
use crate::saves::Saves;
use crate::watch::{History, Record};
use crate::{App, Progress, Result, Round, Settings, config, resume, round};

/// One training run, which goes on from whatever its folder holds.
pub struct Run {
    pub(crate) plan: Plan,
    runner: Box<dyn Runner>,
    out: PathBuf,
    /// The last committed round's, or the first.
    pub(crate) model: Model,
    /// What was last read from the folder, or written to it.
    pub(crate) checkpoint: Checkpoint,
    active: Option<Active>,
    /// The round after which the workers last heard that the run had ended.
    finished: u64,
    /// The round that the latest loop was to reach.
    last: u64,
    pub(crate) was_given_a_model: bool,
    /// Those about the folder that are yet to be shown.
    pub(crate) warnings: Vec<String>,
    /// How the settings differ from those of the folder's last round, until that has been said.
    pub(crate) changed_settings: Option<String>,
    /// Where warnings go, if not where notices do.
    warn: Option<Notify>,
    _temporary: Option<TempDir>,
}

/// What a run holds only while it plays rounds. The workers end before the folder is let go.
pub(crate) struct Active {
    pub(crate) session: Box<dyn Session>,
    pub(crate) aggregator: Aggregator,
    pub(crate) backed_up: BackedUp,
    /// The saves that the folder had when the run took it.
    pub(crate) resumed_with: Saves,
    pub(crate) folder: Folder,
}

impl Run {
    /// Checks the settings, makes the first model, and reads how far the folder's run has come.
    pub fn new(app: App, settings: Settings, runner: impl Runner + 'static) -> Result<Self> {
        let mut plan = Plan::new(app, settings, &runner)?;
        let (out, temporary) = match &plan.settings.out {
            Some(out) => (std::path::absolute(out).cannot("use the folder", out)?, None),
            None => {
                let folder = TempDir::with_prefix("redpoll-")
                    .cannot("make a folder in", &std::env::temp_dir())?;
                (folder.path().to_owned(), Some(folder))
            }
        };
        let was_given_a_model = plan.settings.model.is_some();
        let model = plan.first_model()?;
        let first_model = Some(resume::fingerprint(&model)?);
        let checkpoint = Checkpoint { first_model, ..Checkpoint::before_any_round(&plan.settings) };
        let runner = Box::new(runner);
        let mut run = Self {
            plan,
            runner,
            out,
            model,
            checkpoint,
            active: None,
            finished: 0,
            last: 0,
            was_given_a_model,
            warnings: Vec::new(),
            changed_settings: None,
            warn: None,
            _temporary: temporary,
        };
        let folder = run.out.exists().then(|| Folder::lock_if_writable(&run.out)).transpose()?;
        folder.iter().try_for_each(|folder| run.catch_up(folder))?;
        run.aggregator(folder.as_ref())?;
        run.runner.attach(&run.out)?;
        Ok(run)
    }

    /// Plays the rounds up to number `last`. When the iterator is dropped or has given an error, the
    /// workers end and the folder is free; a later call goes on from the last committed round.
    pub fn rounds(&mut self, last: u64) -> Rounds<'_> {
        Rounds { run: self, last }
    }

    /// The number of the last committed round; 0 before the first.
    pub fn round(&self) -> u64 {
        self.checkpoint.round
    }

    /// The last committed round's model, or the first model.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The run's folder.
    pub fn out(&self) -> &Path {
        &self.out
    }

    /// Each round that the folder holds, those from before a resume too.
    pub fn history(&self) -> Result<Vec<Record>> {
        Ok(History::of(&self.out).records()?.to_vec())
    }

    /// The config of the next round.
    pub fn config(&self) -> &Dict {
        &self.checkpoint.config
    }

    /// Sets the config from the next round on, and checkpoints it.
    pub fn set_config(&mut self, config: Dict) -> Result<()> {
        if config::same_dict(&config, self.config()) {
            return Ok(());
        }
        let opened =
            (self.active.is_none() && self.out.exists()).then(|| self.open()).transpose()?;
        let checkpoint =
            Checkpoint { config: Value::copied_dict(config)?, ..self.checkpoint.clone() };
        if let Some(folder) = opened.as_ref().or(self.active.as_ref().map(|active| &active.folder))
            && checkpoint.round > 0
        {
            folder.save(&checkpoint)?;
        }
        self.checkpoint = checkpoint;
        Ok(())
    }

    /// Locks the folder, and catches up with it.
    fn open(&mut self) -> Result<Folder> {
        let folder = Folder::lock(&self.out)?;
        self.catch_up(&folder).map(|()| folder)
    }

    fn aggregator(&self, folder: Option<&Folder>) -> Result<Aggregator> {
        let settings = &self.plan.settings;
        let mut aggregator =
            self.plan.aggregator(self.model.clone(), folder.map(Folder::scratch))?;
        if let Some(folder) = folder.filter(|_| self.round() > 0 && settings.strategy.has_state()) {
            aggregator
                .combiner()
                .load_state(&folder.present(folder.strategy_state(self.round()))?)?;
        }
        Ok(aggregator)
    }

    /// Whether the workers may lack the model of round `last`, as after a kill at the very end.
    fn owes_the_end(&self, last: u64) -> bool {
        self.runner.delivers() && self.round() == last && self.finished != last
    }

    /// Takes the folder and starts the workers, unless nothing is left to do up to round `last`.
    fn activate(&mut self, last: u64) -> Result<Option<Active>> {
        let folder = self.open()?;
        self.show_warnings();
        if self.round() >= last && !self.owes_the_end(last) {
            return Ok(None);
        }
        self.plan.beacon.light(&folder.scratch());
        let aggregator = self.aggregator(Some(&folder))?;
        let id = self.checkpoint.id.clone().map_or_else(|| Id::new().map(|id| id.to_string()), Ok);
        let premises = Premises {
            id: self.checkpoint.id.insert(id.map_err(RunnerError::from)?).clone(),
            is_resumed: self.round() > 0,
            clients: folder.clients(),
            scratch: folder.scratch(),
        };
        let mut session = self.plan.start(&self.runner, premises)?;
        self.settle_saves(&folder, session.simulates())?;
        self.notice_a_move(session.as_ref());
        self.plan.muster(session.as_mut(), &mut self.checkpoint.roster)?;
        let (backed_up, resumed_with) = (BackedUp::default(), self.checkpoint.saves.clone());
        Ok(Some(Active { session, aggregator, backed_up, resumed_with, folder }))
    }

    /// Says so if a simulation goes on with real workers, or the reverse, as after a forgotten flag.
    fn notice_a_move(&self, session: &dyn Session) {
        // Only workers that were not named leave a trace: the roster.
        let was_named = matches!(self.checkpoint.settings.get("clients"), Some(Value::List(_)));
        if self.round() == 0 || was_named {
            return;
        }
        let what = match (self.checkpoint.roster.is_empty(), session.simulates()) {
            (true, false) => "was simulated, and goes on with real workers",
            (false, true) => "has had real workers, and goes on as a simulation",
            _ => return,
        };
        (self.plan.notify)(&format!("the run in this folder {what}"));
    }

    fn show_warnings(&mut self) {
        let warn = self.warn.as_ref().unwrap_or(&self.plan.notify);
        self.warnings
            .drain(..)
            .filter(|warning| self.plan.is_new(warning))
            .for_each(|warning| warn(&warning));
    }

    /// Plays one round, unless round `last` has been played. The run stays active after a round.
    #[doc(hidden)]
    pub fn next_round(&mut self, last: u64) -> Result<Option<Round>> {
        self.last = last;
        self.show_warnings();
        if self.active.is_none() && (self.round() < last || self.owes_the_end(last)) {
            self.active = self.activate(last)?;
        }
        self.warn_of_changes(last);
        self.show_warnings();
        if self.round() >= last {
            self.pause();
            redpoll_sys::interrupt::check()?;
        }
        let Some(mut active) = self.active.take() else { return Ok(None) };
        let round = round::play(self, &mut active)?;
        self.active = Some(active);
        Ok(Some(round))
    }

    /// Ends the workers and frees the folder.
    #[doc(hidden)]
    pub fn pause(&mut self) {
        if let Some(mut active) = self.active.take() {
            let Checkpoint { round, branch, .. } = &self.checkpoint;
            active.session.finish(&final_model(self.model.clone(), *round, self.last, branch));
            self.finished = self.round();
        }
    }

    /// Sets where the run says what it is waiting for; by default, to standard error.
    pub fn on_notice(&mut self, show: impl Fn(&str) + Send + Sync + 'static) {
        self.plan.notify = self.plan.beacon.beside(Arc::new(show));
    }

    /// Sets where warnings about the folder go, and shows those that there are.
    #[doc(hidden)]
    pub fn on_warning(&mut self, show: impl Fn(&str) + Send + Sync + 'static) {
        self.warn = Some(Arc::new(show));
        self.show_warnings();
    }

    #[doc(hidden)]
    pub fn on_progress(&mut self, report: impl Fn(Progress) + Send + 'static) {
        self.plan.on_progress = Box::new(report);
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
