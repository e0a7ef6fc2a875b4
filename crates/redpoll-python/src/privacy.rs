//! `redpoll.privacy`, a run's `Privacy`, and the steps behind `ctx.private`.

use std::collections::BTreeMap;

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use redpoll::privacy::{self, DpSgd, PrivateSteps};
use redpoll::{Clip, Privacy};
use redpoll_privacy::ByteArray;
use redpoll_privacy::noise::PrivateTraining;

use crate::errors::Raise;
use crate::gil::detached;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub(crate) struct GivenPrivacy {
    clip: Option<f64>,
    epsilon: Option<f64>,
    delta: f64,
    rounds: Option<u64>,
    noise: Option<f64>,
    local: bool,
    metrics: BTreeMap<String, (f64, f64)>,
}

impl From<GivenPrivacy> for Privacy {
    fn from(given: GivenPrivacy) -> Self {
        let mut privacy = Self::new(given.clip.map_or(Clip::Auto, Clip::Norm));
        (privacy.epsilon, privacy.delta, privacy.rounds) =
            (given.epsilon, given.delta, given.rounds);
        (privacy.noise, privacy.local, privacy.metrics) = (given.noise, given.local, given.metrics);
        privacy
    }
}

#[pyfunction]
pub(crate) fn privacy_epsilon(
    py: Python<'_>,
    noise: f64,
    fraction: f64,
    rounds: u64,
    delta: f64,
) -> PyResult<f64> {
    detached(py, || privacy::epsilon(noise, fraction, rounds, delta))
}

#[pyfunction]
pub(crate) fn privacy_noise(
    py: Python<'_>,
    epsilon: f64,
    fraction: f64,
    rounds: u64,
    delta: f64,
) -> PyResult<f64> {
    detached(py, || privacy::noise(epsilon, fraction, rounds, delta))
}

#[pyclass(frozen, name = "PrivateTraining", module = "redpoll._native")]
pub(crate) struct PyPrivateTraining(pub(crate) PrivateTraining);

#[pymethods]
impl PyPrivateTraining {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self(PrivateTraining::new(ByteArray::random().map_err(Raise::raise)?)))
    }

    fn start(&self, clip: f64, noise: f64, records: u64, batch: u64) -> PyResult<PyPrivateSteps> {
        self.0
            .start(DpSgd { clip, noise, records, batch })
            .map(PyPrivateSteps)
            .map_err(Raise::raise)
    }
}

#[pyclass(frozen, name = "PrivateSteps", module = "redpoll._native")]
pub(crate) struct PyPrivateSteps(PrivateSteps);

#[pymethods]
impl PyPrivateSteps {
    fn batches_per_epoch(&self) -> u64 {
        self.0.batches_per_epoch()
    }

    fn batch(&self, len: usize) -> PyResult<Vec<usize>> {
        self.0.batch(len).map_err(Raise::raise)
    }

    fn step<'py>(&self, sum: PyReadonlyArray1<'py, f64>) -> PyResult<Bound<'py, PyArray1<f64>>> {
        let (py, mut values) = (sum.py(), sum.as_array().to_vec());
        detached(py, || self.0.step(&mut values))?;
        Ok(values.into_pyarray(py))
    }
}
