//! Converts updates, scores and their metrics between Python and Rust.

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyDict, PyList, PyString, PyTuple, PyType};
use redpoll::metrics::PooledMetrics;
use redpoll::{BadUpdate, Metrics, Model, Score, Update};
use redpoll_aggregate::metrics::{Reported, add, not_a_number};
use redpoll_aggregate::{Label, samples_from_value};
use redpoll_sys::text;

use crate::errors::{Raise, is_a_stop};
use crate::{held_metric, models, values};

/// The objects that an update is made of.
pub(crate) struct UpdateParts<'py> {
    pub(crate) model: Bound<'py, PyAny>,
    samples: Bound<'py, PyAny>,
    metrics: Option<Bound<'py, PyAny>>,
    extra: Option<Bound<'py, PyAny>>,
    client: Option<String>,
}

fn class(py: Python<'_>) -> PyResult<&Bound<'_, PyType>> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    CLASS.import(py, "redpoll._update", "Update")
}

fn score_class(py: Python<'_>) -> PyResult<&Bound<'_, PyType>> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    CLASS.import(py, "redpoll._update", "Score")
}

pub(crate) fn parts<'py>(object: &Bound<'py, PyAny>) -> PyResult<UpdateParts<'py>> {
    let py = object.py();
    if object.is_instance(class(py)?)? {
        return Ok(UpdateParts {
            model: object.getattr(intern!(py, "model"))?,
            samples: object.getattr(intern!(py, "samples"))?,
            metrics: Some(object.getattr(intern!(py, "metrics"))?),
            extra: Some(object.getattr(intern!(py, "extra"))?),
            client: object.getattr(intern!(py, "client"))?.extract().unwrap_or_default(),
        });
    }
    let is_sequence = object.is_instance_of::<PyTuple>() || object.is_instance_of::<PyList>();
    if is_sequence && matches!(object.len()?, 2 | 3) {
        let (model, samples, metrics) =
            (object.get_item(0)?, object.get_item(1)?, object.get_item(2).ok());
        return Ok(UpdateParts { model, samples, metrics, extra: None, client: None });
    }
    Err(PyTypeError::new_err(format!(
        "an update is a redpoll.Update or a pair (model, samples), not {}",
        values::kind(object)
    )))
}

/// The update of `model` and the rest of `parts`, borrowing its arrays. A `TypeError` says why they
/// make none. Metrics that are no numbers are described in `skipped`.
pub(crate) fn read(
    parts: &UpdateParts<'_>,
    model: Model,
    skipped: &mut Vec<String>,
) -> PyResult<Update> {
    let mut update = Update::new(model, samples(&parts.samples)?);
    if let Some(given) = &parts.metrics {
        (update.metrics, update.pooled) = metrics(given, skipped)?;
    }
    if let Some(extra) = parts.extra.as_ref().filter(|extra| !extra.is_none()) {
        update.extra = values::with_named_tuples(extra, "the extra")?;
    }
    update.client.clone_from(&parts.client);
    Ok(update)
}

/// As [`read`], but a metric that is not a number is an error, since this caller can correct it.
pub(crate) fn from_parts(parts: &UpdateParts<'_>, model: Model) -> PyResult<Update> {
    let mut skipped = Vec::new();
    let update = read(parts, model, &mut skipped)?;
    skipped.into_iter().next().map_or(Ok(update), |why| Err(PyTypeError::new_err(why)))
}

/// The warning for those metrics of `label`'s update that a mean leaves out.
pub(crate) fn warning(label: &Label, update: &Update) -> Option<String> {
    let names: Vec<_> = redpoll_aggregate::metrics::not_finite(&update.metrics).collect();
    let names = (!names.is_empty()).then(|| text::some_of(&names))?;
    Some(format!(
        "{label} has metrics that are NaN or infinite ({names}); \
         their means are those of the other updates"
    ))
}

/// Turns a `TypeError` into the refusal of `label`'s update.
pub(crate) fn refusal(py: Python<'_>, label: &Label, error: PyErr) -> PyErr {
    match error.is_instance_of::<PyTypeError>(py) {
        true => BadUpdate::new(label, error.value(py)).raise(),
        false => error,
    }
}

pub(crate) fn to_python(py: Python<'_>, update: Update) -> PyResult<Bound<'_, PyAny>> {
    let Update { model, samples, metrics, pooled, extra, client, .. } = update;
    let (metrics, extra) = (metrics_to_python(py, metrics, pooled)?, values::to_python(py, extra)?);
    class(py)?.call1((models::to_python(py, model)?, samples, metrics, extra, client))
}

pub(crate) fn score_to_python(py: Python<'_>, score: Score) -> PyResult<Bound<'_, PyAny>> {
    score_class(py)?.call1((score.samples, metrics_to_python(py, score.metrics, score.pooled)?))
}

/// One dict of `metrics` and `pooled`, in which each pooled metric replaces its headline.
pub(crate) fn metrics_to_python(
    py: Python<'_>,
    metrics: Metrics,
    pooled: PooledMetrics,
) -> PyResult<Bound<'_, PyDict>> {
    let all = metrics.into_py_dict(py)?;
    for (name, metric) in pooled {
        all.set_item(name, held_metric::to_python(py, metric)?)?;
    }
    Ok(all)
}

pub(crate) fn score(object: &Bound<'_, PyAny>, skipped: &mut Vec<String>) -> PyResult<Score> {
    let py = object.py();
    if !object.is_instance(score_class(py)?)? {
        let found = values::kind(object);
        return Err(PyTypeError::new_err(format!(
            "expected redpoll.Score(samples, metrics), not {found}"
        )));
    }
    let mut score = Score::new(samples(&object.getattr(intern!(py, "samples"))?)?);
    (score.metrics, score.pooled) = metrics(&object.getattr(intern!(py, "metrics"))?, skipped)?;
    Ok(score)
}

fn samples(object: &Bound<'_, PyAny>) -> PyResult<u64> {
    samples_from_value(&values::from_python(object, "samples")?).map_err(PyTypeError::new_err)
}

/// The numbers and the pooled metrics of a mapping, or of `None`. The mapping's other entries are
/// described in `skipped`.
pub(crate) fn metrics(
    object: &Bound<'_, PyAny>,
    skipped: &mut Vec<String>,
) -> PyResult<(Metrics, PooledMetrics)> {
    let mut found = Reported::default();
    if object.is_none() {
        return Ok(<_>::default());
    }
    let refuse =
        || PyTypeError::new_err(format!("metrics must be a dict, not {}", values::kind(object)));
    for (name, item) in values::entries(object)?.ok_or_else(refuse)? {
        // A subclass of `str`, such as an enum's, may show itself as another text than it holds.
        let name = name.cast::<PyString>().map_or_else(|_| name.str(), |text| Ok(text.clone()))?;
        let name = name.to_string_lossy().into_owned();
        match values::from_python(&item, "a metric") {
            Ok(value) => add(&mut found, name, &value),
            Err(error) if is_a_stop(object.py(), &error) => return Err(error),
            Err(_) => found.skipped.push(not_a_number(&name, &values::kind(&item))),
        }
    }
    skipped.extend(found.skipped);
    Ok((found.metrics, found.pooled))
}
