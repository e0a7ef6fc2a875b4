//! What stays the same from round to round, and how its clients are started.

use std::path::PathBuf;
use std::sync::Arc;

use redpoll_aggregate::{Aggregator, Options};
use redpoll_runner::roll::enlist;
use redpoll_runner::{Job, Notify, Place, Runner, Session};
use redpoll_tensor::{Dict, Model, Value};

use crate::client::messages::Opening;
use crate::client::{Clients, Hooks, guarded};
use crate::settings::share_of;
use crate::watch::Beacon;
use crate::{
    App, Context, Error, Phase, Progress, Result, Roster, Settings, seeds, to_standard_error,
};

/// The bytes of updates that the coordinator keeps in memory.
const MEMORY: usize = 64 << 20;

pub(crate) struct Plan {
    pub(crate) settings: Settings,
    /// The roster.
    pub(crate) names: Vec<String>,
    /// Whether each round adds those to it that have come.
    pub(crate) is_open: bool,
    pub(crate) hooks: Arc<Hooks>,
    pub(crate) on_progress: Box<dyn Fn(Progress) + Send>,
    pub(crate) notify: Notify,
    pub(crate) beacon: Beacon,
    device: String,
}

/// Which run its clients serve, and where.
pub(crate) struct Premises {
    pub(crate) id: String,
    pub(crate) is_resumed: bool,
    /// For simulated clients' state.
    pub(crate) clients: PathBuf,
    pub(crate) scratch: PathBuf,
}

impl Plan {
    pub(crate) fn new(app: App, mut settings: Settings, runner: &dyn Runner) -> Result<Self> {
        runner.check()?;
        let names = settings.check(&app)?;
        settings.config = Value::copied_dict(settings.config)?;
        let beacon = Beacon::default();
        Ok(Self {
            settings,
            names,
            is_open: false,
            hooks: Hooks::new(app),
            on_progress: Box::new(|_| ()),
            notify: beacon.beside(to_standard_error()),
            beacon,
            device: runner.device().to_owned(),
        })
    }

    pub(crate) fn start(&self, runner: &dyn Runner, at: Premises) -> Result<Box<dyn Session>> {
        let Self { settings, hooks, .. } = self;
        let evaluating =
            if hooks.app.evaluate.is_some() { settings.evaluate_fraction } else { 0.0 };
        Ok(runner.start(Job {
            service: Box::new(Clients::new(hooks.clone())),
            program: &|| hooks.app.program(),
            opening: self.opening().to_value(),
            dir: at.clients,
            files: crate::client::files,
            scratch: at.scratch,
            width: share_of(settings.fraction.max(evaluating), settings.clients.len()),
            run: at.id,
            is_resumed: at.is_resumed,
            patience: settings.deadline,
            notify: self.notify.clone(),
        })?)
    }

    /// Settles who takes part. `roster` has the workers that have joined the run, and gets more.
    pub(crate) fn muster(
        &mut self,
        session: &mut dyn Session,
        roster: &mut Vec<String>,
    ) -> Result<()> {
        match self.settings.clients {
            Roster::Count(count) => {
                if let Some(names) = enlist(session, roster, (count, count), &self.notify)? {
                    *roster = names;
                }
                if roster.len() == count {
                    self.names.clone_from(roster);
                }
            }
            Roster::Online { .. } if session.roll()?.is_some() => {
                (self.names, self.is_open) = (roster.clone(), true);
            }
            _ => {}
        }
        session.expect((!self.is_open).then_some(&self.names));
        Ok(())
    }

    pub(crate) fn aggregator(&self, model: Model, scratch: Option<PathBuf>) -> Result<Aggregator> {
        let mut options = Options::from(self.settings.strategy.clone());
        (options.model, options.buffers) = (Some(model), self.settings.buffers.clone());
        (options.memory, options.spill_dir) = (MEMORY, scratch);
        Ok(Aggregator::new(options)?)
    }

    fn opening(&self) -> Opening {
        let config = self.with_strategy(&self.settings.config);
        Opening { seed: self.settings.seed, clients: self.settings.clients.len(), config }
    }

    /// `config` as hooks see it.
    pub(crate) fn with_strategy(&self, config: &Dict) -> Dict {
        let mut config = config.clone();
        if let Some((key, value)) = self.settings.strategy.client_config() {
            config.entry(key.into()).or_insert(value.into());
        }
        config
    }

    /// The config of the calls of one phase.
    pub(crate) fn config_of(&self, phase: Phase, round: u64, config: &Dict) -> Result<Dict> {
        let mut whole = self.with_strategy(config);
        if let Some(instruct) = &self.hooks.app.instructors[phase as usize] {
            let mut context = self.context(phase.name(), round, config)?;
            let more = guarded(|| instruct(&mut context));
            whole.extend(more.map_err(|fault| Error::Hook { hook: "server", fault })?);
        }
        Ok(whole)
    }

    /// The context for a hook on the coordinator.
    pub(crate) fn context(&self, hook: &str, round: u64, config: &Dict) -> Result<Context> {
        let place = Place { device: self.device.clone(), ..Place::default() };
        let context = self.hooks.context(&self.opening(), &place);
        let context = context.map_err(|fault| Error::Hook { hook: seeds::SETUP, fault })?;
        let seed = seeds::for_call(self.settings.seed, round, hook, "");
        Ok(Context { round, seed, config: self.with_strategy(config), ..context })
    }

    pub(crate) fn first_model(&mut self) -> Result<Model> {
        let model = match (self.settings.model.take(), &self.hooks.app.init) {
            (Some(model), _) => model,
            (None, Some(init)) => {
                let mut context = self.context(seeds::INIT, 0, &self.settings.config)?;
                guarded(|| init(&mut context))
                    .map_err(|fault| Error::Hook { hook: seeds::INIT, fault })?
            }
            (None, None) => {
                return Err(Error::Invalid(
                    "the run has no model: give one, or give the app an init hook".into(),
                ));
            }
        };
        Ok(model.copied()?)
    }
}
