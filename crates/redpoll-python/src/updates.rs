//! Updates, scores and their metrics.

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyList, PyTuple, PyType};
use redpoll::{BadUpdate, Metrics, Score, Update};
use redpoll_aggregate::{Label, samples_from_value};
use redpoll_tensor::checkpoint::Files;
use redpoll_tensor::text;

use crate::errors::Raise;
use crate::{models, values};

type Parts<'py> = (Bound<'py, PyAny>, Bound<'py, PyAny>, Option<Bound<'py, PyAny>>);

fn class(py: Python<'_>) -> PyResult<&Bound<'_, PyType>> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    CLASS.import(py, "redpoll._update", "Update")
}

/// The model, the samples and the metrics of `object`.
pub(crate) fn parts<'py>(object: &Bound<'py, PyAny>) -> PyResult<Parts<'py>> {
    let py = object.py();
    if object.is_instance(class(py)?)? {
        let metrics = Some(object.getattr(intern!(py, "metrics"))?);
        return Ok((
            object.getattr(intern!(py, "model"))?,
            object.getattr(intern!(py, "samples"))?,
            metrics,
        ));
    }
    let is_sequence = object.is_instance_of::<PyTuple>() || object.is_instance_of::<PyList>();
    if is_sequence && matches!(object.len()?, 2 | 3) {
        return Ok((object.get_item(0)?, object.get_item(1)?, object.get_item(2).ok()));
    }
    Err(PyTypeError::new_err(format!(
        "an update is a redpoll.Update or a pair (model, samples), not {}",
        values::kind(object)
    )))
}

/// The update of `parts`, borrowing its arrays. A `TypeError` says why they make none.
pub(crate) fn from_parts(
    (model, count, measured): &Parts<'_>,
    files: &mut Files,
) -> PyResult<Update> {
    let mut update = Update::new(models::given(model, files)?, samples(count)?);
    update.metrics = measured.as_ref().map(metrics).transpose()?.unwrap_or_default();
    Ok(update)
}

/// Turns a `TypeError` into the refusal of `label`'s update.
pub(crate) fn refusal(py: Python<'_>, label: &Label, error: PyErr) -> PyErr {
    match error.is_instance_of::<PyTypeError>(py) {
        true => BadUpdate::new(label, error.value(py)).raise(),
        false => error,
    }
}

pub(crate) fn to_python(py: Python<'_>, update: Update) -> PyResult<Bound<'_, PyAny>> {
    class(py)?.call1((models::to_python(py, update.model)?, update.samples, update.metrics))
}

pub(crate) fn score(object: &Bound<'_, PyAny>) -> PyResult<Score> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let py = object.py();
    if !object.is_instance(CLASS.import(py, "redpoll._update", "Score")?)? {
        let found = values::kind(object);
        return Err(PyTypeError::new_err(format!(
            "expected redpoll.Score(samples, metrics), not {found}"
        )));
    }
    let mut score = Score::new(samples(&object.getattr(intern!(py, "samples"))?)?);
    score.metrics = metrics(&object.getattr(intern!(py, "metrics"))?)?;
    Ok(score)
}

fn samples(object: &Bound<'_, PyAny>) -> PyResult<u64> {
    samples_from_value(&values::from_python(object, "samples")?).map_err(PyTypeError::new_err)
}

/// The numbers of a mapping; none for `None`.
pub(crate) fn metrics(object: &Bound<'_, PyAny>) -> PyResult<Metrics> {
    if object.is_none() {
        return Ok(Metrics::new());
    }
    let metrics = values::dict_from_python(object, "metrics")?.into_iter().map(|(name, value)| {
        let name = name.to_string();
        let refuse = || format!("metric {} is {}, not one number", text::line(&name), value.kind());
        let number = value.as_f64().ok_or_else(|| PyTypeError::new_err(refuse()))?;
        Ok((name, number))
    });
    metrics.collect()
}
