//! `redpoll.metrics`: makes each kind from Python's arrays and labels, and reads it.

use pyo3::prelude::*;
use redpoll::metrics::{Auc, Confusion, Counts, Histogram, Moments, Pooled, Sum, Survival};
use redpoll::{AggregateError, Key, Tensor, Value};
use redpoll_aggregate::pooled::labels_from_value;

use crate::errors::{BadValue, Raise};
use crate::gil::detached;
use crate::held_metric::HeldMetric;
use crate::values;

fn tensor(array: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    match values::from_python(array, "the values")? {
        Value::Tensor(tensor) => Ok(tensor),
        other => Err(BadValue::new_err(format!("expected an array, not {}", other.kind()))),
    }
}

fn floats(array: &Bound<'_, PyAny>) -> PyResult<Vec<f64>> {
    tensor(array)?.to_f64().map_err(Raise::raise)
}

/// The flags in an array of zeros and ones, which errors call `name`.
fn flags(array: &Bound<'_, PyAny>, name: &str) -> PyResult<Vec<bool>> {
    let flag = |x: f64| match x {
        0.0 | 1.0 => Ok(x == 1.0),
        _ => Err(BadValue::new_err(format!("{name} must be 0 or 1, not {x}"))),
    };
    floats(array)?.into_iter().map(flag).collect()
}

fn labels(given: &Bound<'_, PyAny>, name: &str) -> PyResult<Vec<Option<Key>>> {
    labels_from_value(values::from_python(given, name)?).map_err(Raise::raise)
}

fn present_labels(given: &Bound<'_, PyAny>, name: &str) -> PyResult<Vec<Key>> {
    let all = labels(given, name)?.into_iter().collect::<Option<_>>();
    all.ok_or_else(|| BadValue::new_err(format!("{name} has None or NaN")))
}

fn made<T: Into<Pooled> + Send>(
    py: Python<'_>,
    make: impl FnOnce() -> Result<T, AggregateError> + Send,
) -> PyResult<HeldMetric> {
    detached(py, make).map(|metric| HeldMetric(metric.into()))
}

/// A namespace for the functions that the classes of `redpoll.metrics` call.
#[pyclass(frozen, name = "Metrics", module = "redpoll._native")]
pub(crate) struct PyMetrics;

#[pymethods]
impl PyMetrics {
    #[staticmethod]
    fn sum(x: &Bound<'_, PyAny>) -> PyResult<HeldMetric> {
        let array = tensor(x)?;
        made(x.py(), || Sum::of_tensor(&array))
    }

    #[staticmethod]
    fn moments(values: &Bound<'_, PyAny>, columns: Option<Vec<String>>) -> PyResult<HeldMetric> {
        let table = tensor(values)?;
        made(values.py(), || Moments::of_table(&table, columns))
    }

    #[staticmethod]
    fn histogram(values: &Bound<'_, PyAny>, edges: &Bound<'_, PyAny>) -> PyResult<HeldMetric> {
        let (py, values, edges) = (values.py(), floats(values)?, floats(edges)?);
        made(py, || Histogram::new(&values, &edges))
    }

    #[staticmethod]
    fn counts(
        given: &Bound<'_, PyAny>,
        categories: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<HeldMetric> {
        let categories = categories.map(|it| present_labels(it, "categories")).transpose()?;
        let labels = labels(given, "labels")?;
        made(given.py(), || Counts::new(labels, categories.as_deref()))
    }

    #[staticmethod]
    fn confusion(
        actual: &Bound<'_, PyAny>,
        predicted: &Bound<'_, PyAny>,
        classes: &Bound<'_, PyAny>,
    ) -> PyResult<HeldMetric> {
        let (py, classes) = (actual.py(), present_labels(classes, "classes")?);
        let (actual, predicted) =
            (present_labels(actual, "true")?, present_labels(predicted, "predicted")?);
        made(py, || Confusion::new(&actual, &predicted, &classes))
    }

    #[staticmethod]
    fn auc(
        actual: &Bound<'_, PyAny>,
        scores: &Bound<'_, PyAny>,
        bins: usize,
    ) -> PyResult<HeldMetric> {
        let (py, actual, scores) = (actual.py(), flags(actual, "true")?, floats(scores)?);
        made(py, || Auc::new(&actual, &scores, bins))
    }

    #[staticmethod]
    fn survival(
        times: &Bound<'_, PyAny>,
        events: &Bound<'_, PyAny>,
        edges: &Bound<'_, PyAny>,
    ) -> PyResult<HeldMetric> {
        let (py, times, events, edges) =
            (times.py(), floats(times)?, flags(events, "events")?, floats(edges)?);
        made(py, || Survival::new(&times, &events, &edges))
    }

    #[staticmethod]
    fn summary<'py>(py: Python<'py>, metric: &HeldMetric) -> PyResult<Bound<'py, PyAny>> {
        values::to_python(py, Value::dict(metric.0.summary()))
    }

    /// The dict that stands for `metric`, for pickling.
    #[staticmethod]
    fn to_dict<'py>(py: Python<'py>, metric: &HeldMetric) -> PyResult<Bound<'py, PyAny>> {
        let Value::Dict(fields) = metric.0.to_value() else { unreachable!("a metric is a dict") };
        values::plain_dict(py, fields)
    }

    #[staticmethod]
    fn from_dict(fields: &Bound<'_, PyAny>) -> PyResult<HeldMetric> {
        let value = values::from_python(fields, "the metric")?;
        made(fields.py(), || Pooled::from_value(value))
    }
}
