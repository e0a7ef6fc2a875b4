//! A model as one value, as calls, snapshots and ledgers hold it.

use std::collections::BTreeMap;

use redpoll_sys::{Error, Result};

use crate::{Container, Model, Value, tree};

/// The most by which ties may multiply the bytes of a short record, since a hook gets a copy for
/// each name.
const MAX_REPEATS: usize = 64;

#[doc(hidden)]
impl Model {
    /// All of the model as a value, for formats that give it back as it was. The first release can
    /// read a flat model's record, and ignores its `tree` and `ties`.
    pub fn to_record(&self) -> Value {
        self.record_with(&self.ties(), false)
    }

    /// As [`Model::to_record`], with the bytes of tied tensors only once. The first release would
    /// misread this record.
    pub fn to_short_record(&self) -> Value {
        let ties = self.ties();
        let repeated: usize = ties.keys().map(|index| self.data[*index].len()).sum();
        let bytes = self.layout.bytes();
        self.record_with(&ties, bytes / MAX_REPEATS <= bytes - repeated)
    }

    /// The record that notes `ties`. If `is_short`, the later tensor of each tie is left empty.
    fn record_with(&self, ties: &BTreeMap<usize, usize>, is_short: bool) -> Value {
        let metadata = self.metadata.iter().map(|(key, text)| (key.as_str(), text.as_str().into()));
        let mut tensors = self.to_value();
        if is_short && !ties.is_empty() {
            let places = tensors.tensors_mut().enumerate().filter(|(at, _)| ties.contains_key(at));
            places.for_each(|(_, tensor)| *tensor = tree::placeholder());
        }
        let always = [
            ("tensors", tensors),
            ("ordered", (self.layout.container == Container::OrderedDict).into()),
            ("metadata", Value::dict(metadata)),
        ];
        let tree = self.layout.tree().filter(|_| !self.layout.is_nested());
        let name = |index: &usize| self.layout.name(*index);
        let names = ties.iter().map(|(later, first)| (name(later), name(first).into()));
        let ties = (!ties.is_empty()).then(|| ("ties", Value::dict(names)));
        Value::dict(always.into_iter().chain(tree.map(|it| ("tree", it.clone()))).chain(ties))
    }

    /// The inverse of [`Model::to_record`] and [`Model::to_short_record`].
    pub fn from_record(mut record: Value) -> Result<Self> {
        let mut model = Self::of_value(record.take("tensors")?);
        if record.take("ordered")? {
            model = model.in_container(Container::OrderedDict);
        }
        if let Some(tree) = record.take::<Option<Value>>("tree")? {
            model = model.in_tree(tree)?;
        }
        let ties = record.take::<Option<BTreeMap<String, String>>>("ties")?.unwrap_or_default();
        let sent = model.layout.bytes();
        for (later, first) in &ties {
            let index = model.layout.specs.get_index_of(later);
            if let Some((index, first)) = index.zip(model.get(first))
                && model.data[index].is_empty()
            {
                (model.layout_mut().specs[index], model.data[index]) = first.into_parts();
            }
        }
        if model.data.iter().fold(0, |sum, it| it.len().saturating_add(sum)) / MAX_REPEATS > sent {
            return Err(Error::invalid(format!(
                "the model's ties make it over {MAX_REPEATS} times as large"
            )));
        }
        Ok(model.with_tied_names(&ties).with_metadata(record.take("metadata")?))
    }
}
