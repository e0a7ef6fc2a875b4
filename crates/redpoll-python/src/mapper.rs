//! `redpoll.Mapper`.

use std::ffi::OsString;
use std::time::Duration;

use pyo3::prelude::*;
use redpoll::{AggregateError, Op, Value};
use redpoll_store::Address;

use crate::errors::Raise;
use crate::gil::detached;
use crate::values::{self, duration};

fn op(name: &str) -> PyResult<Op> {
    name.parse().map_err(AggregateError::raise)
}

/// `store` as it may be shown: without its user and password.
#[pyfunction]
pub(crate) fn show_store(store: OsString) -> PyResult<String> {
    Ok(Address::parse(store).map_err(Raise::raise)?.to_string())
}

#[pyclass(frozen, name = "Mapper", module = "redpoll._native")]
pub(crate) struct PyMapper(redpoll::Mapper);

#[pymethods]
impl PyMapper {
    #[new]
    fn new(
        py: Python<'_>,
        name: &str,
        store: OsString,
        key: Option<&str>,
        register: bool,
        ttl: Option<f64>,
    ) -> PyResult<Self> {
        let ttl = duration("ttl", ttl)?;
        let mapper = detached(py, || {
            let mapper =
                ttl.into_iter().fold(redpoll::Mapper::new(name, store)?, redpoll::Mapper::with_ttl);
            match key {
                Some(key) if register => mapper.with_key(key),
                Some(key) => mapper.with_unregistered_key(key),
                None => Ok(mapper),
            }
        });
        mapper.map(Self)
    }

    fn key(&self) -> &str {
        self.0.key()
    }

    fn store(&self) -> String {
        self.0.address().to_string()
    }

    fn has_displaced(&self) -> bool {
        self.0.has_displaced()
    }

    fn map(&self, value: &Bound<'_, PyAny>, key: &str, ttl: Option<f64>) -> PyResult<()> {
        // An infinite `ttl` overrides the Mapper's, where `None` does not.
        let ttl = ttl.map(|ttl| duration("ttl", Some(ttl))).transpose()?;
        let (py, value) = (value.py(), values::with_named_tuples(value, "value")?);
        detached(py, || self.0.map_as(key, &value, ttl.map(|ttl| ttl.unwrap_or(Duration::MAX))))
    }

    /// The value in a tuple, since it may be `None`.
    fn get<'py>(&self, py: Python<'py>, key: &str) -> PyResult<Option<(Bound<'py, PyAny>,)>> {
        let found = detached(py, || self.0.get(key))?;
        found.map(|value| Ok((values::to_python(py, value)?,))).transpose()
    }

    fn keys(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        detached(py, || self.0.keys())
    }

    fn all_gather<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        values::to_python(py, Value::dict(detached(py, || self.0.all_gather())?))
    }

    fn reduce<'py>(
        &self,
        name: &str,
        initial: &Bound<'py, PyAny>,
        without: Option<&str>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, op) = (initial.py(), op(name)?);
        let initial = (!initial.is_none())
            .then(|| values::with_named_tuples(initial, "initial"))
            .transpose()?;
        values::to_python(
            py,
            detached(py, || self.0.reduce_without(without, op, initial.as_ref()))?,
        )
    }

    fn all_reduce<'py>(
        &self,
        value: &Bound<'py, PyAny>,
        name: &str,
        peers: usize,
        step: Option<u64>,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, op, timeout) = (value.py(), op(name)?, duration("timeout", timeout)?);
        let value = values::with_named_tuples(value, "value")?;
        values::to_python(py, detached(py, || self.0.all_reduce(&value, op, peers, step, timeout))?)
    }

    fn refresh(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        detached(py, || self.0.refresh())
    }

    fn reset_all(&self, value: &Bound<'_, PyAny>) -> PyResult<Vec<String>> {
        let (py, value) = (value.py(), values::with_named_tuples(value, "value")?);
        detached(py, || self.0.reset_all(&value))
    }

    fn remove(&self, py: Python<'_>, key: &str) -> PyResult<bool> {
        detached(py, || self.0.remove(key))
    }

    fn clear(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.0.clear())
    }

    fn release(&self, py: Python<'_>) {
        py.detach(|| self.0.release());
    }
}
