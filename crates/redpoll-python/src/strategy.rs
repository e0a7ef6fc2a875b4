//! Strategies that are written in Python.

use pyo3::exceptions::{PyIndexError, PyKeyError};
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use redpoll::{Model, Step, Strategy, Update, Value};

use crate::errors::{Raise, users_code};
use crate::{models, updates, values};

/// `spec` with every option spelt out. Fails if it is no strategy.
#[pyfunction]
pub(crate) fn check_strategy(spec: &str) -> PyResult<String> {
    spec.parse::<Strategy>().map(|strategy| strategy.to_string()).map_err(Raise::raise)
}

#[pyfunction]
pub(crate) fn strategy_default(name: &str, option: &str) -> PyResult<f64> {
    let strategy: Strategy = name.parse().map_err(Raise::raise)?;
    strategy.option(option).ok_or_else(|| PyKeyError::new_err(option.to_owned()))
}

/// A round's updates, each converted when it is asked for.
#[pyclass(frozen, module = "redpoll._native")]
pub(crate) struct HeldUpdates(Vec<Update>);

#[pymethods]
impl HeldUpdates {
    fn __len__(&self) -> usize {
        self.0.len()
    }

    fn copy<'py>(&self, py: Python<'py>, index: usize) -> PyResult<Bound<'py, PyAny>> {
        let update = self.0.get(index).ok_or_else(|| PyIndexError::new_err("no such update"))?;
        updates::to_python(py, update.clone())
    }
}

#[pyfunction]
pub(crate) fn register_strategy(
    name: &str,
    options: Vec<(String, f64)>,
    function: Py<PyAny>,
) -> PyResult<()> {
    let options: Vec<_> = options.iter().map(|(key, value)| (key.as_str(), *value)).collect();
    let step = move |step: Step<'_>| users_code(|py| call(function.bind(py), step));
    redpoll::register_strategy(name, &options, step).map_err(Raise::raise)
}

fn call(function: &Bound<'_, PyAny>, step: Step<'_>) -> PyResult<Model> {
    let py = function.py();
    let model = step.model.map(|model| models::to_python(py, model.clone())).transpose()?;
    let state = values::to_python(py, step.state.clone().into())?;
    let options = step.options.iter().cloned().into_py_dict(py)?;
    let result =
        function.call1((model, HeldUpdates(step.updates.to_vec()), &state, step.round, options))?;
    *step.state =
        Value::copied_dict(values::state_from_python(&state, "state")?).map_err(Raise::raise)?;
    models::from_python(&result)
}
