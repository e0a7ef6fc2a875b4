//! `redpoll.Run`.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use redpoll::{AggregateError, Roster, Round, RunError, Settings};
use redpoll_run::watch::History;

use crate::errors::{Raise, users_code};
use crate::files::files;
use crate::gil::{Guarded, detached};
use crate::models::{self, HeldModel};
use crate::runners::GivenRunner;
use crate::values::duration;
use crate::{app, values};

#[derive(FromPyObject)]
enum Clients {
    Count(usize),
    Names(Vec<String>),
    Online { at_least: usize },
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Given<'py> {
    clients: Clients,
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

impl Given<'_> {
    fn into_settings(self) -> PyResult<Settings> {
        let mut settings = Settings::new(match self.clients {
            Clients::Count(count) => Roster::Count(count),
            Clients::Names(names) => Roster::Names(names),
            Clients::Online { at_least } => Roster::Online { at_least },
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

fn log(notice: &str) {
    let _ = users_code(|py| {
        let logger = py.import("logging")?.call_method1("getLogger", ("redpoll",))?;
        logger.call_method1("warning", ("%s", notice)).map(drop)
    });
}

/// It is empty once it has been closed.
#[pyclass(frozen, module = "redpoll._native")]
pub(crate) struct Run(Guarded<Option<redpoll::Run>>);

impl Run {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut redpoll::Run) -> Result<T, RunError> + Send,
    ) -> PyResult<T> {
        let closed = || RunError::Invalid("the run is closed".into());
        self.0.with(py, |run| work(run.as_mut().ok_or_else(closed)?))
    }
}

#[pymethods]
impl Run {
    #[new]
    fn new(app: &Bound<'_, PyAny>, settings: Given<'_>, runner: GivenRunner) -> PyResult<Self> {
        let (py, app, settings) = (app.py(), app::from_python(app)?, settings.into_settings()?);
        let mut run = detached(py, || runner.run(app, settings))?;
        run.on_notice(log);
        run.on_warning(log);
        Ok(Self(Guarded::new(Some(run))))
    }

    /// The fields of the next round and its warnings, unless round `last` has been played.
    fn next_round<'py>(
        &self,
        py: Python<'py>,
        last: u64,
    ) -> PyResult<Option<(Bound<'py, PyDict>, Vec<String>)>> {
        let Some(round) = self.with(py, |run| run.next_round(last))? else { return Ok(None) };
        let warnings = round.warnings();
        Ok(Some((fields(py, round)?, warnings)))
    }

    fn pause(&self, py: Python<'_>) -> PyResult<()> {
        self.0.with(py, |run| {
            run.iter_mut().for_each(redpoll::Run::pause);
            Ok::<_, RunError>(())
        })
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.with(py, |run| {
            *run = None;
            Ok::<_, RunError>(())
        })
    }

    /// The last committed round's number and model.
    fn latest(&self, py: Python<'_>) -> PyResult<(u64, HeldModel)> {
        self.with(py, |run| Ok((run.round(), HeldModel(run.model().clone()))))
    }

    fn out(&self, py: Python<'_>) -> PyResult<PathBuf> {
        self.with(py, |run| Ok(run.out().to_owned()))
    }

    fn config<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        values::to_python(py, self.with(py, |run| Ok(run.config().clone()))?.into())
    }

    fn set_config(&self, config: &Bound<'_, PyAny>) -> PyResult<()> {
        let entries = values::dict_from_python(config, "config")?;
        self.with(config.py(), |run| run.set_config(entries))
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
