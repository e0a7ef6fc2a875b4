//! Has the app's `export` write the model that a run has ended with to `export/` in its folder.

use redpoll_sys::folder::DraftFolder;
use redpoll_sys::{atomic, text};
use redpoll_tensor::codec::sealed::{Format, checksum_of_path};
use redpoll_tensor::kept_folders::keep_folder;
use redpoll_tensor::{Value, record};
use redpoll_worker::client::export::export;
use redpoll_worker::seeds;
use serde::{Deserialize, Serialize};

use super::Run;
use crate::{Deliver, Error, Result};

const FOLDER: &str = "export";
/// The file that says which model `export/` holds, which code has written it, and what its checksum was.
const RECORD: &str = "resume/exported";
const FORMAT: Format = Format { name: "record of the export", version: 1 };

#[derive(Serialize, Deserialize)]
struct ExportRecord {
    #[serde(with = "record::raw")]
    source: Value,
    checksum: u32,
}

impl Run {
    /// Writes `export/`, unless it is up to date. A run that was killed before this does it when it is started again.
    pub(super) fn export(&mut self) -> Result<()> {
        if self.state.plan.hooks.app.export.is_none() || self.round() == 0 || !self.can_play {
            return Ok(());
        }
        let (target, record) = (self.out().join(FOLDER), self.out().join(RECORD));
        let last = FORMAT.open(&record).and_then(record::from_value::<ExportRecord>).ok();
        if target.exists() && last.as_ref().is_some_and(|it| it.source == self.export_source()) {
            return Ok(());
        }
        let folder = self.open()?;
        let (model, round) = self.model_to_deliver(&folder)?;
        let (plan, draft) = (&self.state.plan, DraftFolder::within(&folder.scratch())?);
        let mut context = plan.context(seeds::EXPORT, round, &self.state.checkpoint.config)?;
        export(&plan.hooks.app, model, draft.path(), &mut context).map_err(|fault| {
            let note = "The run's rounds are kept. Mend the hook, and start the run again.";
            Error::Hook { hook: seeds::EXPORT, fault: fault.with_note(note) }
        })?;
        // Somebody may have added files, or changed them.
        let found = target.exists().then(|| checksum_of_path(&target)).transpose()?;
        if let Some(found) = found.filter(|found| last.is_none_or(|it| it.checksum != *found)) {
            let wanted = self.out().join(format!("{FOLDER}.{found:08x}"));
            let kept = keep_folder(&target, found, &wanted)?;
            let (target, kept) = (text::path(&target), text::path(&kept));
            (plan.notify)(&format!("{target} is not as the run wrote it, so it is kept as {kept}"));
        }
        let checksum = checksum_of_path(draft.path())?;
        atomic::remove(&record);
        draft.replace(&target)?;
        let exported = ExportRecord { source: self.export_source(), checksum };
        FORMAT.save(record::to_value(&exported), &record)?;
        (plan.notify)(&format!(
            "the model of round {round} is exported to {}",
            text::path(&target)
        ));
        Ok(())
    }

    fn export_source(&self) -> Value {
        let (checkpoint, plan) = (&self.state.checkpoint, &self.state.plan);
        let is_best = plan.settings.deliver == Deliver::Best;
        record::to_value(&(checkpoint.round, checkpoint.checksum, is_best, &plan.code.identity))
    }
}
