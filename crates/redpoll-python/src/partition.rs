//! `redpoll.partition`.

use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use redpoll::{RunError, partition};

use crate::gil::detached;

type IndexArrays<'py> = PyResult<Vec<Bound<'py, PyArray1<i64>>>>;

fn split(
    py: Python<'_>,
    split: impl FnOnce() -> Result<Vec<Vec<usize>>, RunError> + Send,
) -> IndexArrays<'_> {
    let array =
        |part: Vec<usize>| PyArray1::from_iter(py, part.into_iter().map(|index| index as i64));
    Ok(detached(py, split)?.into_iter().map(array).collect())
}

#[pyfunction]
pub(crate) fn iid(py: Python<'_>, samples: usize, clients: usize, seed: u64) -> IndexArrays<'_> {
    split(py, || partition::iid(samples, clients, seed))
}

#[pyfunction]
pub(crate) fn dirichlet(
    labels: PyReadonlyArray1<'_, i64>,
    clients: usize,
    alpha: f64,
    min_size: usize,
    seed: u64,
) -> IndexArrays<'_> {
    let (py, labels) = (labels.py(), labels.as_slice()?);
    split(py, || partition::dirichlet(labels, clients, alpha, min_size, seed))
}

#[pyfunction]
pub(crate) fn shards(
    labels: PyReadonlyArray1<'_, i64>,
    clients: usize,
    per_client: usize,
    seed: u64,
) -> IndexArrays<'_> {
    let (py, labels) = (labels.py(), labels.as_slice()?);
    split(py, || partition::shards(labels, clients, per_client, seed))
}
