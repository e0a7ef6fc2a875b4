//! Numbers for a graph's keys.

use hashbrown::HashTable;
use pyo3::exceptions::{PyKeyError, PyRuntimeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFloat, PyInt, PyString, PyTuple};
use redpoll_graph::{Cycle, TaskId, TaskKind};

pub(super) type Object<'py> = Bound<'py, PyAny>;

pub(super) struct Keys<'py> {
    keys: Vec<Object<'py>>,
    /// Each key's hash and number.
    table: HashTable<(u32, TaskId)>,
    /// Whether some key is not of a type that Dask takes for a reference.
    pub(super) has_odd_ones: bool,
    /// The kind of each task of a sorted graph.
    pub(super) kinds: Vec<TaskKind>,
}

/// Whether `object` stands for a task's result, if there is a task under that key.
pub(super) fn may_be_key(object: &Object<'_>) -> bool {
    object.is_instance_of::<PyTuple>()
        || object.is_instance_of::<PyString>()
        || object.is_instance_of::<PyInt>()
        || object.is_instance_of::<PyFloat>()
}

/// Python hashes a small integer as itself, and the table needs all bits to vary.
fn spread(hash: u32) -> u64 {
    u64::from(hash).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

fn hash_of(key: &Object<'_>) -> PyResult<u32> {
    key.hash().map(|hash| (hash as u64 ^ (hash as u64) >> 32) as u32)
}

impl<'py> Keys<'py> {
    /// Numbers the keys of `graph` in its own order, and gives its values in that order too.
    pub(super) fn of(graph: &Bound<'py, PyDict>) -> PyResult<(Self, Vec<Object<'py>>)> {
        let (keys, values) = graph.iter().unzip();
        Ok((Self::new(keys)?, values))
    }

    /// As [`Keys::of`], in the order of the keys themselves. That of a dict which was filled from a
    /// set changes with the hash seed.
    pub(super) fn sorted(graph: &Bound<'py, PyDict>) -> PyResult<(Self, Vec<Object<'py>>)> {
        let entries: Vec<_> = graph.iter().collect();
        let (mut bytes, mut ends) = (Vec::new(), vec![0]);
        for (key, _) in &entries {
            spell(key, 0, &mut bytes);
            ends.push(bytes.len());
        }
        let mut places: Vec<_> = (0..entries.len()).collect();
        let spelling = |place: &usize| &bytes[ends[*place]..ends[place + 1]];
        places.sort_by_key(spelling);
        let kinds = kinds(places.iter().map(spelling));
        let mut entries: Vec<_> = entries.into_iter().map(Some).collect();
        let (keys, values) = places.into_iter().filter_map(|place| entries[place].take()).unzip();
        Ok((Self { kinds, ..Self::new(keys)? }, values))
    }

    /// `keys` are distinct.
    pub(super) fn new(keys: Vec<Object<'py>>) -> PyResult<Self> {
        let (table, has_odd_ones) = (HashTable::with_capacity(keys.len()), false);
        let mut this =
            Self { keys: Vec::with_capacity(keys.len()), table, has_odd_ones, kinds: Vec::new() };
        // With all hashes at hand, the processor can wait for several of the table's lines at once.
        let hashes = keys.iter().map(hash_of).collect::<PyResult<Vec<_>>>()?;
        keys.into_iter().zip(hashes).for_each(|(key, hash)| _ = this.push(key, hash));
        Ok(this)
    }

    fn push(&mut self, key: Object<'py>, hash: u32) -> TaskId {
        let id = self.keys.len() as TaskId;
        self.table.insert_unique(spread(hash), (hash, id), |entry| spread(entry.0));
        self.has_odd_ones |= !may_be_key(&key);
        self.keys.push(key);
        id
    }

    /// The number of `key`, which is the next free one if the key is new.
    pub(super) fn intern(&mut self, key: Object<'py>) -> PyResult<TaskId> {
        match self.find(&key)? {
            Some(id) => Ok(id),
            None => hash_of(&key).map(|hash| self.push(key, hash)),
        }
    }

    /// What can't be hashed is no key.
    pub(super) fn find(&self, key: &Object<'py>) -> PyResult<Option<TaskId>> {
        let hash = match hash_of(key) {
            Err(error) if error.is_instance_of::<PyTypeError>(key.py()) => return Ok(None),
            hash => hash?,
        };
        for &(other, id) in self.table.iter_hash(spread(hash)) {
            if other == hash && (self.get(id).is(key) || self.get(id).eq(key)?) {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }

    /// The numbers of keys that must be there.
    pub(super) fn require(&self, keys: &[Object<'py>]) -> PyResult<Vec<TaskId>> {
        keys.iter().map(|key| self.find(key)?.ok_or_else(|| absent(key))).collect()
    }

    /// For each key, whether it is among `keys`.
    pub(super) fn mark(&self, keys: &[Object<'py>]) -> PyResult<Vec<bool>> {
        let mut marks = vec![false; self.len()];
        for key in keys {
            self.find(key)?.into_iter().for_each(|id| marks[id as usize] = true);
        }
        Ok(marks)
    }

    pub(super) fn get(&self, id: TaskId) -> &Object<'py> {
        &self.keys[id as usize]
    }

    pub(super) fn len(&self) -> usize {
        self.keys.len()
    }

    pub(super) fn name(&self, Cycle(cycle): Cycle) -> PyErr {
        const SHOWN: usize = 100;
        let mut names: Vec<_> =
            cycle.iter().take(SHOWN).map(|id| self.get(*id).to_string()).collect();
        if cycle.len() > SHOWN {
            names.push(format!("... ({} tasks in all)", cycle.len() - 1));
        }
        PyRuntimeError::new_err(format!("Cycle detected in the graph: {}", names.join("->")))
    }
}

pub(super) fn absent(key: &Object<'_>) -> PyErr {
    PyKeyError::new_err((key.clone().unbind(),))
}

/// The kinds of sorted keys, from their spellings. Tuples that start with the same name are a layer, and
/// strings that start with the same word are taken for calls of one function.
fn kinds<'a>(spellings: impl Iterator<Item = &'a [u8]>) -> Vec<TaskKind> {
    let (mut previous, mut number): (&[u8], _) = (&[], 0);
    let kind = |spelling: &'a [u8]| {
        let is_layer = spelling.starts_with(&[TUPLE, TEXT]);
        if !(is_layer && previous.ends_with(&[0]) && spelling.starts_with(previous)) {
            let ends_word = |byte: &u8| matches!(byte, 0 | b'-' | b'0'..=b'9');
            let length = match spelling[0] {
                TEXT => spelling.iter().position(ends_word),
                _ if is_layer => spelling.iter().position(|byte| *byte == 0).map(|end| end + 1),
                _ => None,
            };
            let name = &spelling[..length.unwrap_or(1)];
            number += u32::from(std::mem::replace(&mut previous, name) != name);
        }
        if is_layer { TaskKind::Layer(number) } else { TaskKind::Function(number) }
    };
    spellings.map(kind).collect()
}

/// The first byte of the spelling of a string, and of a tuple. Both end in 0.
const TEXT: u8 = 3;
const TUPLE: u8 = 4;

/// Appends bytes that sort as `key` should. Keys of other types all get the same.
fn spell(key: &Object<'_>, depth: usize, bytes: &mut Vec<u8>) {
    if let Ok(text) = key.cast::<PyString>() {
        bytes.push(TEXT);
        bytes.extend(text.to_string_lossy().as_bytes());
        bytes.push(0);
    } else if let (Ok(parts), ..16) = (key.cast::<PyTuple>(), depth) {
        bytes.push(TUPLE);
        parts.iter_borrowed().for_each(|part| spell(&part, depth + 1, bytes));
        bytes.push(0);
    } else if let Ok(number) = key.extract::<i64>() {
        bytes.push(1);
        bytes.extend((number as u64 ^ 1 << 63).to_be_bytes());
    } else if let Ok(number) = key.extract::<f64>() {
        bytes.push(2);
        bytes.extend(number.to_be_bytes());
    } else {
        bytes.push(5);
    }
}
