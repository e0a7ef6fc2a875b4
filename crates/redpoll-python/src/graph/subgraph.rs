//! Copies the entries that some keys need from a graph's dict into a new one.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use redpoll_graph::{reach, search_limit};

use super::keys::{BoundDict, Keys, Object};
use super::reader::ObjectReader;

/// The part of `graph` that `outputs` may need, if it is so small that finding it saves time.
pub(super) fn small_subgraph<'py>(
    graph: &BoundDict<'py>,
    outputs: &[Object<'py>],
) -> PyResult<Option<BoundDict<'py>>> {
    let Some(limit) = search_limit(graph.len(), outputs.len()) else { return Ok(None) };
    let (part, is_complete) = copy_needed(graph, outputs.to_vec(), limit)?;
    Ok(is_complete.then_some(part))
}

/// The part of `graph` that `keys` may need.
pub(super) fn subgraph<'py>(
    graph: &BoundDict<'py>,
    keys: Vec<Object<'py>>,
) -> PyResult<BoundDict<'py>> {
    Ok(copy_needed(graph, keys, usize::MAX)?.0)
}

/// The entries that [`reach`] finds, in an order that changes with the hash seed, and whether it
/// found all of them within `limit`.
fn copy_needed<'py>(
    graph: &BoundDict<'py>,
    keys: Vec<Object<'py>>,
    limit: usize,
) -> PyResult<(BoundDict<'py>, bool)> {
    let (py, no_keys) = (graph.py(), Keys::new(Vec::new())?);
    let part = PyDict::new(py);
    let is_complete = reach(&ObjectReader::new(py, &no_keys)?, keys, limit, |key| {
        let value = match graph.get_item(&key) {
            Err(error) if error.is_instance_of::<PyTypeError>(py) => None,
            value => value?,
        };
        let (Some(value), before) = (value, part.len()) else { return Ok(None) };
        part.set_item(key, &value)?;
        Ok((part.len() > before).then_some(value))
    })?;
    Ok((part, is_complete))
}
