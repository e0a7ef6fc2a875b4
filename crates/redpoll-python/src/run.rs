//! `redpoll.Run`.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use redpoll::shared_run::SharedRun;
use redpoll::{
    AggregateError, App, ClientCheck, CrossEvaluation, Model, PrivacyError, Roster, Run, RunError,
    Settings,
};
use redpoll_run::watch::History;
use redpoll_run::{Phase, RunOptions};

use crate::errors::{Raise, users_code};
use crate::files::files;
use crate::gil::detached;
use crate::models::{self, HeldModel};
use crate::privacy::GivenPrivacy;
use crate::runners::GivenRunner;
use crate::server::{GivenCall, PyReplies};
use crate::values::duration;
use crate::{app, round, values};

#[derive(FromPyObject)]
enum GivenClients {
    Count(usize),
    Names(Vec<String>),
    Online { at_least: usize },
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct GivenSettings<'py> {
    clients: GivenClients,
    fraction: f64,
    strategy: String,
    buffers: Vec<String>,
    seed: u64,
    config: Bound<'py, PyAny>,
    quorum: f64,
    deadline: Option<f64>,
    retries: u64,
    interval: Option<f64>,
    max_samples: Option<u64>,
    max_reply: Option<u64>,
    evaluate_every: u64,
    evaluate_fraction: f64,
    keep_best: Option<String>,
    out: Option<PathBuf>,
    model: Option<Bound<'py, PyAny>>,
    reset_state: Vec<String>,
    secure: Option<String>,
    privacy: Option<GivenPrivacy>,
    privacy_key: Option<PathBuf>,
    abandon_round: bool,
    ship: bool,
    include: Vec<String>,
    same_code: bool,
    identity: Option<PathBuf>,
    keep_every: Option<u64>,
    fork: Option<String>,
    patience: Option<u64>,
    deliver: String,
    evaluate_first: bool,
    compress: Option<String>,
    compress_down: Option<String>,
    asynchronous: Option<String>,
    tensorboard: bool,
    /// The app's files.
    files: Bound<'py, PyAny>,
}

impl GivenSettings<'_> {
    fn into_settings(self, app: &App) -> PyResult<Settings> {
        let mut settings = Settings::new(match self.clients {
            GivenClients::Count(count) => Roster::Count(count),
            GivenClients::Names(names) => Roster::Names(names),
            GivenClients::Online { at_least } => Roster::Online { at_least },
        });
        (settings.interval, settings.max_samples) =
            (duration("interval", self.interval)?, self.max_samples);
        settings.deadline = duration("deadline", self.deadline)?;
        settings.strategy = self.strategy.parse().map_err(AggregateError::raise)?;
        settings.config = values::dict_from_python(&self.config, "config")?;
        let any_shape = app::takes_any_shape(app.round_hook.is_some(), app.train.is_some());
        settings.model = self.model.map(|model| app::first_model(&model, any_shape)).transpose()?;
        settings.max_reply = self.max_reply.unwrap_or(settings.max_reply);
        (settings.fraction, settings.buffers, settings.seed) =
            (self.fraction, self.buffers, self.seed);
        (settings.quorum, settings.retries) = (self.quorum, self.retries);
        (settings.evaluate_every, settings.evaluate_fraction) =
            (self.evaluate_every, self.evaluate_fraction);
        (settings.keep_best, settings.out) = (self.keep_best, self.out);
        (settings.reset_state, settings.abandon_round) = (self.reset_state, self.abandon_round);
        settings.secure =
            self.secure.map(|text| text.parse()).transpose().map_err(PrivacyError::raise)?;
        (settings.privacy, settings.privacy_key) = (self.privacy.map(Into::into), self.privacy_key);
        (settings.ship, settings.include) = (self.ship, self.include);
        (settings.same_code, settings.identity) = (self.same_code, self.identity);
        (settings.keep_every, settings.fork) = (self.keep_every, self.fork);
        (settings.patience, settings.evaluate_first) = (self.patience, self.evaluate_first);
        settings.deliver = self.deliver.parse().map_err(RunError::raise)?;
        let compression = |given: Option<String>| {
            given.map(|it| it.parse()).transpose().map_err(AggregateError::raise)
        };
        (settings.compress, settings.compress_down) =
            (compression(self.compress)?, compression(self.compress_down)?);
        settings.asynchronous =
            self.asynchronous.map(|it| it.parse()).transpose().map_err(RunError::raise)?;
        settings.tensorboard = self.tensorboard;
        Ok(settings)
    }
}

/// The fields of a `redpoll.ClientCheck`, in their order.
type CheckFields = (
    Option<String>,
    bool,
    Option<bool>,
    Option<bool>,
    Option<bool>,
    Option<String>,
    Option<String>,
);

fn warn(py: Python<'_>, message: &str) -> PyResult<()> {
    let logger = py.import("logging")?.call_method1("getLogger", ("redpoll",))?;
    logger.call_method1("warning", ("%s", message)).map(drop)
}

fn log(notice: &str) {
    let _ = users_code(|py| warn(py, notice));
}

#[pyclass(frozen, name = "Run", module = "redpoll._native")]
pub(crate) struct PyRun(SharedRun);

fn model_to_score(given: Option<&Bound<'_, PyAny>>) -> PyResult<Option<Model>> {
    given.map(|model| models::given_of_any_shape(model, &mut files(None))).transpose()
}

impl PyRun {
    /// Runs `work` with `config`, the run's `redpoll._config.Config`, and then updates `config`.
    fn with_config<T: Send>(
        &self,
        config: &Bound<'_, PyAny>,
        work: impl FnOnce(&mut Run) -> Result<T, RunError> + Send,
    ) -> PyResult<T> {
        let (py, entries) = (config.py(), values::dict_from_python(config, "config")?);
        let mut newer = None;
        let result = detached(py, || self.0.play(entries, &mut newer, work));
        // Rust fills the dict, since Ctrl-C could cut a Python method short. A stale `config` would
        // then overwrite the committed one.
        if let Some(newer) = newer {
            let (newer, config) = (values::plain_dict(py, newer)?, config.cast::<PyDict>()?);
            config.clear();
            config.update(newer.cast()?)?;
        }
        result
    }
}

#[pymethods]
impl PyRun {
    #[new]
    fn new(
        app: &Bound<'_, PyAny>,
        settings: GivenSettings<'_>,
        runner: GivenRunner,
    ) -> PyResult<Self> {
        let (py, mut app) = (app.py(), app::from_python(app)?);
        app.source = app::source(&settings.files)?;
        let settings = settings.into_settings(&app)?;
        let fleet = runner.fleet();
        let invite = move |_: &Path, is_for_init: bool| {
            if let Some((address, dir)) =
                fleet.filter(|_| is_for_init).and_then(|it| it.listening())
            {
                let url = redpoll_sys::text::path(&dir.join("join.url"));
                log(&format!(
                    "init is waiting for workers at {address}: they join with a copy of {url}"
                ));
            }
        };
        let options = RunOptions {
            on_notice: Some(Arc::new(log)),
            on_attach: Some(Box::new(invite)),
            ..RunOptions::default()
        };
        let mut run =
            detached(py, || Run::with_options(app, settings, runner.into_runner()?, options))?;
        run.on_warning(log);
        Ok(Self(SharedRun::new(run)))
    }

    /// The fields of the next round, unless round `last` has been committed.
    fn next_round<'py>(
        &self,
        last: u64,
        config: &Bound<'py, PyAny>,
    ) -> PyResult<Option<Bound<'py, PyDict>>> {
        let py = config.py();
        let Some(round) = self.with_config(config, |run| run.next_round(last))? else {
            return Ok(None);
        };
        round.warnings().iter().try_for_each(|warning| warn(py, warning))?;
        round::fields(py, round).map(Some)
    }

    fn ask(
        &self,
        name: &str,
        call: GivenCall<'_>,
        config: &Bound<'_, PyAny>,
    ) -> PyResult<PyReplies> {
        let call = call.into_call(Phase::Query)?;
        self.with_config(config, |run| run.ask(name, call)).map(PyReplies)
    }

    fn evaluate(
        &self,
        model: Option<&Bound<'_, PyAny>>,
        config: &Bound<'_, PyAny>,
    ) -> PyResult<PyReplies> {
        let model = model_to_score(model)?;
        self.with_config(config, |run| run.evaluate(model)).map(PyReplies)
    }

    fn cross_evaluate(
        &self,
        model: Option<&Bound<'_, PyAny>>,
        config: &Bound<'_, PyAny>,
    ) -> PyResult<CrossEvaluation> {
        let model = model_to_score(model)?;
        self.with_config(config, |run| run.cross_evaluate(model))
    }

    fn check(&self, config: &Bound<'_, PyAny>) -> PyResult<Vec<CheckFields>> {
        let fields = |it: ClientCheck| {
            (
                it.client,
                it.is_there,
                it.has_code,
                it.accepts_terms,
                it.sets_up,
                it.digest,
                it.problem,
            )
        };
        Ok(self.with_config(config, Run::check)?.into_iter().map(fields).collect())
    }

    fn pause(&self, py: Python<'_>) -> PyResult<()> {
        // Frees the buffers that `call_round` has kept for reuse.
        redpoll_sys::memory::keep_buffers(0);
        detached(py, || self.0.pause())
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.0.close())
    }

    fn round(&self) -> u64 {
        self.0.round()
    }

    fn model(&self) -> HeldModel {
        HeldModel(self.0.model())
    }

    fn out(&self, py: Python<'_>) -> PyResult<PathBuf> {
        detached(py, || self.0.with(|run| Ok(run.out().to_owned())))
    }

    fn config<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        values::to_python(py, detached(py, || self.0.with(|run| Ok(run.config().clone())))?.into())
    }

    fn set_config(&self, config: &Bound<'_, PyAny>) -> PyResult<()> {
        // During a round the config is not saved, so it is not converted either.
        if self.0.is_playing() {
            return Ok(());
        }
        let entries = values::dict_from_python(config, "config")?;
        detached(config.py(), || self.0.set_config(entries))
    }

    fn set_config_if_idle(&self, config: &Bound<'_, PyAny>) -> PyResult<()> {
        if self.0.is_idle() { self.set_config(config) } else { Ok(()) }
    }
}

/// A row for each round in the folder `out`. It does not wait for a round that is under way.
#[pyfunction]
pub(crate) fn history(py: Python<'_>, out: PathBuf) -> PyResult<Vec<Bound<'_, PyDict>>> {
    let records = detached(py, || History::of(&out).records().map(<[_]>::to_vec))?;
    let rows = records.into_iter().map(|record| {
        let row = PyDict::new(py);
        row.set_item("round", record.round)?;
        record.metrics.iter().try_for_each(|(name, value)| row.set_item(name, value))?;
        record.epsilon.into_iter().try_for_each(|epsilon| row.set_item("epsilon", epsilon))?;
        if record.is_private() {
            return Ok(row);
        }
        row.set_item("clients", record.clients)?;
        row.set_item("failures", record.failures)?;
        row.set_item("samples", record.samples)?;
        row.set_item("seconds", record.seconds)?;
        row.set_item("time", record.time)?;
        record.clock.into_iter().try_for_each(|clock| row.set_item("clock", clock))?;
        for (name, bytes) in [("bytes_up", record.bytes_up), ("bytes_down", record.bytes_down)] {
            bytes.into_iter().try_for_each(|bytes| row.set_item(name, bytes))?;
        }
        Ok(row)
    });
    rows.collect()
}
