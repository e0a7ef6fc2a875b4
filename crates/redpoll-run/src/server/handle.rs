//! `Server`: what a round hook, and `init`, are given.

use std::sync::Arc;

use redpoll_aggregate::UserError;
use redpoll_aggregate::metrics::{self, Reported};
use redpoll_tensor::codec::Encoded;
use redpoll_tensor::{Dict, Model, Value};
use redpoll_worker::{App, Context, seeds};

use super::replies::{Replies, RepliesOwner};
use super::request::ServerCall;
use super::shared_core::SharedCore;
use super::state::{Occasion, RoundEnd, RoundStart, ServerCore, ServerTools};
use crate::{Asynchronous, Error, Phase, Result, Round};

/// What an [`App`] keeps as its round hook.
pub(crate) type RoundHook = Box<dyn Fn(Model, &Server) -> Result<Model, UserError> + Send + Sync>;
/// What the [`Context`] of `init` keeps to give its server.
pub(crate) type StartServer = Box<dyn Fn() -> Result<Server> + Send + Sync>;

/// Gives an [`App`] a round of its own.
pub trait AppRound {
    /// Makes each round's model from the last one, on the coordinator. Without this hook, a round is
    /// `server.train(model)?.aggregate()`. Evaluation, `test` and the commit follow as always.
    fn round(
        self,
        hook: impl Fn(Model, &Server) -> Result<Model, UserError> + Send + Sync + 'static,
    ) -> Self;
}

impl AppRound for App {
    fn round(
        mut self,
        hook: impl Fn(Model, &Server) -> Result<Model, UserError> + Send + Sync + 'static,
    ) -> Self {
        self.round_hook = Some(Arc::new(Box::new(hook) as RoundHook));
        self
    }
}

/// The handle through which one round calls its clients. The run's quorum, deadline and retries apply to
/// each call.
///
/// After a crash the round is run again from its start, with the state that the server and the clients
/// had then. Once the round has ended, each method that returns a `Result` fails.
#[derive(Clone)]
pub struct Server {
    core: SharedCore,
    round: u64,
    seed: u32,
}

impl Server {
    /// The server of `init`, whose round is 0. The first call starts the runner. Such an `init` is
    /// checkpointed, and is not called again when the run is resumed.
    pub fn of(context: &Context) -> Result<Self> {
        let start = context.server.as_ref().and_then(|start| start.downcast_ref::<StartServer>());
        start.ok_or_else(|| Error::Invalid("only init has a server in its context".into()))?()
    }

    pub(crate) fn open(start: RoundStart, tools: ServerTools) -> Self {
        let (round, purpose) = (start.number, seeds::ROUND);
        let purpose = if start.occasion == Occasion::Init { seeds::INIT } else { purpose };
        let seed = seeds::for_call(start.plan.settings.seed, round, purpose, "");
        Self { core: SharedCore::new(ServerCore::new(start, tools)), round, seed }
    }

    /// The round, from 1; 0 in `init`.
    pub fn round(&self) -> u64 {
        self.round
    }

    /// A seed for this round, made from the run's.
    pub fn seed(&self) -> u32 {
        self.seed
    }

    /// The names of all clients. With [`Roster::Online`](crate::Roster::Online), they are the clients
    /// that were online when this round first needed them.
    pub fn clients(&self) -> Result<Vec<String>> {
        self.core.with(|core| core.listed().map(|indices| core.names_of(indices)))
    }

    /// The clients that the built-in round would call, with this `fraction` or else the run's.
    pub fn pick(&self, fraction: Option<f64>) -> Result<Vec<String>> {
        self.core.with(|core| core.pick(fraction).map(|indices| core.names_of(indices)))
    }

    /// The round before this one, also after a resume.
    pub fn last(&self) -> Result<Option<Round>> {
        self.core.with(|core| Ok(core.start.last.as_deref().cloned()))
    }

    /// What the server keeps from round to round.
    pub fn state(&self) -> Result<Dict> {
        self.core.with(|core| Ok(core.start.state.clone()))
    }

    /// Replaces the state, which is committed with the round.
    pub fn set_state(&self, state: Dict) -> Result<()> {
        self.core.with(|core| storable("server.state", state).map(|it| core.start.state = it))
    }

    /// The config that clients see.
    pub fn config(&self) -> Result<Dict> {
        self.core.with(|core| Ok(core.start.config.clone()))
    }

    /// Replaces the config from the next call on. It is committed with the round.
    pub fn set_config(&self, config: Dict) -> Result<()> {
        self.core.with(|core| storable("server.config", config).map(|it| core.start.config = it))
    }

    /// Calls `train`: on the clients that `call` names, or else on those of [`Server::pick`].
    pub fn train(&self, call: impl Into<ServerCall>) -> Result<Replies> {
        self.call(Phase::Train, None, call.into())
    }

    /// Calls `evaluate`: on the clients that `call` names, or else on the run's `evaluate_fraction`.
    pub fn evaluate(&self, call: impl Into<ServerCall>) -> Result<Replies> {
        self.call(Phase::Evaluate, None, call.into())
    }

    /// Calls the query `name`: on the clients that `call` names, or else on all.
    pub fn ask(&self, name: &str, call: impl Into<ServerCall>) -> Result<Replies> {
        self.call(Phase::Query, Some(name), call.into())
    }

    fn call(&self, phase: Phase, query: Option<&str>, call: ServerCall) -> Result<Replies> {
        self.core.with(|core| {
            let owner = match core.start.occasion {
                Occasion::Aside => RepliesOwner::Nobody(core.start.plan.notify.clone()),
                _ => RepliesOwner::Round(self.core.clone()),
            };
            Ok(Replies::new(core.call(phase, query, call)?, phase, owner))
        })
    }

    /// Records the metric `server.NAME`: a number, a list of numbers, or a metric that pools.
    pub fn log(&self, name: &str, value: impl Into<Value>) -> Result<()> {
        let mut reported = Reported::default();
        metrics::add(&mut reported, name.into(), &value.into());
        self.in_a_round("log", |core| {
            let Reported { metrics, pooled, skipped } = reported;
            let names = core.round.metrics.keys().chain(metrics.keys()).chain(pooled.keys());
            if let Some(why) = skipped.into_iter().next().or_else(|| metrics::past_limits(names)) {
                return Err(Error::Invalid(format!("server.log: {why}")));
            }
            core.round.add_metrics("server", metrics, pooled);
            Ok(())
        })
    }

    /// Makes this round the run's last, also if the run is resumed.
    pub fn stop(&self) -> Result<()> {
        self.in_a_round("stop", |core| {
            core.is_last = true;
            Ok(())
        })
    }

    fn in_a_round(
        &self,
        what: &str,
        work: impl FnOnce(&mut ServerCore) -> Result<()>,
    ) -> Result<()> {
        self.core.with(|core| match core.start.occasion {
            Occasion::Init => {
                Err(Error::Invalid(format!("server.{what} is for rounds, not for init")))
            }
            _ => work(core),
        })
    }

    /// Ends the round's function, which has made `model`, and gives the run's own copy of that. Clones
    /// of the server, which the function may have kept, stop working. A round gives its `last` model too.
    pub(crate) fn end_function(&mut self, model: &Model, last: Option<&Model>) -> Result<Model> {
        if let Some(core) = self.core.take() {
            self.core = SharedCore::new(core);
        }
        self.core.with(|core| core.end_function(model, last))
    }

    /// The function of an asynchronous round. `stored` is `model` as its calls are to hold it.
    pub(crate) fn step_asynchronously(
        &self,
        setting: Asynchronous,
        model: &Model,
        stored: Option<Model>,
    ) -> Result<Model> {
        self.core.with(|core| core.step_asynchronously(setting, model, stored))
    }

    /// The evaluation that follows a round's function. Gives its samples.
    pub(crate) fn evaluate_round(&self, call: ServerCall) -> Result<u64> {
        self.core.with(|core| core.evaluate_round(call))
    }

    /// Changes what the round has recorded so far. `work` also gets the config.
    pub(crate) fn record(&self, work: impl FnOnce(&mut Round, &Dict) -> Result<()>) -> Result<()> {
        self.core.with(|core| work(&mut core.round, &core.start.config))
    }

    /// Ends the round, whether or not it has gone well.
    pub(crate) fn close(self) -> Result<(RoundEnd, ServerTools)> {
        let closed = self.core.take().map(ServerCore::finish);
        closed.ok_or_else(|| Error::Invalid("the server has been closed".into()))
    }
}

/// A copy of `entries` that depends on nobody's arrays. Fails if it can't be stored.
fn storable(name: &str, entries: Dict) -> Result<Dict> {
    // The state's file and the calls wrap the entries in a few records, which count towards the limit on
    // nesting.
    const WRAPPERS: usize = 4;
    let wrapped = (0..WRAPPERS).fold(entries.clone().into(), |inner, _| Value::List(vec![inner]));
    match Encoded::new(&wrapped) {
        Ok(_) => Ok(Value::copied_dict(entries)?),
        Err(why) => Err(Error::Invalid(format!("{name} can't be stored: {why}"))),
    }
}
