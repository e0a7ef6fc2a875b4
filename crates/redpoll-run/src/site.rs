//! One client of a larger run, which passes each call down to clients of its own.
//!
//! To its worker it is an app like any other. What it must remember of its clients is its `ctx.state`,
//! so when the larger run does a round again, theirs is rolled back with it.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use redpoll_aggregate::{Metrics, Update, UserError};
use redpoll_runner::child::Code;
use redpoll_runner::{END, Fault, Place, Request, Runner, Service, Session};
use redpoll_sys::IoContext;
use redpoll_sys::notice::Notify;
use redpoll_sys::process::lock;
use redpoll_tensor::{Model, Value};
use tempfile::TempDir;

use crate::client::messages::Opening;
use crate::client::state;
use crate::plan::{Plan, Premises};
use crate::round::{self, Draft, Phase};
use crate::saves::{self, Saves, Slots};
use crate::{App, Context, Error, Result, Roster, Round, RoundFailed, Score, Settings};

/// The settings that it applies to its own clients, and where those are.
pub struct Site {
    app: App,
    settings: Settings,
    runner: Box<dyn Runner>,
    /// Where to say what it is waiting for.
    pub notify: Notify,
    /// It hears each phase that has ended well.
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
        // The larger run has had its say.
        app.instructors = <_>::default();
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
            Box::new(Relay { site, scratch, service: crate::service(App::default()), tier: None })
        }))
    }
}

struct Relay {
    site: Arc<Site>,
    scratch: PathBuf,
    service: Box<dyn Service + Send>,
    tier: Option<Arc<Mutex<Tier>>>,
}

/// The site's own clients, in one larger run.
struct Tier {
    site: Arc<Site>,
    plan: Plan,
    session: Box<dyn Session>,
    /// The workers that have joined; `None` until the first call.
    roster: Option<Vec<String>>,
    /// Where its state is.
    dir: PathBuf,
    scratch: TempDir,
}

impl Relay {
    fn start(&self, place: &Place, opening: Opening) -> Result<Tier> {
        let (site, mut settings) = (self.site.clone(), self.site.settings.clone());
        (settings.seed, settings.config) = (opening.seed, opening.config);
        settings.config.extend(place.overrides.clone());
        let mut plan = Plan::new(site.app.clone(), settings, &site.runner)?;
        // The larger run knows the seeds of the clients that this site simulates, too.
        (plan.notify, plan.seeding) = (site.notify.clone(), place.seeding.max(opening.seeding));
        let scratch = TempDir::new_in(&self.scratch).cannot("make a folder in", &self.scratch)?;
        let premises = Premises {
            // The folder is named after the larger run.
            id: place.dir.file_name().unwrap_or_default().to_string_lossy().into(),
            is_resumed: true,
            clients: place.dir.join("clients"),
            scratch: scratch.path().into(),
        };
        let session = plan.start(&site.runner, premises)?;
        Ok(Tier { site, plan, session, roster: None, dir: place.dir.clone(), scratch })
    }
}

impl Service for Relay {
    fn version(&self) -> String {
        self.site.app.version.clone()
    }

    fn functions(&self) -> Vec<String> {
        Vec::new()
    }

    fn passes_calls_on(&self) -> bool {
        true
    }

    fn prepare(&mut self, place: Place, opening: Value) -> Result<(), Fault> {
        let tier = self.start(&place, Opening::from_value(opening.clone())?).map_err(fault)?;
        let tier = Arc::new(Mutex::new(tier));
        let (trains, evaluates) = (tier.clone(), tier.clone());
        let app = App::new(self.version())
            .train(move |model, ctx| lock(&trains).train(model, ctx))
            .evaluate(move |model, ctx| lock(&evaluates).evaluate(model, ctx));
        (self.service, self.tier) = (crate::service(app), Some(tier));
        self.service.prepare(place, opening)
    }

    fn call(&mut self, request: Request<'_>) -> Result<Value, Fault> {
        if request.function != END {
            return self.service.call(request);
        }
        self.tier.iter().for_each(|tier| lock(tier).finish(request.shared));
        Ok(Value::None)
    }
}

fn fault(error: Error) -> Fault {
    let kind = if matches!(error, Error::RoundFailed(_)) { "RoundFailed" } else { "Error" };
    Fault::new(kind, &error.to_string())
}

/// The metrics of a round's one phase, under the names that its clients gave them.
fn bare(metrics: Metrics) -> Metrics {
    metrics.into_iter().filter_map(|(name, x)| Some((name.split_once('.')?.1.into(), x))).collect()
}

impl Tier {
    fn train(&mut self, model: Model, ctx: &mut Context) -> Result<Option<Update>, UserError> {
        let round = self.play(Phase::Train, model, ctx).map_err(fault)?;
        let mut update = Update::new(round.model, round.samples);
        update.metrics = bare(round.metrics);
        Ok((update.samples > 0).then_some(update))
    }

    fn finish(&mut self, model: &Value) {
        // A site that has had no call since its start still knows who has a right to the model.
        if self.roster.is_none() {
            let saved = || state::all(&self.dir).next()?.take::<Vec<String>>("roster").ok();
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
        Ok((samples > 0).then(|| Score { samples, metrics: bare(metrics) }))
    }

    fn play(&mut self, phase: Phase, model: Model, ctx: &mut Context) -> Result<Round> {
        let session = self.session.as_mut();
        let mut state = Value::Dict(ctx.state.clone());
        let mut saves = state.take::<Option<Saves>>("saves")?.unwrap_or_default();
        let roster = match &mut self.roster {
            Some(roster) => roster,
            none => {
                let mut roster = state.take::<Option<_>>("roster")?.unwrap_or_default();
                self.plan.muster(session, &mut roster)?;
                none.insert(roster)
            }
        };
        let done = state.take::<Option<Vec<String>>>("reset")?.unwrap_or_default();
        let reset = self.plan.reset_state(&mut saves, &done)?;
        // Each of the site's own states that the larger run keeps needs those of its clients.
        let kept: Vec<Saves> =
            state::all(&self.dir).filter_map(|mut it| it.take("saves").ok()).collect();
        let slots = Slots { branch: "", kept: kept.iter().collect() };
        let mut draft = Draft::new(&self.plan, ctx.round, model, &ctx.config, saves, slots);
        (draft.may_be_empty, draft.round.reset) = (true, reset);
        let played = match phase {
            Phase::Train => {
                let scratch = Some(self.scratch.path().into());
                let mut aggregator = self.plan.aggregator(draft.round.model.clone(), scratch)?;
                round::train(&mut draft, session, &mut aggregator)
            }
            Phase::Evaluate => {
                round::evaluate_on_clients(&mut draft, session).map(|all| draft.round.samples = all)
            }
        };
        played.inspect_err(|_| _ = session.cancel())?;
        let Draft { start, names, saves, mut round, .. } = draft;
        if self.plan.is_open {
            *roster = names.into_owned();
            self.plan.names.clone_from(roster);
        }
        let list = |names: &[String]| Value::List(names.iter().cloned().map(Value::Str).collect());
        let (roster, reset) = (list(roster), list(&self.plan.settings.reset_state));
        let state = [("roster", roster), ("saves", saves::to_value(&saves)), ("reset", reset)];
        ctx.state = state.map(|(name, value)| (name.into(), value)).into();
        round.add_warnings(&self.plan);
        round.seconds = crate::round::seconds(start.elapsed());
        (self.site.report)(phase, &round);
        Ok(round)
    }
}
