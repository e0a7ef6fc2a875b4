//! Converts the arguments and the results of `order`, `toposort` and `cull`.

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyList, PySet};
use redpoll_graph::{Graph, MentionFinder, TaskId};

use super::gc::GcPause;
use super::keys::{BoundDict, Keys, Object};
use super::reader::ObjectReader;
use super::subgraph::{small_subgraph, subgraph};

/// Each key's index in the order, and the indices of the tasks that nothing reads.
#[pyfunction]
pub(crate) fn order<'py>(graph: &BoundDict<'py>) -> PyResult<(BoundDict<'py>, Vec<usize>)> {
    let (py, (keys, values)) = (graph.py(), Keys::sorted(graph)?);
    let _pause = GcPause::new(py);
    let graph = MentionFinder::new(&ObjectReader::new(py, &keys)?).graph(&values)?;
    let tasks = graph.order(&keys.kinds).map_err(|cycle| keys.cycle_error(cycle))?.tasks;
    let indices = tasks.iter().map(|task| keys.get(*task)).zip(0_usize..).into_py_dict(py)?;
    Ok((indices, graph.final_indices(&tasks)))
}

/// The keys, each after those that it mentions, or after those that `dependencies` lists for it.
#[pyfunction]
pub(crate) fn toposort<'py>(
    graph: &BoundDict<'py>,
    dependencies: Option<Object<'py>>,
) -> PyResult<Bound<'py, PyList>> {
    let (py, (mut keys, values)) = (graph.py(), Keys::of(graph)?);
    let _pause = GcPause::new(py);
    let graph = match dependencies {
        None => MentionFinder::new(&ObjectReader::new(py, &keys)?).graph(&values)?,
        Some(dependencies) => {
            let mut graph = Graph::default();
            while graph.len() < keys.len() {
                let inputs = dependencies.get_item(keys.get(graph.len() as TaskId))?.try_iter()?;
                graph.push(inputs.map(|key| keys.intern(key?)).collect::<PyResult<Vec<_>>>()?);
            }
            graph
        }
    };
    let sorted = graph.toposort().map_err(|cycle| keys.cycle_error(cycle))?;
    PyList::new(py, sorted.into_iter().map(|task| keys.get(task)))
}

/// The part of `graph` that `outputs` need, and the keys that each of its values mentions.
#[pyfunction]
pub(crate) fn cull<'py>(
    graph: &BoundDict<'py>,
    outputs: Vec<Object<'py>>,
) -> PyResult<(BoundDict<'py>, BoundDict<'py>)> {
    let (py, part) = (graph.py(), small_subgraph(graph, &outputs)?);
    let (keys, values) = part.as_ref().map_or_else(|| Keys::of(graph), Keys::sorted)?;
    let _pause = GcPause::new(py);
    // Reading all values in the order in which they lie in memory is quicker than following inputs.
    let (reader, mut lists) = (ObjectReader::new(py, &keys)?, Vec::with_capacity(values.len()));
    let inputs = MentionFinder::new(&reader).graph_with(&values, |mentioned| {
        lists.push(PyList::new(py, mentioned.iter().map(|task| keys.get(*task)))?);
        Ok(())
    })?;
    let needed = inputs.cull(&keys.require(&outputs)?);
    let culled = if part.is_none() && needed.len() == keys.len() {
        graph.copy()?
    } else {
        let entry = |task: &TaskId| (keys.get(*task), &values[*task as usize]);
        needed.iter().map(entry).into_py_dict(py)?
    };
    // A copy has its final size, and a dict that is filled grows again and again.
    let listed = culled.copy()?;
    needed.iter().try_for_each(|task| listed.set_item(keys.get(*task), &lists[*task as usize]))?;
    Ok((culled, listed))
}

/// The part of a graph of `GraphNode`s that `wanted` need. Keys that are not in the graph are
/// ignored.
///
/// Dask calls this on a small layer with the wanted keys of all layers, and on a large graph with a
/// single key. So the time must depend only on the smaller of `graph` and `wanted`.
#[pyfunction]
pub(crate) fn cull_nodes<'py>(
    graph: &BoundDict<'py>,
    wanted: &Bound<'py, PySet>,
) -> PyResult<BoundDict<'py>> {
    let mut keys = Vec::new();
    if wanted.len() < graph.len() {
        keys.extend(wanted);
    } else {
        for key in graph.keys() {
            keys.extend(wanted.contains(&key)?.then_some(key));
        }
    }
    if keys.len() == graph.len() { graph.copy() } else { subgraph(graph, keys) }
}
