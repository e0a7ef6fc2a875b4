//! `redpoll.Run`.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use redpoll::shared_run::{RoundAndConfig, SharedRun};
use redpoll::{AggregateError, Roster, Round, Settings};
use redpoll_run::watch::History;

use crate::errors::{Raise, users_code};
use crate::files::files;
use crate::gil::detached;
use crate::models::{self, HeldModel};
use crate::runners::GivenRunner;
use crate::values::duration;
use crate::{app, values};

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
    evaluate_every: u64,
    evaluate_fraction: f64,
    keep_best: Option<String>,
    out: Option<PathBuf>,
    model: Option<Bound<'py, PyAny>>,
    reset_state: Vec<String>,
}

impl GivenSettings<'_> {
    fn into_settings(self) -> PyResult<Settings> {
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
        settings.model =
            self.model.map(|model| models::given(&model, &mut files(None))).transpose()?;
        (settings.fraction, settings.buffers, settings.seed) =
            (self.fraction, self.buffers, self.seed);
        (settings.quorum, settings.retries) = (self.quorum, self.retries);
        (settings.evaluate_every, settings.evaluate_fraction) =
            (self.evaluate_every, self.evaluate_fraction);
        (settings.keep_best, settings.out) = (self.keep_best, self.out);
        settings.reset_state = self.reset_state;
        Ok(settings)
    }
}

fn warn(py: Python<'_>, message: &str) -> PyResult<()> {
    let logger = py.import("logging")?.call_method1("getLogger", ("redpoll",))?;
    logger.call_method1("warning", ("%s", message)).map(drop)
}

fn log(notice: &str) {
    let _ = users_code(|py| warn(py, notice));
}

#[pyclass(frozen, name = "Run", module = "redpoll._native")]
pub(crate) struct PyRun(SharedRun);

#[pymethods]
impl PyRun {
    #[new]
    fn new(
        app: &Bound<'_, PyAny>,
        settings: GivenSettings<'_>,
        runner: GivenRunner,
    ) -> PyResult<Self> {
        let (py, app, settings) = (app.py(), app::from_python(app)?, settings.into_settings()?);
        let mut run = detached(py, || runner.run(app, settings))?;
        run.on_notice(log);
        run.on_warning(log);
        Ok(Self(SharedRun::new(run)))
    }

    /// The fields of the next round, unless round `last` has been played. `config` is the run's
    /// `redpoll._config.Config`.
    fn next_round<'py>(
        &self,
        last: u64,
        config: &Bound<'py, PyAny>,
    ) -> PyResult<Option<Bound<'py, PyDict>>> {
        let (py, entries) = (config.py(), values::dict_from_python(config, "config")?);
        let RoundAndConfig { round, newer_config } =
            detached(py, || self.0.next_round(last, entries))?;
        if let Some(newer) = newer_config {
            config.call_method1("_fill", (values::to_python(py, newer.into())?,))?;
        }
        let Some(round) = round else { return Ok(None) };
        round.warnings().iter().try_for_each(|warning| warn(py, warning))?;
        fields(py, round).map(Some)
    }

    fn pause(&self, py: Python<'_>) -> PyResult<()> {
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
        // During a round it is not saved, so it is not converted either.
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

/// A row for each round in the folder `out`. It does not wait for a round that is being played.
#[pyfunction]
pub(crate) fn history(py: Python<'_>, out: PathBuf) -> PyResult<Vec<Bound<'_, PyDict>>> {
    let records = detached(py, || History::of(&out).records().map(<[_]>::to_vec))?;
    let rows = records.into_iter().map(|record| {
        let row = PyDict::new(py);
        row.set_item("round", record.round)?;
        record.metrics.into_iter().try_for_each(|(name, value)| row.set_item(name, value))?;
        row.set_item("clients", record.clients)?;
        row.set_item("failures", record.failures)?;
        row.set_item("samples", record.samples)?;
        row.set_item("seconds", record.seconds)?;
        row.set_item("time", record.time)?;
        Ok(row)
    });
    rows.collect()
}

fn fields(py: Python<'_>, round: Round) -> PyResult<Bound<'_, PyDict>> {
    let fields = PyDict::new(py);
    fields.set_item("number", round.number)?;
    fields.set_item("metrics", round.metrics)?;
    fields.set_item("clients", round.clients)?;
    fields.set_item("samples", round.samples)?;
    fields.set_item("client_metrics", round.client_metrics)?;
    fields.set_item("failures", round.failures)?;
    fields.set_item("distances", round.distances)?;
    fields.set_item("seconds", round.seconds)?;
    fields.set_item("_model", HeldModel(round.model))?;
    Ok(fields)
}
