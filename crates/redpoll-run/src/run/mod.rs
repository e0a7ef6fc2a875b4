//! A run: its start, and what can be asked of it between rounds.

mod export;
mod rounds;

use std::path::Path;
use std::sync::{Arc, Mutex};

use redpoll_runner::{Runner, Session};
use redpoll_sys::notice::Notify;
use redpoll_sys::process::lock;
use redpoll_sys::{IoContext, random};
use redpoll_tensor::{Dict, Model, Value};
use redpoll_worker::App;
use tempfile::TempDir;

use crate::active::{ActiveRun, dirs_of, strategies_of};
use crate::check::{ClientCheck, check_clients};
use crate::folder::fork::ForkSource;
use crate::folder::{Checkpoint, RunFolder};
use crate::init::{NewRun, OnAttach};
use crate::plan::Plan;
use crate::privacy::TermsContext;
use crate::resume::{RunState, no_model};
use crate::server::{Occasion, Server};
use crate::settings::check_can_play;
use crate::watch::{History, Record};
use crate::{Error, Phase, Progress, Result, Settings};

pub use rounds::Rounds;

/// One training run. If its folder already holds rounds, it resumes after the last of them.
pub struct Run {
    state: RunState,
    active: Option<ActiveRun>,
    runner: Arc<dyn Runner>,
    /// Whether the run has a model in the form that its hooks take, and not only one from its folder.
    can_play: bool,
    /// The round after which the workers last heard that the run had ended.
    finished: u64,
    /// The round that the latest loop was to reach.
    last: u64,
    /// Where warnings go, if not where notices do.
    warn: Option<Notify>,
    _temporary: Option<TempDir>,
}

/// What the command and the binding settle before `init` is called, since that may start the workers.
#[doc(hidden)]
#[derive(Default)]
pub struct RunOptions {
    /// As [`Run::on_notice`].
    pub on_notice: Option<Notify>,
    pub on_attach: Option<OnAttach>,
    /// Whether the run is only for queries, which need no model.
    pub skips_init: bool,
    /// Whether the run is only for calls outside of rounds, so that `init` must not begin it in its folder.
    pub never_plays: bool,
    /// Whether rounds follow at once, so that workers which `init` has started can stay.
    pub plays_at_once: bool,
    /// The last round that is to be run, which is the default for the `rounds` of a new run's privacy.
    pub last_round: Option<u64>,
}

impl Run {
    /// Checks the settings, makes the first model, and reads how far the folder's run has come.
    pub fn new(app: App, settings: Settings, runner: impl Runner + 'static) -> Result<Self> {
        Self::with_options(app, settings, runner, RunOptions::default())
    }

    #[doc(hidden)]
    pub fn with_options(
        app: App,
        mut settings: Settings,
        runner: impl Runner + 'static,
        options: RunOptions,
    ) -> Result<Self> {
        let given = settings.model.take();
        let stored = settings.out.as_deref().map(|out| RunFolder::unlocked(out).binding_terms());
        let fork = settings.fork.as_deref().map(ForkSource::parse).transpose()?;
        let stored = stored.filter(|it| it.any()).or_else(|| fork.as_ref().map(ForkSource::terms));
        let context =
            TermsContext { stored: stored.unwrap_or_default(), last_round: options.last_round };
        let mut plan = Plan::new(app, settings, &runner, &context)?;
        if let Some(show) = options.on_notice {
            plan.notify = plan.status.also_to(show);
        }
        let (out, temporary) = match &plan.settings.out {
            Some(out) => (std::path::absolute(out).cannot("use the folder", out)?, None),
            None => {
                let folder = TempDir::with_prefix("redpoll-")
                    .cannot("make a folder in", &std::env::temp_dir())?;
                (folder.path().to_owned(), Some(folder))
            }
        };
        fork.iter().try_for_each(|fork| fork.begin(&plan, &out))?;
        let has_init = RunFolder::unlocked(&out).has_committed_init();
        let on_attach = options.on_attach.unwrap_or_else(|| Box::new(|_, _| ()));
        let mut new = NewRun::new(RunState::new(plan, out), Arc::new(runner), on_attach);
        (new.state.was_given_a_model, new.plays) = (given.is_some(), !options.never_plays);
        new.state.last_round = options.last_round;
        match given {
            Some(model) => new.state.set_first_model(model.copied()?)?,
            None if has_init || options.skips_init => {}
            None => new = new.call_init()?,
        }
        let (can_play, app) = (has_init || new.state.has_model(), &new.state.plan.hooks.app);
        if !can_play && !options.skips_init && app.queries.is_empty() && check_can_play(app).is_ok()
        {
            return Err(no_model());
        }
        if new.active.is_none() {
            let out = &new.state.out;
            let folder = out.exists().then(|| RunFolder::lock_if_writable(out)).transpose()?;
            folder.iter().try_for_each(|folder| new.state.catch_up(folder))?;
            strategies_of(&new.state, folder.as_ref())?;
            let given_key = new.state.plan.settings.privacy_key.as_deref();
            RunFolder::unlocked(&new.state.out).privacy(&new.state.checkpoint, given_key)?;
            new.attach(false)?;
        }
        let NewRun { state, runner, active, .. } = new;
        let active = active.filter(|_| options.plays_at_once);
        Ok(Self {
            state,
            active,
            runner,
            can_play,
            finished: 0,
            last: 0,
            warn: None,
            _temporary: temporary,
        })
    }

    /// The number of the last committed round; 0 before the first.
    pub fn round(&self) -> u64 {
        self.state.checkpoint.round
    }

    /// The last committed round's model, or the first model.
    pub fn model(&self) -> &Model {
        &self.state.model
    }

    /// Checks, without running a round, whether each client has joined, has the code, accepts the terms
    /// and gets through `setup`. It changes no state. Workers get the run's deadline to appear, or else
    /// 15 s.
    pub fn check(&mut self) -> Result<Vec<ClientCheck>> {
        let check = |state: &RunState, session: &mut dyn Session| {
            let Checkpoint { round, config, roster, .. } = &state.checkpoint;
            let config = state.plan.config_of(Phase::Train, round + 1, config)?;
            check_clients(&state.plan, session, roster, config)
        };
        if let Some(tools) = self.active.as_mut().and_then(|active| active.tools.as_mut()) {
            tools.call_off_training()?;
            return check(&self.state, tools.session.as_mut());
        }
        let folder = self.open()?;
        self.show_warnings();
        let id = self.state.checkpoint.id.clone().map_or_else(|| random::hex_digits(32), Ok)?;
        let mut session =
            self.state.plan.start(&*self.runner, dirs_of(&self.state, &folder, id))?;
        check(&self.state, session.as_mut())
    }

    /// The run's terms, as they have been settled.
    #[doc(hidden)]
    pub fn terms(&self) -> &redpoll_privacy::terms::PrivacyTerms {
        &self.state.plan.terms
    }

    /// The run's folder.
    pub fn out(&self) -> &Path {
        &self.state.out
    }

    /// The record of each round in the folder, including those from before a resume.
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
            && checkpoint.is_committed()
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

    /// Has `work` make calls that change no state, given the run's model if it has one. Clients are told
    /// the last committed round, plus `ahead`. Warnings speak of `subject`.
    pub(crate) fn aside<T>(
        &mut self,
        subject: &str,
        ahead: u64,
        work: impl FnOnce(&Server, Option<&Model>) -> Result<T>,
    ) -> Result<T> {
        let (is_between_rounds, active) = (self.active.is_some(), self.active.take());
        let mut active = active.map(Ok).unwrap_or_else(|| {
            let folder = self.open()?;
            ActiveRun::start(&mut self.state, &*self.runner, folder, false)
        })?;
        let server = active.open_server(&self.state, Occasion::Aside, self.round() + ahead)?;
        // A model that only the folder has given may lack the form that the hooks take.
        let result = work(&server, self.can_play.then_some(&self.state.model));
        let mut end = active.close_server(server)?;
        end.roster.take().into_iter().for_each(|roster| self.state.keep_roster(roster));
        self.show_warnings();
        if result.is_err() {
            // The error already names the failed clients.
            end.round.failures.clear();
        }
        let warn = self.warn.as_ref().unwrap_or(&self.state.plan.notify);
        end.round.warnings_about(subject).iter().for_each(|warning| warn(warning));
        let is_fit = matches!(result, Ok(_) | Err(Error::Invalid(_) | Error::RoundFailed(_)));
        self.active = (is_between_rounds && is_fit).then_some(active);
        result
    }

    fn show_warnings(&mut self) {
        let warn = self.warn.as_ref().unwrap_or(&self.state.plan.notify);
        self.state
            .warnings
            .drain(..)
            .filter(|warning| self.state.plan.is_new(warning))
            .for_each(|warning| warn(&warning));
    }

    /// Sets the function that gets the run's notices, such as what it is waiting for. By default they go
    /// to standard error.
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
        let report = Mutex::new(report);
        self.state.plan.on_progress = Arc::new(move |progress| lock(&report)(progress));
    }
}
