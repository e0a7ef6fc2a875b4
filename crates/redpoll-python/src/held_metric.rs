//! The pooled metric that an object of `redpoll.metrics` holds.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use redpoll::metrics::Pooled;

use crate::errors::{BadValue, Raise};

#[pyclass(frozen, eq, module = "redpoll._native")]
#[derive(PartialEq)]
pub(crate) struct HeldMetric(pub(crate) Pooled);

#[pymethods]
impl HeldMetric {
    fn kind(&self) -> &'static str {
        self.0.kind()
    }

    fn headline(&self) -> f64 {
        self.0.headline()
    }

    fn plus(&self, other: &Self) -> PyResult<Self> {
        let mut sum = self.0.clone();
        sum.add(&other.0).map(|()| Self(sum)).map_err(Raise::raise)
    }

    fn quantile(&self, q: f64) -> PyResult<f64> {
        match &self.0 {
            Pooled::Histogram(histogram) => histogram.quantile(q).map_err(Raise::raise),
            _ => Err(BadValue::new_err("only a histogram has quantiles")),
        }
    }
}

/// The metric that `object` is, if it is one.
pub(crate) fn from_python(object: &Bound<'_, PyAny>) -> Option<Pooled> {
    let held = object.getattr(intern!(object.py(), "_held")).ok()?;
    Some(held.cast::<HeldMetric>().ok()?.get().0.clone())
}

pub(crate) fn to_python(py: Python<'_>, metric: Pooled) -> PyResult<Bound<'_, PyAny>> {
    static WRAP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    WRAP.import(py, "redpoll.metrics", "_wrap")?.call1((HeldMetric(metric),))
}
