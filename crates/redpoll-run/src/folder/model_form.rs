//! What a safetensors file forgets of a model: its container, its `_metadata`, its ties and its tensors' library.
//!
//! A resumed run takes that from `init`'s model. A round hook may return a model of another form, which
//! the checkpoint then keeps.

use std::collections::{BTreeMap, BTreeSet};

use redpoll_sys::Result;
use redpoll_tensor::{Container, Home, Model, Value, record};
use serde::{Deserialize, Serialize};

const CONTAINERS: [(&str, Container); 5] = [
    ("dict", Container::Dict),
    ("ordered dict", Container::OrderedDict),
    ("list", Container::List),
    ("tuple", Container::Tuple),
    ("array", Container::Single),
];

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ModelForm {
    container: String,
    is_torch: Vec<bool>,
    /// The indices of JAX's arrays, and of NumPy's scalars.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    of_jax: BTreeSet<usize>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    scalars: BTreeSet<usize>,
    /// The tree of a flat model. A nested one's is in its file.
    #[serde(with = "record::raw", default, skip_serializing_if = "Option::is_none")]
    tree: Option<Value>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    ties: BTreeMap<String, String>,
    /// Writing a file may add to the metadata.
    metadata: BTreeMap<String, String>,
}

impl ModelForm {
    pub(crate) fn of(model: &Model) -> Self {
        let own = CONTAINERS.iter().find(|(_, known)| *known == model.layout().container());
        let is_torch = model.layout().iter().map(|(_, spec)| matches!(spec.home(), Home::Torch(_)));
        let indices_of = |home: Home| {
            let specs = model.layout().iter().enumerate();
            specs.filter(|(_, (_, spec))| *spec.home() == home).map(|(index, _)| index).collect()
        };
        Self {
            of_jax: indices_of(Home::Jax),
            scalars: indices_of(Home::NumPyScalar),
            tree: model.layout().tree().filter(|_| !model.layout().is_nested()).cloned(),
            ties: model.layout().tied_names(),
            container: own.map_or("dict", |(name, _)| name).into(),
            is_torch: is_torch.collect(),
            metadata: model.metadata().clone(),
        }
    }

    /// The model from a file, in this form.
    pub(crate) fn apply(&self, model: Model) -> Result<Model> {
        let container = CONTAINERS.iter().find(|(name, _)| *name == self.container);
        let home = |index: usize, _: &Home| match self.is_torch.get(index) {
            Some(true) => Home::Torch(None),
            _ if self.of_jax.contains(&index) => Home::Jax,
            _ if self.scalars.contains(&index) => Home::NumPyScalar,
            _ => Home::NumPy,
        };
        let model = model.in_container(container.map(|(_, it)| *it).unwrap_or_default());
        let model = self.tree.iter().try_fold(model, |model, tree| model.in_tree(tree.clone()))?;
        Ok(model.rehomed(home).with_metadata(self.metadata.clone()).with_tied_names(&self.ties))
    }
}
