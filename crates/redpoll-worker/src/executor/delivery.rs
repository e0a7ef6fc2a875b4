//! Takes a run's final model: as a checkpoint, or through the app's `export`.

use std::path::Path;

use redpoll_sys::{Error as DataError, text};
use redpoll_tensor::record;

use super::final_model::{FinalModel, ModelWriter};
use super::state::Executor;
use crate::child::StagedValue;
use crate::client::export::ExportInput;
use crate::service::EXPORT;
use crate::{Outcome, Result, RunInfo};

impl Executor {
    /// Saves the model in the `result` of `run`, if the worker has a place for it. Logs how that went.
    pub fn save_model(&mut self, run: &RunInfo, result: &StagedValue) -> Result<()> {
        let Some(template) = self.worker.save_model.clone() else { return Ok(()) };
        let saved = self.save_at(&template, run, result);
        let saved =
            saved.inspect_err(|error| (self.log)(&format!("its model is not saved: {error}")));
        saved.map(|report| (self.log)(&report))
    }

    fn save_at(&mut self, template: &Path, run: &RunInfo, result: &StagedValue) -> Result<String> {
        // A run whose code is not approved must not be able to leave files at the site either.
        if self.worker.apps.is_some() {
            self.apps.choose(run)??;
        }
        let model = FinalModel::new(run, result.value()?, template)?;
        let Some(draft) = model.draft_folder()? else {
            // Only safetensors can hold every model.
            let saved = model.save(ModelWriter::File(&self.model_files), &self.folder.dir);
            return Ok(saved.map_err(|error| match model.save_unexported() {
                Ok(plain) => DataError::Invalid(format!(
                    "{error}\n  The weights are in {}.",
                    text::path(&plain)
                )),
                Err(_) => error,
            })?);
        };
        let cause = match self.export(run, result, &model, draft.path()) {
            Ok(Some(Outcome::Returned(_))) => {
                return Ok(model.save(ModelWriter::Folder(draft), &self.folder.dir)?);
            }
            Ok(Some(Outcome::Raised(fault))) => fault.detail,
            Ok(Some(Outcome::Crashed(how))) => format!("its process ended: {how}"),
            Ok(None) => "its process is gone".into(),
            Err(error) => error.to_string(),
        };
        let plain = text::path(&model.save_unexported()?);
        let reason =
            format!("the app's export has failed, and the weights are in {plain}: {cause}");
        Err(DataError::Invalid(reason).into())
    }

    /// Has the app of `run` fill `folder` with the `model` that is in `result`.
    fn export(
        &mut self,
        run: &RunInfo,
        result: &StagedValue,
        model: &FinalModel<'_>,
        folder: &Path,
    ) -> Result<Option<Outcome>> {
        let index = self.begin_preparing(run)?;
        let prepared = self.finish_preparing(index, run, &mut || true)?;
        if !matches!(prepared, Some(Outcome::Returned(_))) {
            return Ok(prepared);
        }
        if !self.apps.all[index].description.exports {
            // A shipped app without the hook must not cost the site its model.
            model.model().save(folder.join("model.safetensors"))?;
            return Ok(prepared);
        }
        let input = record::to_value(&ExportInput { folder: folder.into(), round: model.round() });
        let app = &mut self.apps.all[index].copies.current.app;
        app.call(&self.worker.name, EXPORT, input, Some(result), &mut || true)
    }
}
