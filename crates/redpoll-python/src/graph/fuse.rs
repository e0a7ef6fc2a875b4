//! Rewrites a graph so that tasks which are to be merged are one.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PySet, PyString, PyTuple};
use redpoll_graph::{FuseLimits, Graph, TaskId, fused_name};

use super::NoCollector;
use super::form::{Form, Reader, Walk, dependencies};
use super::keys::{Keys, Object, may_be_key};
use super::mentions::Mentions;

type Dict<'py> = Bound<'py, PyDict>;

/// Fuses old-style tasks, and gives each remaining one's inputs. `rename` is a bool or a function.
#[pyfunction]
pub(crate) fn fuse<'py>(
    graph: &Dict<'py>,
    kept: Vec<Object<'py>>,
    limits: [f64; 4],
    rename: &Object<'py>,
) -> PyResult<(Dict<'py>, Dict<'py>)> {
    let (py, (keys, values)) = (graph.py(), Keys::of(graph)?);
    let _off = NoCollector::new(py);
    let (inputs, movable) = movable(py, &keys, &values, &kept)?;
    let [ave_width, max_width, max_height, max_depth_new_edges] = limits;
    let limits = FuseLimits { ave_width, max_width, max_height, max_depth_new_edges };
    let merged = inputs.fuse(&movable, limits).map_err(|cycle| keys.name(cycle))?;
    let is_merged = |task: &TaskId| merged[*task as usize];

    // Where all keys stay, a copy saves growing a dict again and again.
    let is_unchanged = !merged.contains(&true);
    let start = || if is_unchanged { graph.copy() } else { Ok(PyDict::new(py)) };
    let (fused, listed) = (start()?, start()?);
    let mut merger = Merger { reader: Reader::new(py, &keys)?, values: &values, merged: &merged };
    for task in inputs.ids().filter(|task| !is_merged(task)) {
        let (key, mut value) = (keys.get(task), values[task as usize].clone());
        let (mut members, mut alias) = (Vec::new(), None);
        if inputs.of(task).iter().any(is_merged) {
            value = merger.merge(task, &mut members)?;
            let members = members.iter().chain([&task]).map(|member| keys.get(*member));
            alias = new_key(members.collect(), rename)?;
        }
        let outside = members.iter().chain([&task]).flat_map(|member| inputs.of(*member));
        let outside = PySet::new(py, outside.filter(|id| !is_merged(id)).map(|id| keys.get(*id)))?;
        match alias {
            Some(alias) if !graph.contains(&alias)? && !fused.contains(&alias)? => {
                fused.set_item(&alias, value)?;
                listed.set_item(&alias, outside)?;
                fused.set_item(key, &alias)?;
                listed.set_item(key, PySet::new(py, [alias])?)?;
            }
            _ if is_unchanged => listed.set_item(key, outside)?,
            _ => {
                fused.set_item(key, value)?;
                listed.set_item(key, outside)?;
            }
        }
    }
    Ok((fused, listed))
}

/// The graph, and for each task whether its value could replace its one mention.
fn movable<'py>(
    py: Python<'py>,
    keys: &Keys<'py>,
    values: &[Object<'py>],
    kept: &[Object<'py>],
) -> PyResult<(Graph, Vec<bool>)> {
    let (mut graph, mut mentions) = (Graph::default(), Mentions::new(py, keys)?);
    let mut counts = vec![0_u8; values.len()];
    for value in values {
        let found = mentions.of(value)?;
        for mention in found {
            let count = &mut counts[mention.task as usize];
            *count = count.saturating_add(if mention.is_replaceable { 1 } else { 2 });
        }
        graph.push(found.iter().map(|mention| mention.task));
    }
    // Arrays and the like stay under their keys, so that nothing copies them along with a task.
    let tasks = values.iter().zip(counts).zip(keys.mark(kept)?);
    let movable = tasks.map(|((value, count), kept)| count == 1 && !kept && may_be_key(value));
    Ok((graph, movable.collect()))
}

struct Merger<'a, 'py> {
    reader: Reader<'a, 'py>,
    values: &'a [Object<'py>],
    merged: &'a [bool],
}

enum Item<'py> {
    Rewrite(Object<'py>),
    Tuple(usize),
    List(usize),
    Member(TaskId),
}

impl<'py> Merger<'_, 'py> {
    /// The value of `task` with those of its `members` inside, which it lists innermost first.
    fn merge(&mut self, task: TaskId, members: &mut Vec<TaskId>) -> PyResult<Object<'py>> {
        let value = &self.values[task as usize];
        let (py, mut walk, mut done) = (value.py(), Walk::new(), Vec::new());
        walk.then(Item::Rewrite(value.clone()));
        while let Some(item) = walk.next(py)? {
            let mut last = |count: usize| done.split_off(done.len() - count);
            let rewritten = match item {
                Item::Tuple(count) => PyTuple::new(py, last(count))?.into_any(),
                Item::List(count) => PyList::new(py, last(count))?.into_any(),
                Item::Member(member) => {
                    members.push(member);
                    continue;
                }
                Item::Rewrite(object) => {
                    match self.reader.form(&object)? {
                        Form::Key(member) if self.merged[member as usize] => {
                            walk.then(Item::Member(member));
                            walk.then(Item::Rewrite(self.values[member as usize].clone()));
                        }
                        Form::Call(call) => {
                            done.push(call.get_item(0)?);
                            walk.then(Item::Tuple(call.len()));
                            walk.enter(&object, call.iter().skip(1).map(Item::Rewrite))?;
                        }
                        Form::List(list) => {
                            walk.then(Item::List(list.len()));
                            walk.enter(&object, list.iter().map(Item::Rewrite))?;
                        }
                        _ => done.push(object),
                    }
                    continue;
                }
            };
            done.push(rewritten);
        }
        Ok(done.swap_remove(0))
    }
}

/// The key for a task that is made of `members`, the outermost of which is last.
fn new_key<'py>(members: Vec<&Object<'py>>, rename: &Object<'py>) -> PyResult<Option<Object<'py>>> {
    if rename.is_callable() {
        return Ok(Some(rename.call1((members,))?).filter(|key| !key.is_none()));
    }
    let name_of = |key: &Object<'py>| {
        let first = key.cast_exact::<PyTuple>().ok().and_then(|parts| parts.iter().next());
        first.unwrap_or_else(|| key.clone()).cast_into::<PyString>().ok()
    };
    let Some((&last, others)) = members.split_last() else { return Ok(None) };
    let Some(name) = name_of(last).filter(|_| rename.is_truthy().unwrap_or(false)) else {
        return Ok(None);
    };
    let Ok(name) = name.to_str() else { return Ok(None) };
    let others: Vec<_> = others.iter().map(|key| name_of(key)).collect();
    let others = others.iter().map(|name| name.as_ref().and_then(|name| name.to_str().ok()));
    let name = fused_name(others.map(Option::unwrap_or_default), name);
    let name = PyString::new(last.py(), &name).into_any();
    let Ok(parts) = last.cast_exact::<PyTuple>() else { return Ok(Some(name)) };
    let parts: Vec<_> = [name].into_iter().chain(parts.iter().skip(1)).collect();
    Ok(Some(PyTuple::new(last.py(), parts)?.into_any()))
}

/// Fuses the chains in a graph of `GraphNode`s. `join(nodes, key)` makes one node of several, and
/// `alias(key, target)` one that stands for another.
#[pyfunction]
pub(crate) fn fuse_nodes<'py>(
    graph: &Dict<'py>,
    kept: Vec<Object<'py>>,
    join: &Object<'py>,
    alias: &Object<'py>,
) -> PyResult<Dict<'py>> {
    let (py, (mut keys, values)) = (graph.py(), Keys::of(graph)?);
    let _off = NoCollector::new(py);
    let (mut inputs, mut apart) = (Graph::default(), Vec::new());
    for value in &values {
        let ids = dependencies(value)?.map(|key| keys.intern(key?));
        inputs.push(ids.collect::<PyResult<Vec<_>>>()?);
        apart.push(value.getattr(intern!(py, "block_fusion"))?.is_truthy()?);
    }
    // Inputs from outside the graph count as inputs, but join nothing.
    (values.len()..keys.len()).for_each(|_| inputs.push([]));
    apart.resize(keys.len(), true);
    let kept = keys.mark(&kept)?;
    // As in Dask, a task at which chains meet is not the start of another.
    let readers = inputs.reversed();
    for task in inputs.ids().filter(|task| inputs.of(*task).len() > 1) {
        apart[task as usize] |= inputs.of(task).iter().any(|input| readers.of(*input).len() == 1);
    }
    let chains = inputs.chains(|input, reader| {
        !(kept[input as usize] || apart[input as usize] || apart[reader as usize])
    });

    let (fused, yes) = (PyDict::new(py), true.into_pyobject(py)?.to_owned().into_any());
    for chain in chains.iter().filter(|chain| (chain[0] as usize) < values.len()) {
        let key = keys.get(chain[chain.len() - 1]);
        if let [task] = chain[..] {
            fused.set_item(key, &values[task as usize])?;
            continue;
        }
        let nodes: Vec<_> = chain.iter().map(|task| &values[*task as usize]).collect();
        match new_key(chain.iter().map(|task| keys.get(*task)).collect(), &yes)? {
            Some(new) if keys.find(&new)?.is_none() && !fused.contains(&new)? => {
                fused.set_item(&new, join.call1((nodes, &new))?)?;
                fused.set_item(key, alias.call1((key, new))?)?;
            }
            _ => fused.set_item(key, join.call1((nodes, key))?)?,
        }
    }
    Ok(fused)
}
