//! Has the app's `export` write the model that a run has ended with to `export/` in its folder.

use redpoll_sys::folder::DraftFolder;
use redpoll_sys::{atomic, text};
use redpoll_tensor::codec::sealed::Format;
use redpoll_tensor::{Value, record};
use redpoll_worker::client::export::export;
use redpoll_worker::seeds;

use super::Run;
use crate::{Deliver, Error, Result};

const FOLDER: &str = "export";
/// The file that says which model `export/` holds, and which code has written it.
const RECORD: &str = "resume/exported";
const FORMAT: Format = Format { name: "record of the export", version: 1 };

impl Run {
    /// Writes `export/`, unless it is up to date. A run that was killed before this does it when it is started again.
    pub(super) fn export(&mut self) -> Result<()> {
        if self.state.plan.hooks.app.export.is_none() || self.round() == 0 || !self.can_play {
            return Ok(());
        }
        let (target, record) = (self.out().join(FOLDER), self.out().join(RECORD));
        if target.exists() && FORMAT.open(&record).is_ok_and(|it| it == self.export_record()) {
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
        atomic::remove(&record);
        draft.replace(&target)?;
        FORMAT.save(self.export_record(), &record)?;
        (plan.notify)(&format!(
            "the model of round {round} is exported to {}",
            text::path(&target)
        ));
        Ok(())
    }

    fn export_record(&self) -> Value {
        let (checkpoint, plan) = (&self.state.checkpoint, &self.state.plan);
        let is_best = plan.settings.deliver == Deliver::Best;
        record::to_value(&(checkpoint.round, checkpoint.checksum, is_best, &plan.code.identity))
    }
}
