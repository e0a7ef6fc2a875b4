//! `redpoll.Server` and `redpoll.Replies`.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use pyo3::exceptions::PyKeyError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use redpoll::{AggregateError, Context, Metrics, Replies, Server, ServerCall, Strategy};
use redpoll_run::Phase;

use crate::errors::Raise;
use crate::gil::detached;
use crate::{models, round, updates, values};

/// The dict from `redpoll._server.call_arguments`. The `each_` fields are set for an `Each`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct GivenCall<'py> {
    model: Bound<'py, PyAny>,
    each_model: Option<BTreeMap<String, Bound<'py, PyAny>>>,
    value: Bound<'py, PyAny>,
    each_value: Option<BTreeMap<String, Bound<'py, PyAny>>>,
    clients: Option<Vec<String>>,
    check: bool,
}

/// Converts each client's object. One that several clients are given is converted, and sent, once.
fn each<'py, T>(
    objects: BTreeMap<String, Bound<'py, PyAny>>,
    convert: impl Fn(&Bound<'py, PyAny>) -> PyResult<T>,
) -> PyResult<Vec<(String, Arc<T>)>> {
    let (mut converted, mut own) = (HashMap::<_, Arc<T>>::new(), Vec::new());
    for (client, object) in &objects {
        let known = converted.get(&object.as_ptr()).cloned();
        let it = known.map_or_else(|| convert(object).map(Arc::new), Ok)?;
        converted.insert(object.as_ptr(), it.clone());
        own.push((client.clone(), it));
    }
    Ok(own)
}

impl<'py> GivenCall<'py> {
    pub(crate) fn into_call(self, phase: Phase) -> PyResult<ServerCall> {
        let name = if phase == Phase::Query { "the value" } else { "the extra" };
        let value = |object: &Bound<'py, PyAny>| values::with_named_tuples(object, name);
        let call = match self.each_model {
            Some(models) => ServerCall::each_model(each(models, models::of_any_shape)?),
            None if phase == Phase::Query => ServerCall::default(),
            None => models::of_any_shape(&self.model)?.into(),
        };
        let call = match self.each_value {
            Some(values) => call.with_each_value(each(values, value)?),
            None => call.with_value(value(&self.value)?),
        };
        let call = self.clients.into_iter().fold(call, ServerCall::to);
        Ok(if self.check { call } else { call.unchecked() })
    }
}

/// Starts the server of `init` when the hook first reads `ctx.server`.
#[pyclass(frozen, name = "ServerStart", module = "redpoll._native")]
pub(crate) struct PyServerStart(pub(crate) Context);

#[pymethods]
impl PyServerStart {
    fn start(&self, py: Python<'_>) -> PyResult<PyServer> {
        detached(py, || Server::of(&self.0)).map(PyServer)
    }
}

#[pyclass(frozen, name = "Server", module = "redpoll._native")]
pub(crate) struct PyServer(pub(crate) Server);

#[pymethods]
impl PyServer {
    fn round(&self) -> u64 {
        self.0.round()
    }

    fn seed(&self) -> u32 {
        self.0.seed()
    }

    fn clients(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        detached(py, || self.0.clients())
    }

    fn pick(&self, py: Python<'_>, fraction: Option<f64>) -> PyResult<Vec<String>> {
        detached(py, || self.0.pick(fraction))
    }

    fn last<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyDict>>> {
        detached(py, || self.0.last())?.map(|last| round::fields(py, last)).transpose()
    }

    fn state<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        values::plain_dict(py, detached(py, || self.0.state())?)
    }

    fn set_state(&self, state: &Bound<'_, PyAny>) -> PyResult<()> {
        let entries = values::state_from_python(state, "server.state")?;
        detached(state.py(), || self.0.set_state(entries))
    }

    fn config<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        values::plain_dict(py, detached(py, || self.0.config())?)
    }

    fn set_config(&self, config: &Bound<'_, PyAny>) -> PyResult<()> {
        let entries = values::dict_from_python(config, "server.config")?;
        detached(config.py(), || self.0.set_config(entries))
    }

    fn train(&self, py: Python<'_>, call: GivenCall<'_>) -> PyResult<PyReplies> {
        let call = call.into_call(Phase::Train)?;
        detached(py, || self.0.train(call)).map(PyReplies)
    }

    fn evaluate(&self, py: Python<'_>, call: GivenCall<'_>) -> PyResult<PyReplies> {
        let call = call.into_call(Phase::Evaluate)?;
        detached(py, || self.0.evaluate(call)).map(PyReplies)
    }

    fn ask(&self, py: Python<'_>, name: &str, call: GivenCall<'_>) -> PyResult<PyReplies> {
        let call = call.into_call(Phase::Query)?;
        detached(py, || self.0.ask(name, call)).map(PyReplies)
    }

    fn log(&self, name: &str, value: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, value) = (value.py(), values::from_python(value, "the metric")?);
        detached(py, || self.0.log(name, value))
    }

    fn stop(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.0.stop())
    }
}

#[pyclass(frozen, name = "Replies", module = "redpoll._native")]
pub(crate) struct PyReplies(pub(crate) Replies);

#[pymethods]
impl PyReplies {
    fn clients(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        detached(py, || self.0.clients())
    }

    fn count(&self, py: Python<'_>) -> PyResult<usize> {
        detached(py, || self.0.count())
    }

    fn contains(&self, py: Python<'_>, client: &str) -> PyResult<bool> {
        detached(py, || self.0.contains(client))
    }

    fn get<'py>(&self, py: Python<'py>, client: &str) -> PyResult<Bound<'py, PyAny>> {
        let reply = match self.0.phase() {
            Phase::Train => {
                detached(py, || self.0.update(client))?.map(|it| updates::to_python(py, it))
            }
            Phase::Evaluate => {
                detached(py, || self.0.score(client))?.map(|it| updates::score_to_python(py, it))
            }
            Phase::Query => {
                detached(py, || self.0.value(client))?.map(|it| values::to_python(py, it))
            }
        };
        reply.unwrap_or_else(|| Err(PyKeyError::new_err(client.to_owned())))
    }

    fn failures(&self, py: Python<'_>) -> PyResult<BTreeMap<String, String>> {
        detached(py, || self.0.failures())
    }

    fn samples(&self, py: Python<'_>) -> PyResult<u64> {
        detached(py, || self.0.samples())
    }

    fn metrics(&self, py: Python<'_>) -> PyResult<Metrics> {
        detached(py, || self.0.metrics())
    }

    fn pooled<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        updates::metrics_to_python(py, Metrics::new(), detached(py, || self.0.pooled())?)
    }

    fn aggregate<'py>(
        &self,
        py: Python<'py>,
        strategy: Option<&str>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let strategy =
            strategy.map(str::parse::<Strategy>).transpose().map_err(AggregateError::raise)?;
        let model = detached(py, || match &strategy {
            Some(strategy) => self.0.aggregate_by(strategy),
            None => self.0.aggregate(),
        })?;
        models::copy_to_python(py, &model)
    }

    fn sum<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        values::to_python(py, detached(py, || self.0.sum())?)
    }
}
