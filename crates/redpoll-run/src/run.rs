use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use redpoll_aggregate::{Aggregator, Options};
use redpoll_runner::{Error as RunnerError, Job, Notify, Place, Runner, Session};
use redpoll_store::Id;
use redpoll_tensor::{Dict, IoContext, Model, Value};
use tempfile::TempDir;

use crate::client::messages::Opening;
use crate::client::{Clients, Hooks, guarded};
use crate::folder::{Checkpoint, Folder};
use crate::settings::share_of;
use crate::{App, Context, Error, Progress, Result, Roster, Round, Settings, config, round, seeds};

/// The bytes of updates that the coordinator keeps in memory.
const MEMORY: usize = 64 << 20;

/// Where notices go by default.
pub fn to_standard_error() -> Notify {
    Arc::new(|line| drop(writeln!(std::io::stderr(), "{line}")))
}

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
    notify: Notify,
    _temporary: Option<TempDir>,
}

/// What stays the same from round to round.
pub(crate) struct Plan {
    pub(crate) settings: Settings,
    pub(crate) names: Vec<String>,
    pub(crate) hooks: Arc<Hooks>,
    pub(crate) on_progress: Box<dyn Fn(Progress) + Send>,
    device: String,
}

/// What a run holds only while it plays rounds. The workers end before the folder is let go.
pub(crate) struct Active {
    pub(crate) session: Box<dyn Session>,
    pub(crate) aggregator: Aggregator,
    pub(crate) folder: Folder,
}

impl Run {
    /// Checks the settings, makes the first model, and reads how far the folder's run has come.
    pub fn new(app: App, mut settings: Settings, runner: impl Runner + 'static) -> Result<Self> {
        runner.check()?;
        let names = settings.check(&app)?;
        let given = settings.model.take();
        settings.config = Value::copied_dict(settings.config)?;
        let (out, temporary) = match &settings.out {
            Some(out) => (std::path::absolute(out).cannot("use the folder", out)?, None),
            None => {
                let folder = TempDir::with_prefix("redpoll-")
                    .cannot("make a folder in", &std::env::temp_dir())?;
                (folder.path().to_owned(), Some(folder))
            }
        };
        let (hooks, device) = (Hooks::new(app), runner.device().to_owned());
        let plan = Plan { settings, names, hooks, on_progress: Box::new(|_| ()), device };
        let model = plan.first_model(given)?;
        let checkpoint = Checkpoint::before_any_round(&plan.settings);
        let runner = Box::new(runner);
        let mut run = Self {
            plan,
            runner,
            out,
            model,
            checkpoint,
            active: None,
            notify: to_standard_error(),
            _temporary: temporary,
        };
        let folder = run.out.exists().then(|| run.open()).transpose()?;
        run.aggregator(folder.as_ref())?;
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
        let settings = &self.plan.settings;
        let Some(mut saved) = folder.checkpoint()? else {
            return match self.round() {
                0 => Ok(folder),
                _ => Err(folder.cannot_resume("its checkpoint is gone")),
            };
        };
        let mismatch = |what: String| {
            folder.cannot_resume(format!("{what}\n  To start anew, choose another folder."))
        };
        if saved.seed != settings.seed {
            return Err(mismatch(format!("its seed is {}, not {}", saved.seed, settings.seed)));
        }
        if saved.strategy != settings.strategy.to_string() {
            let theirs = redpoll_tensor::text::line(&saved.strategy);
            return Err(mismatch(format!("its strategy is {theirs}, not {}", settings.strategy)));
        }
        if (saved.round, saved.checksum) != (self.round(), self.checkpoint.checksum) {
            let data = folder.model(&saved)?.paired_with(self.model.layout());
            let data =
                data.map_err(|how| mismatch(format!("its model has another layout\n  {how}")))?;
            self.model = self.model.with_data(data).copied()?;
        }
        folder.publish(&saved)?;
        saved.config = config::resumed(saved.config, &saved.given, &settings.config);
        saved.given = settings.config.clone();
        self.checkpoint = saved;
        Ok(folder)
    }

    fn aggregator(&self, folder: Option<&Folder>) -> Result<Aggregator> {
        let settings = &self.plan.settings;
        let mut options = Options::from(settings.strategy.clone());
        (options.model, options.buffers) = (Some(self.model.clone()), settings.buffers.clone());
        (options.memory, options.spill_dir) = (MEMORY, folder.map(Folder::scratch));
        let mut aggregator = Aggregator::new(options)?;
        if let Some(folder) = folder.filter(|_| self.round() > 0 && settings.strategy.has_state()) {
            aggregator.combiner().load_state(&folder.strategy_state(self.round()))?;
        }
        Ok(aggregator)
    }

    /// Takes the folder and starts the workers, unless round `last` has been played.
    fn activate(&mut self, last: u64) -> Result<Option<Active>> {
        let folder = self.open()?;
        if self.round() >= last {
            return Ok(None);
        }
        let aggregator = self.aggregator(Some(&folder))?;
        let id = self.checkpoint.id.clone().map_or_else(|| Id::new().map(|id| id.to_string()), Ok);
        let id = self.checkpoint.id.insert(id.map_err(RunnerError::from)?).clone();
        let Plan { settings, names, hooks, .. } = &self.plan;
        let evaluating =
            if hooks.app.evaluate.is_some() { settings.evaluate_fraction } else { 0.0 };
        let mut session = self.runner.start(Job {
            service: Box::new(Clients::new(hooks.clone())),
            program: &|| hooks.app.program(),
            opening: self.plan.opening().to_value(),
            dir: folder.clients(),
            files: crate::client::files,
            scratch: folder.scratch(),
            width: share_of(settings.fraction.max(evaluating), names.len()),
            run: id,
            patience: settings.deadline,
            notify: self.notify.clone(),
        })?;
        if let Roster::Count(count) = settings.clients {
            let roster = &mut self.checkpoint.roster;
            if let Some(names) = session.enlist(count, roster)? {
                *roster = names;
            }
            if roster.len() == count {
                self.plan.names = roster.clone();
            }
        }
        Ok(Some(Active { session, aggregator, folder }))
    }

    /// Plays one round, unless round `last` has been played. The run stays active after a round.
    #[doc(hidden)]
    pub fn next_round(&mut self, last: u64) -> Result<Option<Round>> {
        if self.round() >= last {
            self.pause();
            return Ok(None);
        }
        let active = match self.active.take() {
            None => self.activate(last)?,
            active => active,
        };
        let Some(mut active) = active else { return Ok(None) };
        let round = round::play(self, &mut active)?;
        self.active = Some(active);
        Ok(Some(round))
    }

    /// Ends the workers and frees the folder.
    #[doc(hidden)]
    pub fn pause(&mut self) {
        if let Some(mut active) = self.active.take() {
            active.session.finish();
        }
    }

    /// Sets where the run says what it is waiting for; by default, to standard error.
    pub fn on_notice(&mut self, show: impl Fn(&str) + Send + Sync + 'static) {
        self.notify = Arc::new(show);
    }

    #[doc(hidden)]
    pub fn on_progress(&mut self, report: impl Fn(Progress) + Send + 'static) {
        self.plan.on_progress = Box::new(report);
    }
}

impl Plan {
    fn opening(&self) -> Opening {
        let config = self.with_strategy(&self.settings.config);
        Opening { seed: self.settings.seed, clients: self.names.len(), config }
    }

    /// `config` as hooks see it.
    pub(crate) fn with_strategy(&self, config: &Dict) -> Dict {
        let mut config = config.clone();
        if let Some((key, value)) = self.settings.strategy.client_config() {
            config.entry(key.into()).or_insert(value.into());
        }
        config
    }

    /// The context for a hook on the coordinator.
    pub(crate) fn context(&self, hook: &str, round: u64, config: &Dict) -> Result<Context> {
        let place = Place { device: self.device.clone(), ..Place::default() };
        let context = self.hooks.context(&self.opening(), &place);
        let context = context.map_err(|fault| Error::Hook { hook: seeds::SETUP, fault })?;
        let seed = seeds::for_call(self.settings.seed, round, hook, "");
        Ok(Context { round, seed, config: self.with_strategy(config), ..context })
    }

    fn first_model(&self, given: Option<Model>) -> Result<Model> {
        let model = match (given, &self.hooks.app.init) {
            (Some(model), _) => model,
            (None, Some(init)) => {
                let mut context = self.context(seeds::INIT, 0, &self.settings.config)?;
                guarded(|| init(&mut context))
                    .map_err(|fault| Error::Hook { hook: seeds::INIT, fault })?
            }
            (None, None) => {
                return Err(Error::Setting(
                    "the run has no model: give one, or give the app an init hook".into(),
                ));
            }
        };
        Ok(model.copied()?)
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
