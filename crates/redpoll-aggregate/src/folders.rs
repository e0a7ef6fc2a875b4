//! Holds a round's Hugging Face folders against each other, since the reference may lack a setting.

use redpoll_tensor::Model;

use crate::{BadUpdate, Label, Result};

/// Each set of settings that has been seen, with the first update that had it.
#[derive(Default)]
pub(crate) struct SeenFolders(Vec<(Label, Model)>);

impl SeenFolders {
    /// Fails if the weights of `model` mean something else than those of an earlier folder.
    pub(crate) fn check(&self, label: &Label, model: &Model) -> Result<()> {
        self.0.iter().try_for_each(|(other, seen)| match seen.obstacle_to_a_mean(model, &[]) {
            Some((_, cause)) => Err(BadUpdate::new(label, cause).beside(label, other).into()),
            None => Ok(()),
        })
    }

    pub(crate) fn add(&mut self, label: &Label, model: &Model) {
        let new = model.new_settings(self.0.iter().map(|(_, seen)| seen));
        self.0.extend(new.map(|settings| (label.clone(), settings)));
    }
}
