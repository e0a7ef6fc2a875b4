//! Notices a state dict whose modules would misread a model that lacks its `_metadata`.

use redpoll_sys::text;

use crate::{Dict, Layout, Typed, Value};

const NORM_TENSORS: [&str; 5] =
    ["weight", "bias", "running_mean", "running_var", "num_batches_tracked"];

#[doc(hidden)]
impl Layout {
    /// Whether the model is a state dict with `_metadata`.
    pub fn has_module_versions(&self) -> bool {
        self.module_metadata().is_some()
    }

    /// The warning for an update of this layout, if the model that it was trained from had no `_metadata`.
    pub fn warning_of_lost_versions(&self) -> Option<String> {
        self.module_metadata()?.iter().find_map(|(module, entries)| {
            let Value::Dict(entries) = entries else { return None };
            let version = entries.get("version")?.as_f64().filter(|version| *version > 1.0)?;
            let module = Some(module.to_string()).filter(|module| !self.is_a_norm(module))?;
            let module = if module.is_empty() { "the network".into() } else { text::line(&module) };
            Some(format!(
                "{module} is of version {version}, but the run's model has no _metadata, so load_state_dict takes it for version 1 and may convert its weights. Start from a state_dict() or a .pt file, which keep it"
            ))
        })
    }

    fn module_metadata(&self) -> Option<&Dict> {
        match Typed::of(self.tree()?)? {
            Typed::OrderedDict { metadata: Value::Dict(modules), .. } => Some(modules),
            _ => None,
        }
    }

    /// PyTorch's batch and instance norms are of version 2, but load correctly when taken for
    /// version 1.
    fn is_a_norm(&self, module: &str) -> bool {
        let prefix = if module.is_empty() { String::new() } else { format!("{module}.") };
        let mut own =
            self.iter().filter_map(|(name, spec)| Some((name.strip_prefix(&prefix)?, spec)));
        own.all(|(name, spec)| NORM_TENSORS.contains(&name) && spec.shape().len() <= 1)
    }
}
