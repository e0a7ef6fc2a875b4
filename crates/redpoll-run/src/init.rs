//! Makes a run's first model. If `init` uses its server, the workers start, and `init` is committed.

use std::path::Path;
use std::sync::Arc;

use redpoll_runner::Runner;
use redpoll_sys::exclusive::Exclusive;
use redpoll_tensor::Model;
use redpoll_worker::client::guarded;
use redpoll_worker::seeds;

use crate::active::ActiveRun;
use crate::folder::RunFolder;
use crate::resume::RunState;
use crate::server::{Occasion, Server, StartServer};
use crate::{Error, Result, round};

/// Called once the runner has been told the run's folder. It gets that folder, and whether `init` is
/// waiting for workers.
pub(crate) type OnAttach = Box<dyn FnOnce(&Path, bool) + Send>;

/// A run that is being made.
pub(crate) struct NewRun {
    pub(crate) state: RunState,
    pub(crate) runner: Arc<dyn Runner>,
    /// `None` once the runner has been attached.
    pub(crate) on_attach: Option<OnAttach>,
    /// The workers, if `init` has started them.
    pub(crate) active: Option<ActiveRun>,
    server: Option<Server>,
    /// Whether the run may have rounds. If not, an `init` that uses its server is not committed.
    pub(crate) plays: bool,
}

impl NewRun {
    pub(crate) fn new(state: RunState, runner: Arc<dyn Runner>, on_attach: OnAttach) -> Self {
        Self { state, runner, on_attach: Some(on_attach), active: None, server: None, plays: true }
    }

    /// Tells the runner the run's folder, unless that has been done.
    pub(crate) fn attach(&mut self, is_for_init: bool) -> Result<()> {
        if self.on_attach.is_some() {
            self.runner.attach(&self.state.out)?;
        }
        self.on_attach.take().into_iter().for_each(|hear| hear(&self.state.out, is_for_init));
        Ok(())
    }

    fn server(&mut self) -> Result<Server> {
        if let Some(server) = &self.server {
            return Ok(server.clone());
        }
        let folder = RunFolder::lock(&self.state.out)?;
        if folder.checkpoint()?.is_some_and(|it| it.is_committed()) {
            return Err(folder.cannot_resume(
                "it began with an init that did not use ctx.server\n  To start anew, choose another folder.",
            ));
        }
        self.state.catch_up(&folder)?;
        self.attach(true)?;
        let started = ActiveRun::start(&mut self.state, &*self.runner, folder, self.plays)?;
        let active = self.active.insert(started);
        Ok(self.server.insert(active.open_server(&self.state, Occasion::Init, 0)?).clone())
    }

    /// Gives the run the model of the app's `init`, if it has one.
    pub(crate) fn call_init(self) -> Result<Self> {
        let plan = self.state.plan.clone();
        let Some(init) = &plan.hooks.app.init else { return Ok(self) };
        let mut context = plan.context(seeds::INIT, 0, &plan.settings.config)?;
        let shared = Arc::new(Exclusive::new(Some(self)));
        let (for_hook, ended) =
            (shared.clone(), || Error::Invalid("ctx.server is used after init".into()));
        let start: StartServer = Box::new(move || {
            let started = for_hook.with(|run| run.as_mut().ok_or_else(ended)?.server());
            started.map_err(|reentered| Error::Invalid(reentered.to_string()))?
        });
        context.server = Some(Arc::new(start));
        let model = guarded(|| init(&mut context)).map_err(|it| Error::of_hook(seeds::INIT, it));
        let mut run = shared.with(Option::take).ok().flatten().ok_or_else(ended)?;
        let model = model.and_then(|model| round::refuse_none(seeds::INIT, model));
        let taken = run.take_first(model);
        match &mut run.active {
            Some(active) => active.record_failure(taken),
            None => taken,
        }
        .map(|()| run)
    }

    fn take_first(&mut self, model: Result<Model>) -> Result<()> {
        let Some((mut server, active)) = self.server.take().zip(self.active.as_mut()) else {
            return self.state.set_first_model(model?.copied()?);
        };
        let model = model.and_then(|model| server.end_function(&model, None));
        let end = active.close_server(server);
        let (model, end) = (model?, end?);
        self.state.set_first_model(model.clone())?;
        let round = if self.plays {
            round::commit(&mut self.state, active, model, end)?
        } else {
            let checkpoint = &mut self.state.checkpoint;
            (checkpoint.config, checkpoint.saves) = (end.config, end.saves);
            end.roster.into_iter().for_each(|roster| self.state.keep_roster(roster));
            end.round
        };
        self.state.warnings.extend(round.warnings_about("init"));
        Ok(())
    }
}
