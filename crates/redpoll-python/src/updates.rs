//! Updates, scores and their metrics.

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyList, PyString, PyTuple, PyType};
use redpoll::{BadUpdate, Metrics, Score, Update};
use redpoll_aggregate::metrics::{add, not_a_number};
use redpoll_aggregate::{Label, samples_from_value};
use redpoll_sys::text;
use redpoll_tensor::checkpoint::Files;

use crate::errors::{Raise, is_a_stop};
use crate::{models, values};

type UpdateParts<'py> = (Bound<'py, PyAny>, Bound<'py, PyAny>, Option<Bound<'py, PyAny>>);

fn class(py: Python<'_>) -> PyResult<&Bound<'_, PyType>> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    CLASS.import(py, "redpoll._update", "Update")
}

/// The model, the samples and the metrics of `object`.
pub(crate) fn parts<'py>(object: &Bound<'py, PyAny>) -> PyResult<UpdateParts<'py>> {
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

/// The update of `parts`, borrowing its arrays. A `TypeError` says why they make none. Metrics that
/// are no numbers are described in `skipped`.
pub(crate) fn read(
    (model, count, measured): &UpdateParts<'_>,
    files: &mut Files,
    skipped: &mut Vec<String>,
) -> PyResult<Update> {
    let mut update = Update::new(models::given(model, files)?, samples(count)?);
    update.metrics =
        measured.as_ref().map(|it| metrics(it, skipped)).transpose()?.unwrap_or_default();
    Ok(update)
}

/// As [`read`], but a metric that is not a number is an error, since this caller can correct it.
pub(crate) fn from_parts(parts: &UpdateParts<'_>, files: &mut Files) -> PyResult<Update> {
    let mut skipped = Vec::new();
    let update = read(parts, files, &mut skipped)?;
    skipped.into_iter().next().map_or(Ok(update), |why| Err(PyTypeError::new_err(why)))
}

/// The warning for those metrics of `label`'s update that a mean leaves out.
pub(crate) fn warning(label: &Label, update: &Update) -> Option<String> {
    let names: Vec<_> = redpoll_aggregate::metrics::not_finite(&update.metrics).collect();
    let names = (!names.is_empty()).then(|| text::some_of(&names))?;
    Some(format!(
        "{label} has metrics that are NaN or infinite ({names}); their means are those of the other updates"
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
    class(py)?.call1((models::to_python(py, update.model)?, update.samples, update.metrics))
}

pub(crate) fn score(object: &Bound<'_, PyAny>, skipped: &mut Vec<String>) -> PyResult<Score> {
    static CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let py = object.py();
    if !object.is_instance(CLASS.import(py, "redpoll._update", "Score")?)? {
        let found = values::kind(object);
        return Err(PyTypeError::new_err(format!(
            "expected redpoll.Score(samples, metrics), not {found}"
        )));
    }
    let mut score = Score::new(samples(&object.getattr(intern!(py, "samples"))?)?);
    score.metrics = metrics(&object.getattr(intern!(py, "metrics"))?, skipped)?;
    Ok(score)
}

fn samples(object: &Bound<'_, PyAny>) -> PyResult<u64> {
    samples_from_value(&values::from_python(object, "samples")?).map_err(PyTypeError::new_err)
}

/// The numbers of a mapping; none for `None`. Its other entries are described in `skipped`.
pub(crate) fn metrics(object: &Bound<'_, PyAny>, skipped: &mut Vec<String>) -> PyResult<Metrics> {
    let mut found = Metrics::new();
    if object.is_none() {
        return Ok(found);
    }
    let refuse =
        || PyTypeError::new_err(format!("metrics must be a dict, not {}", values::kind(object)));
    for (name, item) in values::entries(object)?.ok_or_else(refuse)? {
        // A subclass of `str`, such as an enum's, may show itself as another text than it holds.
        let name = name.cast::<PyString>().map_or_else(|_| name.str(), |text| Ok(text.clone()))?;
        let name = name.to_string_lossy().into_owned();
        match values::from_python(&item, "a metric") {
            Ok(value) => add(&mut found, name, &value, skipped),
            Err(error) if is_a_stop(object.py(), &error) => return Err(error),
            Err(_) => skipped.push(not_a_number(&name, &values::kind(&item))),
        }
    }
    Ok(found)
}
