//! What a safetensors file forgets of a model: its container, and which tensors are PyTorch's.
//!
//! A resumed run takes that from `init`'s model. A round hook may return a model of another form, which
//! the checkpoint then keeps.

use std::collections::BTreeMap;

use redpoll_tensor::{Container, Home, Model};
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
    /// Writing a file may add to the metadata.
    metadata: BTreeMap<String, String>,
}

impl ModelForm {
    pub(crate) fn of(model: &Model) -> Self {
        let own = CONTAINERS.iter().find(|(_, known)| *known == model.layout().container());
        let is_torch = model.layout().iter().map(|(_, spec)| matches!(spec.home(), Home::Torch(_)));
        Self {
            container: own.map_or("dict", |(name, _)| name).into(),
            is_torch: is_torch.collect(),
            metadata: model.metadata().clone(),
        }
    }

    /// The model from a file, in this form.
    pub(crate) fn apply(&self, model: Model) -> Model {
        let container = CONTAINERS.iter().find(|(name, _)| *name == self.container);
        let home = |index: usize, _: &Home| match self.is_torch.get(index) {
            Some(true) => Home::Torch(None),
            _ => Home::NumPy,
        };
        let model = model.in_container(container.map(|(_, it)| *it).unwrap_or_default());
        model.rehomed(home).with_metadata(self.metadata.clone())
    }
}
