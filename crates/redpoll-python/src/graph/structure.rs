//! `order`, `toposort` and `cull`.

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyList, PySet};
use redpoll_graph::{Graph, TaskId};

use super::NoCollector;
use super::keys::{Keys, Object};
use super::mentions::Mentions;
use super::reach::{reach, small_part};

type Dict<'py> = Bound<'py, PyDict>;

/// Each key's place, and the places of the tasks that nothing reads.
#[pyfunction]
pub(crate) fn order<'py>(graph: &Dict<'py>) -> PyResult<(Dict<'py>, Vec<usize>)> {
    let (py, (keys, values)) = (graph.py(), Keys::sorted(graph)?);
    let _off = NoCollector::new(py);
    let graph = Mentions::new(py, &keys)?.graph(&values)?;
    let tasks = graph.order(&keys.kinds).map_err(|cycle| keys.name(cycle))?.tasks;
    let (places, mut is_final) = (PyDict::new(py), vec![true; tasks.len()]);
    for (place, &task) in tasks.iter().enumerate() {
        places.set_item(keys.get(task), place)?;
        graph.of(task).iter().for_each(|input| is_final[*input as usize] = false);
    }
    Ok((places, (0..tasks.len()).filter(|place| is_final[tasks[*place] as usize]).collect()))
}

#[pyfunction]
pub(crate) fn toposort<'py>(
    graph: &Dict<'py>,
    dependencies: Option<Object<'py>>,
) -> PyResult<Bound<'py, PyList>> {
    let (py, (mut keys, values)) = (graph.py(), Keys::of(graph)?);
    let _off = NoCollector::new(py);
    let graph = match dependencies {
        None => Mentions::new(py, &keys)?.graph(&values)?,
        Some(dependencies) => {
            let mut graph = Graph::default();
            while graph.len() < keys.len() {
                let inputs = dependencies.get_item(keys.get(graph.len() as TaskId))?.try_iter()?;
                graph.push(inputs.map(|key| keys.intern(key?)).collect::<PyResult<Vec<_>>>()?);
            }
            graph
        }
    };
    let sorted = graph.toposort().map_err(|cycle| keys.name(cycle))?;
    PyList::new(py, sorted.into_iter().map(|task| keys.get(task)))
}

/// The part of `graph` that `outputs` need, and the keys that each of its values mentions.
#[pyfunction]
pub(crate) fn cull<'py>(
    graph: &Dict<'py>,
    outputs: Vec<Object<'py>>,
) -> PyResult<(Dict<'py>, Dict<'py>)> {
    let (py, part) = (graph.py(), small_part(graph, &outputs)?);
    let (keys, values) = part.as_ref().map_or_else(|| Keys::of(graph), Keys::sorted)?;
    let _off = NoCollector::new(py);
    // Reading all values in the order in which they lie in memory is quicker than following inputs.
    let (mut mentions, mut inputs) = (Mentions::new(py, &keys)?, Graph::default());
    let mut lists = Vec::with_capacity(values.len());
    for value in &values {
        let found = mentions.of(value)?.iter().map(|mention| mention.task);
        lists.push(PyList::new(py, found.clone().map(|input| keys.get(input)))?);
        inputs.push(found);
    }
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

/// The part of a graph of `GraphNode`s that those of `wanted` that it holds need.
///
/// Dask asks this of each layer with all the keys that are wanted of any, and of one large graph for
/// each of its keys. So the time must follow the smaller of the two.
#[pyfunction]
pub(crate) fn cull_nodes<'py>(
    graph: &Dict<'py>,
    wanted: &Bound<'py, PySet>,
) -> PyResult<Dict<'py>> {
    let mut keys = Vec::new();
    if wanted.len() < graph.len() {
        keys.extend(wanted);
    } else {
        for key in graph.keys() {
            keys.extend(wanted.contains(&key)?.then_some(key));
        }
    }
    if keys.len() == graph.len() { graph.copy() } else { reach(graph, keys, usize::MAX) }
}
