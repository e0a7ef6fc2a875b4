//! The user's code: an app's hooks, and what they are given and give back.

use std::any::Any;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use redpoll_aggregate::pooled::{Pooled, PooledMetrics};
use redpoll_aggregate::{Metrics, Update, UserError};
use redpoll_privacy::noise::{DpSgd, PrivateSteps, PrivateTraining};
use redpoll_tensor::{Dict, Model, Value};

use crate::apps::AppSource;
use crate::child::Program;
use crate::client::details::CallDetails;
use crate::functions::Functions;
use crate::{Fault, Seeding};

pub(crate) type Cache = Arc<dyn Any + Send + Sync>;
type Hook<T> = Arc<dyn Fn(&mut Context) -> Result<T, UserError> + Send + Sync>;
type ModelHook<T> = Arc<dyn Fn(Model, &mut Context) -> Result<T, UserError> + Send + Sync>;
type ExportHook = Arc<dyn Fn(Model, &Path, &mut Context) -> Result<(), UserError> + Send + Sync>;
type QueryHook = Arc<dyn Fn(Value, &mut Context) -> Result<Value, UserError> + Send + Sync>;

/// The hooks that a run calls, of which it needs only `train`, and the functions that a worker serves.
#[derive(Clone, Default)]
pub struct App {
    #[doc(hidden)]
    pub version: String,
    #[doc(hidden)]
    pub name: Option<String>,
    /// Where its code is, if that is known.
    #[doc(hidden)]
    pub source: Option<AppSource>,
    /// What answers the queries that `queries` lacks, for a site that passes them on unseen.
    #[doc(hidden)]
    pub any_query: Option<QueryHook>,
    pub(crate) setup: Option<Hook<Cache>>,
    #[doc(hidden)]
    pub init: Option<Hook<Model>>,
    #[doc(hidden)]
    pub train: Option<ModelHook<Option<Update>>>,
    #[doc(hidden)]
    pub evaluate: Option<ModelHook<Option<Score>>>,
    #[doc(hidden)]
    pub test: Option<ModelHook<Metrics>>,
    #[doc(hidden)]
    pub export: Option<ExportHook>,
    #[doc(hidden)]
    pub queries: BTreeMap<String, QueryHook>,
    #[doc(hidden)]
    pub duration: Option<Hook<Option<f64>>>,
    /// The round hook. Its type names the `Server`, which only `redpoll-run` knows.
    #[doc(hidden)]
    pub round_hook: Option<Arc<dyn Any + Send + Sync>>,
    /// Hooks on the coordinator that add to the config of each round's `train`, and of its `evaluate`.
    #[doc(hidden)]
    pub config_hooks: [Option<Hook<Dict>>; 2],
    #[doc(hidden)]
    pub functions: Functions,
    program: Option<Arc<dyn Fn() -> Result<Program, Fault> + Send + Sync>>,
}

impl App {
    /// An app without hooks. A worker whose app has another `version` than the run's is turned away.
    pub fn new(version: impl Into<String>) -> Self {
        Self { version: version.into(), ..Self::default() }
    }

    /// Names the study. Where a run's app and a worker's both have a name, the two must match.
    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Says that the app's code is `file`, whose bytes then make its digest. A run can ship it if it is
    /// the Python file that its workers are to run, and calls its app `app`.
    pub fn source_file(self, file: impl Into<PathBuf>) -> Self {
        let file = file.into();
        let name = file.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let root = redpoll_sys::atomic::folder_of(&file);
        let root = std::path::absolute(root).unwrap_or(root.into());
        let source = AppSource { root, entry: format!("{name}:app"), files: vec![name] };
        Self { source: Some(source), ..self }
    }

    /// Runs once in each process before any other hook, on the coordinator too if that has hooks. [`Context::cache`] gives its result.
    pub fn setup<T: Any + Send + Sync>(
        self,
        hook: impl Fn(&mut Context) -> Result<T, UserError> + Send + Sync + 'static,
    ) -> Self {
        Self { setup: Some(Arc::new(move |ctx| Ok(Arc::new(hook(ctx)?)))), ..self }
    }

    /// Makes the first model on the coordinator, unless the run is given one.
    pub fn init(
        self,
        hook: impl Fn(&mut Context) -> Result<Model, UserError> + Send + Sync + 'static,
    ) -> Self {
        Self { init: Some(Arc::new(hook)), ..self }
    }

    /// Trains on a client. `None` sits the round out.
    pub fn train(
        self,
        hook: impl Fn(Model, &mut Context) -> Result<Option<Update>, UserError> + Send + Sync + 'static,
    ) -> Self {
        Self { train: Some(Arc::new(hook)), ..self }
    }

    /// Scores the new model on a client. `None` gives no score.
    pub fn evaluate(
        self,
        hook: impl Fn(Model, &mut Context) -> Result<Option<Score>, UserError> + Send + Sync + 'static,
    ) -> Self {
        Self { evaluate: Some(Arc::new(hook)), ..self }
    }

    /// Scores the new model on the coordinator.
    pub fn test(
        self,
        hook: impl Fn(Model, &mut Context) -> Result<Metrics, UserError> + Send + Sync + 'static,
    ) -> Self {
        Self { test: Some(Arc::new(hook)), ..self }
    }

    /// Writes a run's final model in its native form, into an empty folder. That becomes `export` in the
    /// run's folder, or a worker's `save_model` if that has no checkpoint's extension.
    pub fn export(
        self,
        hook: impl Fn(Model, &Path, &mut Context) -> Result<(), UserError> + Send + Sync + 'static,
    ) -> Self {
        Self { export: Some(Arc::new(hook)), ..self }
    }

    /// Answers the query `name` on a client, given the value that came with it. [`Value::None`] sits
    /// the query out.
    pub fn query(
        mut self,
        name: impl Into<String>,
        hook: impl Fn(Value, &mut Context) -> Result<Value, UserError> + Send + Sync + 'static,
    ) -> Self {
        self.queries.insert(name.into(), Arc::new(hook));
        self
    }

    /// Gives the seconds that a client's `train` takes on a simulation's clock. `None` drops it out.
    /// It runs on the coordinator.
    pub fn duration(
        self,
        hook: impl Fn(&mut Context) -> Result<Option<f64>, UserError> + Send + Sync + 'static,
    ) -> Self {
        Self { duration: Some(Arc::new(hook)), ..self }
    }

    /// Sets how workers are started, for an app that is not part of this executable.
    #[doc(hidden)]
    pub fn started_by(
        self,
        program: impl Fn() -> Result<Program, Fault> + Send + Sync + 'static,
    ) -> Self {
        Self { program: Some(Arc::new(program)), ..self }
    }

    #[doc(hidden)]
    pub fn program(&self) -> Result<Program, Fault> {
        if let Some(program) = &self.program {
            return program();
        }
        let executable =
            std::env::current_exe().map_err(|error| Fault::from(UserError::from(error)))?;
        let command = [executable.into()].into_iter().chain(std::env::args_os().skip(1));
        Ok(Program { command: command.collect(), payload: Value::None })
    }
}

/// How a model did on one client's data.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Score {
    /// How many samples it was tried on: the weight of the metrics.
    pub samples: u64,
    /// What was measured.
    pub metrics: Metrics,
    /// The metrics that pool.
    pub pooled: PooledMetrics,
}

impl Score {
    /// A score without metrics.
    pub fn new(samples: u64) -> Self {
        Self { samples, metrics: Metrics::new(), pooled: PooledMetrics::new() }
    }

    /// The score with one more metric that pools.
    pub fn with_pooled(mut self, name: impl Into<String>, metric: impl Into<Pooled>) -> Self {
        self.pooled.insert(name.into(), metric.into());
        self
    }

    /// The score with one more metric.
    pub fn with_metric(mut self, name: impl Into<String>, value: f64) -> Self {
        self.metrics.insert(name.into(), value);
        self
    }
}

/// What a hook knows of the run.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Context {
    /// The client's name, in `train`, `evaluate`, a query and `duration`.
    pub client: Option<String>,
    /// The client's index in the roster, in the same hooks.
    pub index: Option<usize>,
    /// How many clients the roster has.
    pub clients: usize,
    /// The round, from 1; 0 in `setup` and `init`.
    pub round: u64,
    /// The run's config.
    pub config: Dict,
    /// The run's seed, for splitting data.
    pub run_seed: u64,
    /// A seed for this call, made from the run's seed, the round and the client's name.
    pub seed: u32,
    /// What to compute on.
    pub device: String,
    /// What the client keeps between rounds. Only changes made in an accepted `train` last.
    pub state: Dict,
    /// What the round has sent beside the model.
    pub extra: Value,
    pub(crate) rank: usize,
    #[doc(hidden)]
    pub call: CallDetails,
    /// In `init`, what `Server::of` starts the server from.
    #[doc(hidden)]
    pub server: Option<Arc<dyn Any + Send + Sync>>,
    /// The pooled metrics of `test`, whose result has only numbers.
    #[doc(hidden)]
    pub test_pooled: PooledMetrics,
    /// The limit on math libraries' threads, if the hook has to apply it.
    #[doc(hidden)]
    pub threads: Option<usize>,
    /// What is to fill the global generators, if the hook's language has any.
    #[doc(hidden)]
    pub seeding: Seeding,
    /// Why the hook's language has left out metrics.
    #[doc(hidden)]
    pub skipped_metrics: Vec<String>,
    #[doc(hidden)]
    pub role: HookRole,
    #[doc(hidden)]
    pub private: PrivateTraining,
    pub(crate) cache: Option<Cache>,
}

/// Whether a hook runs for the coordinator, and whether it has asked that.
#[derive(Clone, Default)]
pub struct HookRole {
    /// For a binding, which must call [`Context::is_coordinator`] only if the hook has read this.
    pub is_coordinator: bool,
    asked: Arc<AtomicBool>,
}

impl HookRole {
    pub(crate) fn new(is_coordinator: bool) -> Self {
        Self { is_coordinator, ..Self::default() }
    }

    pub(crate) fn was_asked_for(&self) -> bool {
        self.asked.load(Ordering::Relaxed)
    }
}

impl Context {
    /// Whether the hook runs for the coordinator, which has no worker's data: true in `init`,
    /// `test` and `duration`, and in the `setup` before them.
    pub fn is_coordinator(&self) -> bool {
        self.role.asked.store(true, Ordering::Relaxed);
        self.role.is_coordinator
    }

    /// In `train`, starts the steps of DP-SGD, which protect single records. They are charged to the
    /// site's ledger with the update, whose samples are then the declared records.
    pub fn private_steps(&self, settings: DpSgd) -> redpoll_privacy::Result<PrivateSteps> {
        self.private.start(settings)
    }

    /// What `setup` returned, if that is a `T`.
    pub fn cache<T: Any>(&self) -> Option<&T> {
        self.cache.as_ref()?.downcast_ref()
    }
}
