//! Passes a larger run's call on to a site's own clients, and combines their replies.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use redpoll_aggregate::{Baseline, Strategy, Update, UserError};
use redpoll_sys::{IoContext, text};
use redpoll_tensor::{Model, Value, record};
use redpoll_worker::client::messages::Opening;
use redpoll_worker::client::state;
use redpoll_worker::{App, Context, Fault, Score, ServiceOptions};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::{Site, for_shipped};
use crate::check::check_clients;
use crate::code::RunCode;
use crate::error::describe_failures;
use crate::plan::{Plan, RunDirs};
use crate::privacy::RunPrivacy;
use crate::saves::{Saves, Slots};
use crate::server::{
    Downlink, Occasion, RoundEnd, RoundStart, RunStrategies, Server, ServerCall, ServerTools,
    UnderWay,
};
use crate::simulated_time::SimulatedTime;
use crate::{Error, Phase, Result, Roster, Round, RoundFailed};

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

/// One of the apps that a site serves.
pub(super) struct SiteApp {
    pub(super) site: Arc<Site>,
    pub(super) app: App,
    /// The code that it passes on, if the app is a shipped one.
    pub(super) shipped: Option<Arc<RunCode>>,
    pub(super) scratch: PathBuf,
}

/// The site's own clients, in one larger run.
pub(super) struct SiteClients {
    site: Arc<Site>,
    plan: Plan,
    /// `None` while a server has the tools.
    tools: Option<ServerTools>,
    /// The workers that have joined; `None` until the first call.
    roster: Option<Vec<String>>,
    /// The folder of the site's state.
    dir: PathBuf,
    /// For a fork, where its state is for the runs before that.
    earlier_dirs: Vec<PathBuf>,
    scratch: TempDir,
}

pub(super) fn fault(error: Error) -> Fault {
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
    pub(super) fn start(
        served: &SiteApp,
        options: &ServiceOptions,
        opening: Opening,
    ) -> Result<Self> {
        let (site, mut settings) = (served.site.clone(), served.site.settings.clone());
        (settings.seed, settings.config) = (opening.seed, opening.config);
        settings.config.extend(options.overrides.clone());
        let checked =
            if served.shipped.is_some() { for_shipped(&settings) } else { settings.clone() };
        let mut plan = Plan::new(served.app.clone(), checked, &site.runner, &<_>::default())?;
        if let Some(shipped) = &served.shipped {
            (plan.code, plan.settings) = (shipped.clone(), settings.into());
        }
        // The larger run also knows the seeds of the clients that this site simulates, so its demand for
        // secret seeds applies to them.
        (plan.notify, plan.seeding) = (site.notify.clone(), options.seeding.max(opening.seeding));
        let scratch =
            TempDir::new_in(&served.scratch).cannot("make a folder in", &served.scratch)?;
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
        let (downlink, under_way) =
            (Downlink::new(plan.simulates, <_>::default()), UnderWay::new(scratch.path().into()));
        let tools = Some(ServerTools {
            session,
            strategies,
            privacy,
            checked_model: None,
            downlink,
            under_way,
        });
        let earlier_dirs =
            options.forked_from.iter().map(|name| options.dir.with_file_name(name)).collect();
        Ok(Self {
            site,
            plan,
            tools,
            roster: None,
            dir: options.dir.clone(),
            earlier_dirs,
            scratch,
        })
    }

    /// The site's update is the aggregate of its clients', and its extra the sum of theirs.
    pub(super) fn train(
        &mut self,
        model: Model,
        ctx: &mut Context,
    ) -> Result<Option<Update>, UserError> {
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
            Ok((server.end_function(&model, None)?, extra.unwrap_or_default(), clients))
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
    pub(super) fn ask(&mut self, value: Value, ctx: &mut Context) -> Result<Value, UserError> {
        let name = ctx.call.query.clone().unwrap_or_default();
        let (sum, _) = self.play(Phase::Query, ctx, |server| {
            let replies = server.ask(&name, value)?;
            Ok((replies.count()? > 0).then(|| replies.sum()).transpose()?.unwrap_or_default())
        })?;
        Ok(sum)
    }

    /// Fails unless all of its clients are ready. Only the site's own log names them.
    pub(super) fn check(&mut self) -> Result<(), Fault> {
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

    pub(super) fn finish(&mut self, model: &Value) {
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
        if let Some(tools) = &mut self.tools {
            // Without a description, each worker gets the whole model.
            let sent = tools.downlink.models.describe(model, None).unwrap_or_default();
            tools.session.finish(model, sent);
        }
    }

    pub(super) fn evaluate(
        &mut self,
        model: Model,
        ctx: &mut Context,
    ) -> Result<Option<Score>, UserError> {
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
            feedback_since: 0,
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
