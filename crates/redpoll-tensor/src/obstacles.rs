//! Says why the mean of two models would be meaningless, although their tensors pair.

use std::sync::Arc;

use crate::checkpoint::FolderSettings;
use crate::{Data, Model, quantised};

#[doc(hidden)]
impl Model {
    /// Why the mean of this model and an `update`, whose tensors are paired as `data`, would be
    /// meaningless, and the tensor that shows it.
    pub fn obstacle_to_a_mean(
        &self,
        update: &Self,
        data: &[Data],
    ) -> Option<(Option<&str>, String)> {
        let both = self.settings.as_ref().zip(update.settings.as_ref());
        if let Some(cause) = both.and_then(|(expected, found)| found.difference_from(expected)) {
            return Some((None, cause));
        }
        let is_quantised = self.settings.iter().chain(&update.settings).any(|it| it.is_quantised());
        let mut fixed = quantised::fixed_tensors(&self.layout, is_quantised).into_iter();
        let index = fixed.find(|index| self.data[*index] != data[*index])?;
        let cause = "belongs to quantised weights and differs from the reference's, so a mean would be meaningless: combine the models before they are quantised, or only their adapters";
        Some((Some(self.layout.name(index)), cause.into()))
    }

    /// The settings of the model's Hugging Face folder, if the model was opened from one as an
    /// update.
    pub fn folder_settings(&self) -> Option<&Arc<FolderSettings>> {
        self.settings.as_ref()
    }

    /// A warning about combining this model with `reference`. The caller puts the model's name
    /// before the text.
    pub fn doubt_about(&self, reference: &Self) -> Option<String> {
        self.settings.as_ref()?.doubt_about(reference.settings.as_ref()?)
    }
}
