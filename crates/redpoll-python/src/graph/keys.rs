//! Converts between a graph's Python keys and the numbers of its tasks.

use pyo3::exceptions::{PyKeyError, PyRuntimeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyString, PyTuple};
use redpoll_graph::{Cycle, KeyHash, KeySorter, KeyTable, TaskId, TaskKind};

pub(super) type Object<'py> = Bound<'py, PyAny>;
pub(super) type BoundDict<'py> = Bound<'py, PyDict>;

pub(super) struct Keys<'py> {
    table: KeyTable<Object<'py>>,
    /// Whether [`has_key_type`] is false of some key.
    pub(super) has_other_types: bool,
    /// The kind of each task. It is empty unless the keys were sorted.
    pub(super) kinds: Vec<TaskKind>,
}

/// Whether `object` is of a type that Dask reads as a reference, if there is a task under that key.
pub(super) fn has_key_type(object: &Object<'_>) -> bool {
    object.is_instance_of::<PyTuple>()
        || object.is_instance_of::<PyString>()
        || object.is_instance_of::<PyInt>()
        || object.is_instance_of::<PyFloat>()
}

fn hash_of(key: &Object<'_>) -> PyResult<KeyHash> {
    key.hash().map(|hash| KeyHash::new(hash as u64))
}

impl<'py> Keys<'py> {
    /// Numbers the keys of `graph` in the dict's order, and returns its values in that order too.
    pub(super) fn of(graph: &BoundDict<'py>) -> PyResult<(Self, Vec<Object<'py>>)> {
        let (keys, values) = graph.iter().unzip();
        Ok((Self::new(keys)?, values))
    }

    /// As [`Keys::of`], but sorted by key. The order of a dict that was filled from a set changes
    /// with the hash seed.
    pub(super) fn sorted(graph: &BoundDict<'py>) -> PyResult<(Self, Vec<Object<'py>>)> {
        let (entries, mut sorter) = (graph.iter().collect::<Vec<_>>(), KeySorter::default());
        for (key, _) in &entries {
            write_key(key, &mut sorter);
            sorter.end_key();
        }
        let (entries, kinds) = sorter.sort(entries);
        let (keys, values) = entries.unzip();
        Ok((Self { kinds, ..Self::new(keys)? }, values))
    }

    /// `keys` are distinct.
    pub(super) fn new(keys: Vec<Object<'py>>) -> PyResult<Self> {
        let mut has_other_types = false;
        let table = KeyTable::new(keys, |key| {
            has_other_types |= !has_key_type(key);
            hash_of(key)
        })?;
        Ok(Self { table, has_other_types, kinds: Vec::new() })
    }

    /// The number of `key`, which is the next free one if the key is new.
    pub(super) fn intern(&mut self, key: Object<'py>) -> PyResult<TaskId> {
        if let Some(id) = self.find(&key)? {
            return Ok(id);
        }
        self.has_other_types |= !has_key_type(&key);
        hash_of(&key).map(|hash| self.table.push(key, hash))
    }

    /// The number of `key`. An object that can't be hashed has none.
    pub(super) fn find(&self, key: &Object<'py>) -> PyResult<Option<TaskId>> {
        match hash_of(key) {
            Err(error) if error.is_instance_of::<PyTypeError>(key.py()) => Ok(None),
            hash => self.table.find(hash?, |other| Ok(other.is(key) || other.eq(key)?)),
        }
    }

    /// The numbers of `keys`, or a `KeyError`.
    pub(super) fn require(&self, keys: &[Object<'py>]) -> PyResult<Vec<TaskId>> {
        keys.iter().map(|key| self.find(key)?.ok_or_else(|| key_error(key))).collect()
    }

    /// For each task, whether its key is among `keys`.
    pub(super) fn mask(&self, keys: &[Object<'py>]) -> PyResult<Vec<bool>> {
        let mut mask = vec![false; self.len()];
        for key in keys {
            self.find(key)?.into_iter().for_each(|id| mask[id as usize] = true);
        }
        Ok(mask)
    }

    #[inline]
    pub(super) fn get(&self, id: TaskId) -> &Object<'py> {
        &self.table.keys()[id as usize]
    }

    pub(super) fn len(&self) -> usize {
        self.table.keys().len()
    }

    pub(super) fn cycle_error(&self, cycle: Cycle) -> PyErr {
        let cycle = cycle.describe(|task| self.get(task).to_string());
        PyRuntimeError::new_err(format!("Cycle detected in the graph: {cycle}"))
    }
}

pub(super) fn key_error(key: &Object<'_>) -> PyErr {
    PyKeyError::new_err((key.clone().unbind(),))
}

fn write_key(key: &Object<'_>, sorter: &mut KeySorter) {
    if let Ok(text) = key.cast::<PyString>() {
        sorter.text(&text.to_string_lossy());
    } else if let Ok(items) = key.cast::<PyTuple>() {
        sorter.tuple(|sorter| items.iter_borrowed().for_each(|item| write_key(&item, sorter)));
    } else if let Ok(number) = key.extract() {
        sorter.integer(number);
    } else if let Ok(number) = key.extract() {
        sorter.float(number);
    } else {
        sorter.other();
    }
}
