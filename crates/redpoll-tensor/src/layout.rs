//! A model's names, dtypes and shapes, and the form that holds its tensors.

use std::collections::BTreeMap;

use indexmap::IndexMap;

use crate::tree::Tree;
use crate::{Container, Spec, Tensor, Value};

/// A model's names, dtypes and shapes, in order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layout {
    pub(crate) container: Container,
    pub(crate) specs: IndexMap<String, Spec>,
    /// The model's containers and other leaves, if `container` alone can't restore its form.
    pub(crate) tree: Option<Tree>,
    /// Maps the index of a tensor that is tied with an earlier one to the index of the first.
    pub(crate) ties: BTreeMap<usize, usize>,
}

impl Layout {
    /// Each tensor's name and spec.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &Spec)> {
        self.specs.iter().map(|(name, spec)| (name.as_str(), spec))
    }

    /// The bytes that the tensors take together.
    pub fn bytes(&self) -> usize {
        self.specs.values().map(Spec::bytes).sum()
    }

    #[doc(hidden)]
    pub fn container(&self) -> Container {
        self.container
    }

    /// Whether the two are equal, and have their tensors in the same order.
    #[doc(hidden)]
    pub fn is_identical_to(&self, other: &Self) -> bool {
        let are_trees_identical = match (self.tree(), other.tree()) {
            (Some(own), Some(other)) => own.is_identical(other),
            (own, other) => own.or(other).is_none(),
        };
        (self.container, &self.ties) == (other.container, &other.ties)
            && self.specs.iter().eq(&other.specs)
            && are_trees_identical
    }

    /// Whether the model is more than one container of tensors.
    #[doc(hidden)]
    pub fn is_nested(&self) -> bool {
        self.tree.as_ref().is_some_and(|tree| tree.is_nested)
    }

    /// The model's value with empty tensors, if the container alone can't restore its form.
    #[doc(hidden)]
    pub fn tree(&self) -> Option<&Value> {
        self.tree.as_ref().map(|tree| &tree.value)
    }

    /// The leaves that are not tensors, by their names.
    #[doc(hidden)]
    pub fn constants(&self) -> &[(String, Value)] {
        self.tree.as_ref().map_or(&[], |tree| &tree.constants)
    }

    /// `tensors`, which are of this layout, in its container.
    pub(crate) fn flat_value(&self, tensors: impl Iterator<Item = Tensor>) -> Value {
        let mut tensors = tensors.map(Value::Tensor);
        match self.container {
            Container::Dict | Container::OrderedDict => {
                Value::dict(self.specs.keys().map(String::as_str).zip(tensors))
            }
            Container::List => Value::List(tensors.collect()),
            Container::Tuple => Value::Tuple(tensors.collect()),
            Container::Single => tensors.next().unwrap_or_default(),
        }
    }

    /// Whether a tensor is called `name`.
    #[doc(hidden)]
    pub fn has(&self, name: &str) -> bool {
        self.specs.contains_key(name)
    }

    /// The name of the tensor at `index`.
    #[doc(hidden)]
    pub fn name(&self, index: usize) -> &str {
        self.specs.get_index(index).map_or("", |(name, _)| name)
    }
}
