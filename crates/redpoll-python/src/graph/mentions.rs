//! The keys that a graph's value mentions.
//!
//! Dask has two readings of an old-style task: its schedulers look into tuples and sets, and its
//! graph algorithms into dicts. A mention is a key under either, so no answer changes by culling.

use pyo3::prelude::*;
use redpoll_graph::{Graph, TaskId};

use super::form::{Form, Reader, Walk, dependencies};
use super::keys::{Keys, Object, may_be_key};

#[derive(Clone, Copy)]
pub(super) struct Mention {
    pub(super) task: TaskId,
    /// Whether the task's own value could stand in its place, under both readings.
    pub(super) is_replaceable: bool,
}

pub(super) struct Mentions<'a, 'py> {
    reader: Reader<'a, 'py>,
    walk: Walk<(Object<'py>, bool)>,
    found: Vec<Mention>,
}

impl<'a, 'py> Mentions<'a, 'py> {
    pub(super) fn new(py: Python<'py>, keys: &'a Keys<'py>) -> PyResult<Self> {
        Ok(Self { reader: Reader::new(py, keys)?, walk: Walk::new(), found: Vec::new() })
    }

    /// The graph of all `values`.
    pub(super) fn graph(mut self, values: &[Object<'py>]) -> PyResult<Graph> {
        let mut graph = Graph::default();
        for value in values {
            graph.push(self.of(value)?.iter().map(|mention| mention.task));
        }
        Ok(graph)
    }

    /// From left to right, with repeats. Keys that are not in the graph are left out.
    pub(super) fn of(&mut self, value: &Object<'py>) -> PyResult<&[Mention]> {
        let Self { reader, walk, found } = self;
        let find = |key: &Object<'py>| -> PyResult<_> {
            Ok(reader.keys.find(key)?.map(|task| Mention { task, is_replaceable: false }))
        };
        found.clear();
        walk.then((value.clone(), true));
        while let Some((object, is_replaceable)) = walk.next(value.py())? {
            let (alike, fixed) = (|part| (part, is_replaceable), |part| (part, false));
            match reader.form(&object)? {
                Form::Key(task) => found.push(Mention { task, is_replaceable }),
                Form::Call(call) => walk.enter(&object, call.iter().skip(1).map(alike))?,
                Form::List(list) => walk.enter(&object, list.iter().map(alike))?,
                Form::Dict(dict) => walk.enter(&object, dict.values().iter().map(fixed))?,
                Form::Reference(key) => found.extend(find(&key)?),
                Form::Node(_) => {
                    let start = found.len();
                    for key in dependencies(&object)? {
                        found.extend(find(&key?)?);
                    }
                    found[start..].sort_unstable_by_key(|mention| mention.task);
                }
                form @ (Form::Container | Form::Literal) => {
                    if reader.keys.has_odd_ones && !may_be_key(&object) {
                        found.extend(find(&object)?);
                    }
                    if let Form::Container = form {
                        let parts = object.try_iter()?.collect::<PyResult<Vec<_>>>()?;
                        walk.enter(&object, parts.into_iter().map(fixed))?;
                    }
                }
            }
        }
        Ok(found)
    }
}
