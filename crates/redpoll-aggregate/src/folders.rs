//! Compares a round's Hugging Face folders with each other, since the reference may lack a setting.

use std::sync::Arc;

use redpoll_tensor::Model;
use redpoll_tensor::checkpoint::FolderSettings;

use crate::{BadUpdate, Label, Result};

/// Each set of settings that has been seen, with the first update that had it.
#[derive(Default)]
pub(crate) struct SeenFolders(Vec<(Label, Arc<FolderSettings>)>);

impl SeenFolders {
    /// Fails if the weights of `model` mean something else than those of an earlier folder.
    pub(crate) fn check(&self, label: &Label, model: &Model) -> Result<()> {
        let Some(settings) = model.folder_settings() else { return Ok(()) };
        self.0.iter().try_for_each(|(other, seen)| match settings.difference_from(seen) {
            Some(cause) => Err(BadUpdate::new(label, cause).beside(label, other).into()),
            None => Ok(()),
        })
    }

    pub(crate) fn add(&mut self, label: &Label, model: &Model) {
        let Some(settings) = model.folder_settings() else { return };
        if self.0.iter().all(|(_, seen)| seen != settings) {
            self.0.push((label.clone(), settings.clone()));
        }
    }
}
