//! Converts the arguments and the results of `fuse` and `fuse_nodes`.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PySet, PyString, PyTuple};
use redpoll_graph::{FuseLimits, Fusion, Graph, MentionFinder, Sequence, TaskId, fused_name};

use super::classes::DaskClasses;
use super::gc::GcPause;
use super::keys::{BoundDict, Keys, Object};
use super::reader::{ObjectReader, dependencies};

/// Fuses old-style tasks, and gives each remaining one's inputs. `rename` is a bool or a function.
#[pyfunction]
pub(crate) fn fuse<'py>(
    graph: &BoundDict<'py>,
    kept: Vec<Object<'py>>,
    limits: [f64; 4],
    rename: &Object<'py>,
) -> PyResult<(BoundDict<'py>, BoundDict<'py>)> {
    let (py, (keys, values)) = (graph.py(), Keys::of(graph)?);
    let _pause = GcPause::new(py);
    let (reader, kept) = (ObjectReader::new(py, &keys)?, keys.mask(&kept)?);
    let (inputs, movable) = MentionFinder::new(&reader).graph_and_movable(&values, &kept)?;
    let [ave_width, max_width, max_height, max_depth_new_edges] = limits;
    let limits = FuseLimits { ave_width, max_width, max_height, max_depth_new_edges };
    let fusion = Fusion::new(inputs, &movable, limits).map_err(|cycle| keys.cycle_error(cycle))?;
    let input_keys =
        |members: &[TaskId]| PySet::new(py, fusion.inputs(members).map(|id| keys.get(id)));

    // Where all keys stay, a copy saves growing a dict again and again.
    let is_unchanged = fusion.changes_nothing();
    let start = || if is_unchanged { graph.copy() } else { Ok(PyDict::new(py)) };
    let (fused, listed) = (start()?, start()?);
    for task in fusion.remaining() {
        let key = keys.get(task);
        if !fusion.has_members(task) {
            if !is_unchanged {
                fused.set_item(key, &values[task as usize])?;
            }
            listed.set_item(key, input_keys(&[task])?)?;
            continue;
        }
        let mut members = Vec::new();
        let value = fusion.inline(&reader, &values, task, &mut members, |sequence, parts| {
            Ok(match sequence {
                Sequence::Call => PyTuple::new(py, parts)?.into_any(),
                Sequence::List => PyList::new(py, parts)?.into_any(),
            })
        })?;
        match renamed(&keys, &members, rename)? {
            Some(new) if !graph.contains(&new)? && !fused.contains(&new)? => {
                fused.set_item(&new, value)?;
                listed.set_item(&new, input_keys(&members)?)?;
                fused.set_item(key, &new)?;
                listed.set_item(key, PySet::new(py, [new])?)?;
            }
            _ => {
                fused.set_item(key, value)?;
                listed.set_item(key, input_keys(&members)?)?;
            }
        }
    }
    Ok((fused, listed))
}

/// Fuses the chains in a graph of `GraphNode`s. `join(nodes, key)` makes one node of several, and
/// `alias(key, target)` one that stands for another.
#[pyfunction]
pub(crate) fn fuse_nodes<'py>(
    graph: &BoundDict<'py>,
    kept: Vec<Object<'py>>,
    join: &Object<'py>,
    alias: &Object<'py>,
) -> PyResult<BoundDict<'py>> {
    let (py, (mut keys, values)) = (graph.py(), Keys::of(graph)?);
    let _pause = GcPause::new(py);
    let (dask, mut inputs, mut blocked) = (DaskClasses::get(py)?, Graph::default(), Vec::new());
    for value in &values {
        let ids = dependencies(dask, value)?.map(|key| keys.intern(key?));
        inputs.push(ids.collect::<PyResult<Vec<_>>>()?);
        blocked.push(value.getattr(intern!(py, "block_fusion"))?.is_truthy()?);
    }

    let fused = PyDict::new(py);
    for chain in inputs.fusable_chains(&keys.mask(&kept)?, blocked) {
        let key = keys.get(chain[chain.len() - 1]);
        if let [task] = chain[..] {
            fused.set_item(key, &values[task as usize])?;
            continue;
        }
        let nodes: Vec<_> = chain.iter().map(|task| &values[*task as usize]).collect();
        match fused_key(&keys, &chain)? {
            Some(new) if keys.find(&new)?.is_none() && !fused.contains(&new)? => {
                fused.set_item(&new, join.call1((nodes, &new))?)?;
                fused.set_item(key, alias.call1((key, new))?)?;
            }
            _ => fused.set_item(key, join.call1((nodes, key))?)?,
        }
    }
    Ok(fused)
}

/// The new key, if `rename` wants one, for a task that is made of `members`.
fn renamed<'py>(
    keys: &Keys<'py>,
    members: &[TaskId],
    rename: &Object<'py>,
) -> PyResult<Option<Object<'py>>> {
    if rename.is_callable() {
        let members: Vec<_> = members.iter().map(|member| keys.get(*member)).collect();
        Ok(Some(rename.call1((members,))?).filter(|key| !key.is_none()))
    } else if rename.is_truthy()? {
        fused_key(keys, members)
    } else {
        Ok(None)
    }
}

/// The key of the last of `members`, with the [`fused_name`] as its name. `None` if it has no name.
fn fused_key<'py>(keys: &Keys<'py>, members: &[TaskId]) -> PyResult<Option<Object<'py>>> {
    let Some((last, others)) = members.split_last() else { return Ok(None) };
    let last = keys.get(*last);
    let Some(name) = name_of(last) else { return Ok(None) };
    let Ok(name) = name.to_str() else { return Ok(None) };
    let others: Vec<_> = others.iter().map(|other| name_of(keys.get(*other))).collect();
    let others = others.iter().map(|name| name.as_ref().and_then(|name| name.to_str().ok()));
    let name = fused_name(others.map(Option::unwrap_or_default), name);
    let name = PyString::new(last.py(), &name).into_any();
    let Ok(parts) = last.cast_exact::<PyTuple>() else { return Ok(Some(name)) };
    let parts: Vec<_> = [name].into_iter().chain(parts.iter().skip(1)).collect();
    Ok(Some(PyTuple::new(last.py(), parts)?.into_any()))
}

/// The string that `key` is, or that it starts with if it is a tuple.
fn name_of<'py>(key: &Object<'py>) -> Option<Bound<'py, PyString>> {
    let first = key.cast_exact::<PyTuple>().ok().and_then(|parts| parts.iter().next());
    first.unwrap_or_else(|| key.clone()).cast_into().ok()
}
