//! One client of a larger run, which passes each call down to clients of its own.
//!
//! To its worker it is an app like any other. What it must remember of its clients is its `ctx.state`,
//! so when the larger run does a round again, theirs is rolled back with it.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use redpoll_aggregate::{Metrics, Update, UserError};
use redpoll_runner::{Runner, Session};
use redpoll_sys::IoContext;
use redpoll_sys::notice::Notify;
use redpoll_sys::process::lock;
use redpoll_tensor::{Model, Value, record};
use redpoll_worker::child::Code;
use redpoll_worker::client::messages::Opening;
use redpoll_worker::client::{service, state};
use redpoll_worker::{
    App, Context, Description, END, Fault, Request, Score, Service, ServiceOptions,
};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::plan::{Plan, RunDirs};
use crate::saves::{Saves, Slots};
use crate::server::{RoundEnd, RoundStart, Server};
use crate::{Error, Phase, Result, Roster, Round, RoundFailed, Settings, round};

/// A site: the settings that it applies to its own clients, and the runner that reaches them.
pub struct Site {
    app: App,
    settings: Settings,
    runner: Box<dyn Runner>,
    /// Where to say what it is waiting for.
    pub notify: Notify,
    /// Called after each phase that has succeeded.
    pub report: fn(Phase, &Round),
}

impl Site {
    /// Checks the settings. The runner may keep files in `out`.
    pub fn new(
        mut app: App,
        settings: Settings,
        runner: Box<dyn Runner>,
        out: &Path,
    ) -> Result<Self> {
        // The larger run has already made each round's config.
        app.config_hooks = <_>::default();
        Plan::new(app.clone(), settings.clone(), &runner)?;
        if settings.strategy.has_state() {
            return Err(Error::Invalid(format!(
                "a site can't use {}, which keeps state: give that to the run at the top",
                settings.strategy.name()
            )));
        }
        runner.attach(out)?;
        Ok(Self {
            app,
            settings,
            runner,
            notify: redpoll_sys::notice::to_standard_error(),
            report: |_, _| (),
        })
    }

    /// What a worker is to serve. Updates on their way lie in a folder within `scratch`.
    pub fn into_code(self, scratch: PathBuf) -> Code {
        let site = Arc::new(self);
        Code::Here(Arc::new(move || {
            let (site, scratch) = (site.clone(), scratch.clone());
            Box::new(SiteService { site, scratch, service: service(App::default()), clients: None })
        }))
    }
}

/// What a site remembers of its clients, as its own `ctx.state`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct SiteState {
    roster: Vec<String>,
    saves: Saves,
    /// The entries of `reset_state` that have been applied.
    reset: Vec<String>,
}

impl SiteState {
    /// The site's states in `dir` that can be read, accepted or not.
    fn all_in(dir: &Path) -> impl Iterator<Item = Self> {
        state::all(dir).filter_map(|state| record::from_value(state).ok())
    }
}

/// The service that the site's worker serves.
struct SiteService {
    site: Arc<Site>,
    scratch: PathBuf,
    service: Box<dyn Service + Send>,
    clients: Option<Arc<Mutex<SiteClients>>>,
}

/// The site's own clients, in one larger run.
struct SiteClients {
    site: Arc<Site>,
    plan: Plan,
    session: Box<dyn Session>,
    /// The workers that have joined; `None` until the first call.
    roster: Option<Vec<String>>,
    /// Where its state is.
    dir: PathBuf,
    scratch: TempDir,
}

impl SiteService {
    fn start(&self, options: &ServiceOptions, opening: Opening) -> Result<SiteClients> {
        let (site, mut settings) = (self.site.clone(), self.site.settings.clone());
        (settings.seed, settings.config) = (opening.seed, opening.config);
        settings.config.extend(options.overrides.clone());
        let mut plan = Plan::new(site.app.clone(), settings, &site.runner)?;
        // The larger run knows the seeds of the clients that this site simulates, too.
        (plan.notify, plan.seeding) = (site.notify.clone(), options.seeding.max(opening.seeding));
        let scratch = TempDir::new_in(&self.scratch).cannot("make a folder in", &self.scratch)?;
        let dirs = RunDirs {
            // The folder is named after the larger run.
            id: options.dir.file_name().unwrap_or_default().to_string_lossy().into(),
            is_resumed: true,
            clients: options.dir.join("clients"),
            scratch: scratch.path().into(),
        };
        let session = plan.start(&site.runner, dirs)?;
        Ok(SiteClients { site, plan, session, roster: None, dir: options.dir.clone(), scratch })
    }
}

impl Service for SiteService {
    fn describe(&self) -> Description {
        Description { version: self.site.app.version.clone(), functions: Vec::new(), trains: true }
    }

    fn passes_calls_on(&self) -> bool {
        true
    }

    fn prepare(&mut self, options: ServiceOptions, opening: Value) -> Result<(), Fault> {
        let clients = self.start(&options, record::from_value(opening.clone())?).map_err(fault)?;
        let clients = Arc::new(Mutex::new(clients));
        let (trains, evaluates) = (clients.clone(), clients.clone());
        let app = App::new(&self.site.app.version)
            .train(move |model, ctx| lock(&trains).train(model, ctx))
            .evaluate(move |model, ctx| lock(&evaluates).evaluate(model, ctx));
        (self.service, self.clients) = (service(app), Some(clients));
        self.service.prepare(options, opening)
    }

    fn call(&mut self, request: Request<'_>) -> Result<Value, Fault> {
        if request.function != END {
            return self.service.call(request);
        }
        self.clients.iter().for_each(|clients| lock(clients).finish(request.shared));
        Ok(Value::None)
    }
}

fn fault(error: Error) -> Fault {
    let kind = if matches!(error, Error::RoundFailed(_)) { "RoundFailed" } else { "Error" };
    Fault::new(kind, &error.to_string())
}

/// The metrics of a round's one phase, under the names that its clients gave them.
fn without_prefix(metrics: Metrics) -> Metrics {
    metrics.into_iter().filter_map(|(name, x)| Some((name.split_once('.')?.1.into(), x))).collect()
}

impl SiteClients {
    fn train(&mut self, model: Model, ctx: &mut Context) -> Result<Option<Update>, UserError> {
        let round = self.play(Phase::Train, model, ctx).map_err(fault)?;
        let mut update = Update::new(round.model, round.samples);
        update.metrics = without_prefix(round.metrics);
        Ok((update.samples > 0).then_some(update))
    }

    fn finish(&mut self, model: &Value) {
        // A site that has had no call since its start still knows who has a right to the model.
        if self.roster.is_none() {
            let saved = || SiteState::all_in(&self.dir).next().map(|state| state.roster);
            let members = match self.plan.settings.clients {
                Roster::Online { .. } => None,
                Roster::Count(_) => Some(saved().unwrap_or_default()),
                _ => Some(self.plan.names.clone()),
            };
            self.session.expect(members.as_deref());
        }
        self.session.finish(model);
    }

    fn evaluate(&mut self, model: Model, ctx: &mut Context) -> Result<Option<Score>, UserError> {
        let Round { number: round, samples, metrics, failures, evaluation_shortfall, .. } =
            self.play(Phase::Evaluate, model, ctx).map_err(fault)?;
        if let Some(reason) = evaluation_shortfall {
            return Err(fault(RoundFailed { round, reason, failures }.into()).into());
        }
        let mut score = Score::new(samples);
        score.metrics = without_prefix(metrics);
        Ok((samples > 0).then_some(score))
    }

    /// Plays one phase of the larger run's round with the site's own clients.
    fn play(&mut self, phase: Phase, model: Model, ctx: &mut Context) -> Result<Round> {
        let session = self.session.as_mut();
        let SiteState { mut roster, mut saves, reset } =
            record::from_value(ctx.state.clone().into())?;
        let roster = match &mut self.roster {
            Some(roster) => roster,
            none => {
                self.plan.settle_roster(session, &mut roster)?;
                none.insert(roster)
            }
        };
        let reset = self.plan.reset_state(&mut saves, &reset)?;
        // Each of the site's own states that the larger run keeps needs those of its clients.
        let kept: Vec<_> = SiteState::all_in(&self.dir).collect();
        let start = RoundStart {
            plan: &self.plan,
            number: ctx.round,
            config: &ctx.config,
            saves,
            slots: Slots { branch: "", kept: kept.iter().map(|state| &state.saves).collect() },
            resumed_with: None,
            may_be_empty: true,
            scratch: self.scratch.path(),
        };
        let mut aggregator = None;
        let mut server = Server::new(start, session, &mut aggregator);
        server.round.reset = reset;
        let played = match phase {
            Phase::Train => round::built_in(model, &mut server).map(|new| server.round.model = new),
            Phase::Evaluate => {
                server.evaluate(&model).map(|samples| server.round.samples = samples)
            }
        };
        let end = played.map(|()| server.finish());
        let RoundEnd { round, saves, roster: grown } =
            end.inspect_err(|_| _ = self.session.cancel(&|_| true))?;
        if let Some(grown) = grown {
            self.plan.names.clone_from(&grown);
            *roster = grown;
        }
        let (roster, reset) = (roster.clone(), self.plan.settings.reset_state.clone());
        if let Value::Dict(state) = record::to_value(&SiteState { roster, saves, reset }) {
            ctx.state = state;
        }
        (self.site.report)(phase, &round);
        Ok(round)
    }
}
