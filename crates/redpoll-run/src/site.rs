//! One client of a larger run, which passes each call down to clients of its own.
//!
//! To its worker it is an app like any other. What it must remember of its clients is its `ctx.state`,
//! so when the larger run does a round again, theirs is rolled back with it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use redpoll_aggregate::{Baseline, Strategy, Update, UserError};
use redpoll_runner::Runner;
use redpoll_sys::notice::Notify;
use redpoll_sys::process::lock;
use redpoll_sys::{IoContext, text};
use redpoll_tensor::{Model, Value, record};
use redpoll_worker::child::{Code, Program};
use redpoll_worker::client::messages::Opening;
use redpoll_worker::client::{service, state};
use redpoll_worker::{
    App, CHECK, Context, Description, END, Fault, Request, Score, Service, ServiceOptions,
    ShippedApp, ShippedLoader, WorkerCode,
};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::check::check_clients;
use crate::code::RunCode;
use crate::error::describe_failures;
use crate::plan::{Plan, RunDirs};
use crate::privacy::RunPrivacy;
use crate::saves::{Saves, Slots};
use crate::server::{
    Occasion, RoundEnd, RoundStart, RunStrategies, Server, ServerCall, ServerTools,
};
use crate::simulated_time::SimulatedTime;
use crate::{Error, Phase, Result, Roster, Round, RoundFailed, Settings};

/// A site: the settings that it applies to its own clients, and the runner that reaches them.
pub struct Site {
    /// `None` if it serves only shipped apps.
    app: Option<App>,
    settings: Settings,
    runner: Box<dyn Runner>,
    /// Whether `abandon_round` is yet to be applied.
    abandons: AtomicBool,
    /// Where to say what it is waiting for.
    pub notify: Notify,
    /// Called after each phase that has succeeded.
    pub report: fn(Phase, &Round),
}

impl Site {
    /// Checks the settings. The runner may keep files in `out`.
    pub fn new(
        mut app: Option<App>,
        settings: Settings,
        runner: Box<dyn Runner>,
        out: &Path,
    ) -> Result<Self> {
        // The larger run has already made each round's config.
        app.iter_mut().for_each(|app| app.config_hooks = <_>::default());
        if settings.privacy.is_some() {
            let why = "a site can't use privacy, which would withhold the samples that weigh its update: give that to the run at the top";
            return Err(Error::Invalid(why.into()));
        }
        match &app {
            Some(app) => Plan::new(app.clone(), settings.clone(), &runner, &<_>::default())?,
            None => {
                Plan::new(unseen_app("", None), for_shipped(&settings), &runner, &<_>::default())?
            }
        };
        if settings.strategy.has_state() {
            return Err(Error::Invalid(format!(
                "a site can't use {}, which keeps state: give that to the run at the top",
                settings.strategy.name()
            )));
        }
        runner.attach(out)?;
        Ok(Self {
            app,
            abandons: settings.abandon_round.into(),
            settings,
            runner,
            notify: redpoll_sys::notice::to_standard_error(),
            report: |_, _| (),
        })
    }

    /// What a worker is to serve. Updates on their way lie in a folder within `scratch`. `load` says how a
    /// simulated client runs a shipped app.
    pub fn into_code(self, scratch: PathBuf, load: Option<ShippedLoader>) -> WorkerCode {
        let (own, site) = (self.app.clone(), Arc::new(self));
        let code = move |app: App, shipped: Option<Arc<RunCode>>| {
            let (site, scratch) = (site.clone(), scratch.clone());
            Code::Here(Arc::new(move || {
                let (site, app, shipped, scratch) =
                    (site.clone(), app.clone(), shipped.clone(), scratch.clone());
                Box::new(SiteService {
                    site,
                    app,
                    shipped,
                    scratch,
                    service: service(App::default()),
                    clients: None,
                })
            }))
        };
        let own = own.into_iter().map(|app| code(app, None)).collect();
        let shipped = load.map(|load| {
            Arc::new(move |shipped: ShippedApp| {
                let program = if let Code::Program(program) = load(shipped.clone()) {
                    Some(program)
                } else {
                    None
                };
                let app = unseen_app(&shipped.identity.version, program);
                code(app, Some(RunCode::passed_on(shipped).into()))
            }) as _
        });
        WorkerCode { own, shipped, passes_calls_on: true }
    }
}

/// What stands for a shipped app in the site's own process, which never imports it. Simulated clients
/// run it through `program`.
fn unseen_app(version: &str, program: Option<Program>) -> App {
    const ELSEWHERE: &str =
        "a shipped app does not run in the site's own process: give it --workers 1 or more";
    let mut app = App::new(version)
        .train(|_, _| Err(ELSEWHERE.into()))
        .evaluate(|_, _| Err(ELSEWHERE.into()));
    app.any_query = Some(Arc::new(|_, _| Err(ELSEWHERE.into())));
    app.started_by(move || program.clone().ok_or_else(|| Fault::new("Error", ELSEWHERE)))
}

/// `settings` without those that are about the files of the site's own app.
fn for_shipped(settings: &Settings) -> Settings {
    Settings {
        ship: false,
        same_code: false,
        include: Vec::new(),
        identity: None,
        ..settings.clone()
    }
}

/// What a site remembers of its clients, as its own `ctx.state`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct SiteState {
    roster: Vec<String>,
    saves: Arc<Saves>,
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
    app: App,
    /// The code that it passes on, if the app is a shipped one.
    shipped: Option<Arc<RunCode>>,
    scratch: PathBuf,
    service: Box<dyn Service + Send>,
    clients: Option<Arc<Mutex<SiteClients>>>,
}

/// The site's own clients, in one larger run.
struct SiteClients {
    site: Arc<Site>,
    plan: Plan,
    /// `None` while a server has them.
    tools: Option<ServerTools>,
    /// The workers that have joined; `None` until the first call.
    roster: Option<Vec<String>>,
    /// Where its state is.
    dir: PathBuf,
    /// For a fork, where its state is for the runs before that.
    earlier_dirs: Vec<PathBuf>,
    scratch: TempDir,
}

impl SiteService {
    fn start(&self, options: &ServiceOptions, opening: Opening) -> Result<SiteClients> {
        let (site, mut settings) = (self.site.clone(), self.site.settings.clone());
        (settings.seed, settings.config) = (opening.seed, opening.config);
        settings.config.extend(options.overrides.clone());
        let checked =
            if self.shipped.is_some() { for_shipped(&settings) } else { settings.clone() };
        let mut plan = Plan::new(self.app.clone(), checked, &site.runner, &<_>::default())?;
        if let Some(shipped) = &self.shipped {
            (plan.code, plan.settings) = (shipped.clone(), settings.into());
        }
        // The larger run knows the seeds of the clients that this site simulates, too.
        (plan.notify, plan.seeding) = (site.notify.clone(), options.seeding.max(opening.seeding));
        let scratch = TempDir::new_in(&self.scratch).cannot("make a folder in", &self.scratch)?;
        let dirs = RunDirs {
            // The folder is named after the larger run.
            id: options.dir.file_name().unwrap_or_default().to_string_lossy().into(),
            is_resumed: true,
            forked_from: options.forked_from.clone(),
            clients: options.dir.join("clients"),
            scratch: scratch.path().into(),
        };
        let mut privacy = RunPrivacy::open(&options.dir.join("privacy"), None, None)?;
        privacy.set_run(&dirs.id, "");
        if site.abandons.swap(false, Ordering::Relaxed) {
            privacy.drop_calls();
        }
        let session = plan.start(&site.runner, dirs)?;
        let strategies = RunStrategies::new(&plan.settings);
        let tools = Some(ServerTools { session, strategies, privacy, checked_model: None });
        let earlier_dirs =
            options.forked_from.iter().map(|name| options.dir.with_file_name(name)).collect();
        Ok(SiteClients {
            site,
            plan,
            tools,
            roster: None,
            dir: options.dir.clone(),
            earlier_dirs,
            scratch,
        })
    }
}

impl Service for SiteService {
    fn describe(&self) -> Description {
        let (version, name, source) =
            (self.app.version.clone(), self.app.name.clone(), self.app.source.clone());
        Description { version, name, source, functions: Vec::new(), trains: true }
    }

    fn passes_calls_on(&self) -> bool {
        true
    }

    fn prepare(&mut self, options: ServiceOptions, opening: Value) -> Result<(), Fault> {
        let clients = self.start(&options, record::from_value(opening.clone())?).map_err(fault)?;
        let clients = Arc::new(Mutex::new(clients));
        let (trains, evaluates) = (clients.clone(), clients.clone());
        let mut app = App::new(&self.app.version)
            .train(move |model, ctx| lock(&trains).train(model, ctx))
            .evaluate(move |model, ctx| lock(&evaluates).evaluate(model, ctx));
        let asks = self.app.any_query.as_ref().map(|_| clients.clone());
        app.any_query =
            asks.map(|it| Arc::new(move |value, ctx: &mut _| lock(&it).ask(value, ctx)) as _);
        for name in self.app.queries.keys() {
            let clients = clients.clone();
            app = app.query(name, move |value, ctx| lock(&clients).ask(value, ctx));
        }
        (self.service, self.clients) = (service(app), Some(clients));
        self.service.prepare(options, opening)
    }

    fn call(&mut self, request: Request<'_>) -> Result<Value, Fault> {
        match (request.function, &self.clients) {
            (END, Some(clients)) => lock(clients).finish(request.shared),
            (CHECK, Some(clients)) => lock(clients).check()?,
            _ => return self.service.call(request),
        }
        Ok(Value::None)
    }
}

fn fault(error: Error) -> Fault {
    // Only the kind leaves the site, unless it sends tracebacks.
    let kind = match &error {
        Error::RoundFailed(_) => "RoundFailed",
        Error::NoSum(_) => "SiteCannotCombineReplies",
        _ => "Error",
    };
    Fault::new(kind, &error.to_string())
}

/// `fault`, with the refusals and the safe errors of the site's clients in `round`, but not their names.
fn with_causes(fault: Fault, round: &Round) -> Fault {
    let causes: Vec<_> = round.evidence.public_causes.iter().collect();
    match causes.is_empty() {
        true => fault,
        false => fault.with_public(&format!("at its own clients, {}", text::some_of(&causes))),
    }
}

/// The metrics of a round's one phase, under the names that its clients gave them.
fn without_prefix<T>(metrics: BTreeMap<String, T>) -> BTreeMap<String, T> {
    metrics.into_iter().filter_map(|(name, x)| Some((name.split_once('.')?.1.into(), x))).collect()
}

/// The samples and metrics of a round's one phase. The larger run finds the headlines again.
fn score_of(mut round: Round) -> Score {
    round.metrics.retain(|name, _| !round.pooled.contains_key(name));
    let mut score = Score::new(round.samples);
    (score.metrics, score.pooled) = (without_prefix(round.metrics), without_prefix(round.pooled));
    score
}

impl SiteClients {
    /// The site's update is the aggregate of its clients', and its extra the sum of theirs.
    fn train(&mut self, model: Model, ctx: &mut Context) -> Result<Option<Update>, UserError> {
        if ctx.call.unchecked {
            let why = "a site can't combine updates of a train with check=False";
            return Err(Fault::new("SiteCannotCombineUncheckedUpdates", why).into());
        }
        let strategy = match &self.plan.settings.strategy {
            own if ctx.call.fednova && own.name() == Strategy::default().name() => {
                "fednova".parse()?
            }
            own => own.clone(),
        };
        if let Some(tools) = &mut self.tools {
            tools.checked_model = Baseline::new(model.clone()).ok();
        }
        let call = ServerCall::from(model).with_value(std::mem::take(&mut ctx.extra));
        let ((model, extra, clients), round) = self.play(Phase::Train, ctx, |server| {
            let replies = server.train(call)?;
            // An update that `aggregate` refuses must not be in the sum, nor the reverse.
            let (mut model, count) = (replies.aggregate_by(&strategy)?, replies.count()?);
            let extra = replies.has_extras()?.then(|| replies.sum()).transpose()?;
            if replies.count()? < count {
                model = replies.aggregate_by(&strategy)?;
            }
            let clients = replies.clients_behind()?;
            Ok((server.end_function(&model)?, extra.unwrap_or_default(), clients))
        })?;
        if let Some(tools) = &mut self.tools {
            tools.checked_model = None;
        }
        let score = score_of(round);
        let mut update = Update::new(model, score.samples).with_extra(extra);
        (update.metrics, update.pooled) = (score.metrics, score.pooled);
        update.site_clients = clients;
        Ok((update.samples > 0).then_some(update))
    }

    /// The site's value is the sum of its clients'.
    fn ask(&mut self, value: Value, ctx: &mut Context) -> Result<Value, UserError> {
        let name = ctx.call.query.clone().unwrap_or_default();
        let (sum, _) = self.play(Phase::Query, ctx, |server| {
            let replies = server.ask(&name, value)?;
            Ok((replies.count()? > 0).then(|| replies.sum()).transpose()?.unwrap_or_default())
        })?;
        Ok(sum)
    }

    /// Fails unless all of its clients are ready. Only the site's own log names them.
    fn check(&mut self) -> Result<(), Fault> {
        let Some(tools) = &mut self.tools else { return Ok(()) };
        let saved = || SiteState::all_in(&self.dir).next().map(|state| state.roster);
        let roster = self.roster.clone().or_else(saved).unwrap_or_default();
        let found =
            check_clients(&self.plan, tools.session.as_mut(), &roster, self.plan.opening().config);
        let problems = found
            .map_err(fault)?
            .into_iter()
            .filter_map(|it| Some((it.client.unwrap_or_default(), it.problem?)));
        match describe_failures(&problems.collect()) {
            none if none.is_empty() => Ok(()),
            causes => {
                Err(Fault::new("SiteIsNotReady", &format!("not all clients are ready:{causes}"))
                    .with_public("not all of its own clients are ready; its log has more"))
            }
        }
    }

    fn finish(&mut self, model: &Value) {
        // A site that has had no call since its start still knows who has a right to the model.
        if self.roster.is_none() {
            let saved = || SiteState::all_in(&self.dir).next().map(|state| state.roster);
            let members = match self.plan.settings.clients {
                Roster::Online { .. } => None,
                Roster::Count(_) => Some(saved().unwrap_or_default()),
                _ => Some(self.plan.names.to_vec()),
            };
            self.tools.iter_mut().for_each(|tools| tools.session.expect(members.as_deref()));
        }
        self.tools.iter_mut().for_each(|tools| tools.session.finish(model));
    }

    fn evaluate(&mut self, model: Model, ctx: &mut Context) -> Result<Option<Score>, UserError> {
        let call = ServerCall::from(model).with_value(std::mem::take(&mut ctx.extra));
        let ((), round) = self.play(Phase::Evaluate, ctx, |server| {
            let samples = server.evaluate_round(call)?;
            server.record(|round, _| {
                round.samples = samples;
                Ok(())
            })
        })?;
        if let Some(reason) = round.evaluation_shortfall.clone() {
            let (subject, failures) = (format!("round {}", round.number), round.failures.clone());
            let failed = RoundFailed { round: round.number, reason, failures, subject };
            return Err(with_causes(fault(failed.into()), &round).into());
        }
        Ok(Some(score_of(round)).filter(|score| score.samples > 0))
    }

    /// Has `work` pass one call of the larger run on to the site's own clients.
    fn play<T>(
        &mut self,
        phase: Phase,
        ctx: &mut Context,
        work: impl FnOnce(&mut Server) -> Result<T>,
    ) -> Result<(T, Round), Fault> {
        let mut server = self.open_server(ctx).map_err(fault)?;
        let played = work(&mut server);
        let (RoundEnd { round, saves, roster: grown, .. }, tools) =
            server.close().map_err(fault)?;
        self.tools = Some(tools);
        let result = played.map_err(|error| with_causes(fault(error), &round))?;
        if let Some(grown) = grown {
            (self.plan.names, self.roster) = (grown.clone().into(), Some(grown));
        }
        let roster = self.roster.clone().unwrap_or_default();
        let reset = self.plan.settings.reset_state.clone();
        if let Value::Dict(state) = record::to_value(&SiteState { roster, saves, reset }) {
            ctx.state = state;
        }
        (self.site.report)(phase, &round);
        Ok((result, round))
    }

    fn open_server(&mut self, ctx: &Context) -> Result<Server> {
        let gone = || Error::Invalid("the site has lost its workers".into());
        let SiteState { mut roster, mut saves, reset } =
            record::from_value(ctx.state.clone().into())?;
        if self.roster.is_none() {
            let session = self.tools.as_mut().ok_or_else(gone)?.session.as_mut();
            self.plan.settle_roster(session, &mut roster)?;
            self.roster = Some(roster);
        }
        let reset = self.plan.reset_state(Arc::make_mut(&mut saves), &reset)?;
        for (client, save) in
            saves.iter().filter(|_| self.plan.simulates && !self.earlier_dirs.is_empty())
        {
            let earlier = self.earlier_dirs.iter().map(|dir| dir.join("clients"));
            state::inherit(&self.dir.join("clients"), earlier, client, save)?;
        }
        // Each of the site's own states that the larger run keeps needs those of its clients.
        let kept = SiteState::all_in(&self.dir).map(|state| state.saves).collect();
        let start = RoundStart {
            plan: self.plan.clone(),
            occasion: Occasion::Site(ctx.call.clone()),
            number: ctx.round,
            config: ctx.config.clone(),
            state: <_>::default(),
            last: None,
            clock: self.plan.has_simulated_clock().then(SimulatedTime::default),
            saves,
            slots: Slots { branch: String::new(), kept },
            privacy: <_>::default(),
            resumed_with: None,
            scratch: self.scratch.path().into(),
        };
        let server = Server::open(start, self.tools.take().ok_or_else(gone)?);
        server.record(|round, _| {
            round.reset = reset;
            Ok(())
        })?;
        Ok(server)
    }
}
