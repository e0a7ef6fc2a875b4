//! Tensors that share their elements, as a language model's embedding and its head do.
//!
//! A tie is only noted. Each name keeps a tensor of its own, and whoever relies on the tie first checks
//! that the two still have the same bytes.

use std::collections::{BTreeMap, HashMap};

use crate::{Home, Layout, Model, Value};

impl Layout {
    /// The indices of the other tensors that are noted as tied with the one at `index`.
    pub(crate) fn tied_with(&self, index: usize) -> impl Iterator<Item = usize> {
        let first = self.ties.get(&index).copied().unwrap_or(index);
        let later = self.ties.iter().filter(move |(_, it)| **it == first).map(|(later, _)| *later);
        [first].into_iter().chain(later).filter(move |other| *other != index)
    }

    /// For each tensor that is noted as tied with an earlier one, the name of the first.
    #[doc(hidden)]
    pub fn tied_names(&self) -> BTreeMap<String, String> {
        let names = |(later, first): (&usize, &usize)| (self.name(*later), self.name(*first));
        self.ties.iter().map(names).map(|(later, first)| (later.into(), first.into())).collect()
    }
}

#[doc(hidden)]
impl Model {
    /// The model with a tie noted between any PyTorch tensors that lie in the same memory.
    pub fn with_ties_in_memory(mut self) -> Self {
        let (mut seen, mut ties) = (HashMap::new(), BTreeMap::new());
        for (index, ((_, spec), data)) in self.layout().iter().zip(self.data()).enumerate() {
            if let (Home::Torch(_), Some(bytes @ [_, ..])) = (spec.home(), data.in_memory()) {
                let first =
                    *seen.entry((bytes.as_ptr(), spec.dtype(), spec.shape())).or_insert(index);
                ties.extend((first != index).then_some((index, first)));
            }
        }
        if !ties.is_empty() {
            self.layout_mut().ties = ties;
        }
        self
    }

    /// The model with the ties in `names`, as [`Layout::tied_names`] gives them. Ties that don't
    /// fit its tensors are ignored.
    pub fn with_tied_names(mut self, names: &BTreeMap<String, String>) -> Self {
        let specs = &self.layout().specs;
        let ties = names.iter().filter_map(|(later, first)| {
            let indices = [specs.get_index_of(later)?, specs.get_index_of(first)?];
            let fits = specs[later].difference_from(&specs[first]).is_none();
            (fits && !names.contains_key(first)).then_some((indices[0], indices[1]))
        });
        let ties: BTreeMap<_, _> = ties.collect();
        if !ties.is_empty() {
            self.layout_mut().ties = ties;
        }
        self
    }

    /// The ties that hold now: the index of a tensor, and that of the first with the same bytes.
    pub fn ties(&self) -> BTreeMap<usize, usize> {
        let ties = self.layout().ties.iter().map(|(later, first)| (*later, *first));
        ties.filter(|(later, first)| self.data()[*later] == self.data()[*first]).collect()
    }

    /// The model without the ties that no longer hold, and in which tied tensors share their bytes, so
    /// that [`Model::ties`] need not read them.
    pub fn sharing_ties(mut self) -> Self {
        if self.layout().ties.is_empty() {
            return self;
        }
        let ties = self.ties();
        ties.iter().for_each(|(later, first)| self.data[*later] = self.data[*first].clone());
        if ties != self.layout().ties {
            self.layout_mut().ties = ties;
        }
        self
    }

    /// The value of an update for a coordinator whose model has the ties `known`. It leaves out each tensor
    /// that the coordinator can take from another, since the coordinator pairs an update's tensors
    /// by their names alone.
    pub fn to_value_without(&self, known: &BTreeMap<String, String>) -> Value {
        let is_repeated = |name: &str| {
            let first = known.get(name).and_then(|first| self.get(first));
            first.is_some_and(|first| Some(first) == self.get(name))
        };
        let kept: Vec<_> = match known.is_empty() {
            true => return self.to_value(),
            false => self.iter().filter(|(name, _)| !is_repeated(name)).collect(),
        };
        let tensors = kept.into_iter().map(|(name, tensor)| (name.to_owned(), tensor.into()));
        Value::dict(tensors.chain(self.layout().constants().iter().cloned()))
    }
}
