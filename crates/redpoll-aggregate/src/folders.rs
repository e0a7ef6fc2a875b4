//! Compares a round's Hugging Face folders with each other, since the reference may lack a setting.

use std::sync::Arc;

use redpoll_tensor::Model;
use redpoll_tensor::checkpoint::FolderSettings;

use crate::{BadUpdate, Label, Result};

/// Each set of settings in the round, with the updates that have it.
#[derive(Default)]
pub(crate) struct SeenFolders(Vec<(Vec<Label>, Arc<FolderSettings>)>);

impl SeenFolders {
    /// Fails if the weights of `model` mean something other than the weights in another update's
    /// folder.
    pub(crate) fn check(&self, label: &Label, model: &Model) -> Result<()> {
        let Some(settings) = model.folder_settings() else { return Ok(()) };
        self.0.iter().try_for_each(|(labels, seen)| {
            match labels.iter().find(|other| *other != label).zip(settings.difference_from(seen)) {
                Some((other, cause)) => {
                    Err(BadUpdate::new(label, cause).beside(label, other).into())
                }
                None => Ok(()),
            }
        })
    }

    /// Forgets the update of `label`, which is being replaced.
    pub(crate) fn remove(&mut self, label: &Label) {
        self.0.iter_mut().for_each(|(labels, _)| labels.retain(|other| other != label));
    }

    pub(crate) fn add(&mut self, label: &Label, model: &Model) {
        let Some(settings) = model.folder_settings() else { return };
        match self.0.iter_mut().find(|(_, seen)| seen == settings) {
            Some((labels, _)) => labels.push(label.clone()),
            None => self.0.push((vec![label.clone()], settings.clone())),
        }
    }
}
