//! A committed round as the fields of `redpoll.Round`.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use redpoll::{Metrics, Round};

use crate::models::HeldModel;
use crate::updates::metrics_to_python;

pub(crate) fn fields(py: Python<'_>, round: Round) -> PyResult<Bound<'_, PyDict>> {
    let fields = PyDict::new(py);
    fields.set_item("number", round.number)?;
    fields.set_item("metrics", round.metrics)?;
    fields.set_item("pooled", metrics_to_python(py, Metrics::new(), round.pooled)?)?;
    fields.set_item("clients", round.clients)?;
    fields.set_item("samples", round.samples)?;
    fields.set_item("client_metrics", round.client_metrics)?;
    fields.set_item("failures", round.failures)?;
    fields.set_item("distances", round.distances)?;
    fields.set_item("seconds", round.seconds)?;
    fields.set_item("clock", round.clock)?;
    fields.set_item("bytes_up", round.bytes_up)?;
    fields.set_item("bytes_down", round.bytes_down)?;
    fields.set_item("staleness", round.staleness)?;
    fields.set_item("epsilon", round.epsilon)?;
    fields.set_item("_model", HeldModel(round.model))?;
    Ok(fields)
}
