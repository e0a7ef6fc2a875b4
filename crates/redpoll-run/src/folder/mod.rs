//! A run's folder, as `docs/formats.md` describes it.
//!
//! Renaming `resume/checkpoint` into place commits a round. The files that users read follow from
//! it, and are brought up to date after each commit and again whenever the folder is opened.

mod checkpoint;
pub(crate) mod history;

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use redpoll_tensor::checkpoint::safetensors;
use redpoll_tensor::codec::sealed::{Checksummed, checksum};
use redpoll_tensor::lock::Lock;
use redpoll_tensor::{Data, IoContext, Model, atomic};

pub(crate) use checkpoint::{Best, Checkpoint};

use crate::{Error, Result};

const MODEL: &str = "model.safetensors";
const BEST: &str = "best.safetensors";
pub(crate) const HISTORY: &str = "rounds.jsonl";
pub(crate) const RESUME: &str = "resume";
pub(crate) const SCRATCH: &str = "scratch";

/// A folder that no other run can use until this is dropped, or its process ends.
pub(crate) struct Folder {
    out: PathBuf,
    resume: PathBuf,
    lock: Lock,
}

impl Folder {
    pub(crate) fn lock(out: &Path) -> Result<Self> {
        let resume = out.join(RESUME);
        fs::create_dir_all(&resume).cannot("make the folder", &resume)?;
        let lock =
            Lock::try_take(&resume.join("lock"))?.ok_or_else(|| Error::InUse(out.to_owned()))?;
        let folder = Self { out: out.to_owned(), resume, lock };
        // What a killed run had under way.
        let _ = fs::remove_dir_all(folder.scratch());
        atomic::remove_drafts(&folder.clients());
        fs::create_dir_all(folder.scratch()).cannot("make the folder", &folder.scratch())?;
        Ok(folder)
    }

    pub(crate) fn scratch(&self) -> PathBuf {
        self.resume.join(SCRATCH)
    }

    /// Where simulated clients keep their state.
    pub(crate) fn clients(&self) -> PathBuf {
        self.resume.join("clients")
    }

    pub(crate) fn strategy_state(&self, round: u64) -> PathBuf {
        self.resume.join(format!("strategy-{round}"))
    }

    fn model_of(&self, round: u64) -> PathBuf {
        self.resume.join(format!("model-{round}"))
    }

    pub(crate) fn cannot_resume(&self, reason: impl Into<String>) -> Error {
        Error::CannotResume { out: self.out.clone(), reason: reason.into() }
    }

    /// The last commit, if there is one.
    pub(crate) fn checkpoint(&self) -> Result<Option<Checkpoint>> {
        let path = self.resume.join("checkpoint");
        if path.try_exists().cannot("open", &path)? {
            return Ok(Some(Checkpoint::open(&path)?));
        }
        match [MODEL, BEST, HISTORY].into_iter().find(|name| self.out.join(name).exists()) {
            Some(name) => Err(self.cannot_resume(format!(
                "it holds {name} but no resume/checkpoint, and a new run would overwrite that: choose another folder"
            ))),
            None => Ok(None),
        }
    }

    pub(crate) fn save(&self, checkpoint: &Checkpoint) -> Result<()> {
        Ok(checkpoint.save(&self.resume.join("checkpoint"))?)
    }

    /// The model that `checkpoint` names.
    pub(crate) fn model(&self, checkpoint: &Checkpoint) -> Result<Model> {
        let path = self.model_of(checkpoint.round);
        let data = Data::open(&path)?;
        if checksum(&data)? != checkpoint.checksum {
            let round = checkpoint.round;
            return Err(self.cannot_resume(format!(
                "the model of round {round} is damaged, or was edited in place"
            )));
        }
        Ok(safetensors::read(&data).map_err(|error| error.in_file(&path))?)
    }

    /// Writes the model of a round that is yet to be committed, and gives the file's checksum.
    pub(crate) fn write_model(&self, round: u64, model: &Model) -> Result<u32> {
        Ok(atomic::write(&self.model_of(round), |writer| {
            let mut writer = Checksummed::new(writer);
            safetensors::write(model, &mut writer).map(|()| writer.checksum())
        })?)
    }

    /// Makes the files that users read agree with `checkpoint`, and removes what it doesn't need.
    pub(crate) fn publish(&self, checkpoint: &Checkpoint) -> Result<()> {
        let round = checkpoint.round;
        self.link(round, MODEL)?;
        if checkpoint.best.as_ref().is_some_and(|best| best.round == round) {
            self.link(round, BEST)?;
        }
        let history = self.out.join(HISTORY);
        history::end_with(&history, round, &checkpoint.line).cannot("write", &history)?;
        atomic::sync_folder(&self.out).cannot("write", &self.out)?;
        atomic::remove_in(&self.resume, |name| {
            let of_round = name.strip_prefix("model-").or(name.strip_prefix("strategy-"));
            name.starts_with(atomic::DRAFT)
                || of_round.is_some_and(|number| number != round.to_string())
        });
        Ok(())
    }

    /// Makes `name` the model of `round`: a second name for its file, or a copy where there are no links.
    fn link(&self, round: u64, name: &str) -> Result<()> {
        let (source, target) = (self.model_of(round), self.out.join(name));
        let identity = |path: &Path| fs::metadata(path).map(|file| (file.dev(), file.ino())).ok();
        if identity(&target).is_some() && identity(&target) == identity(&source) {
            return Ok(());
        }
        let draft = self.scratch().join(name);
        if fs::hard_link(&source, &draft).and_then(|()| fs::rename(&draft, &target)).is_err() {
            atomic::write(&target, |writer| io::copy(&mut File::open(&source)?, writer))?;
        }
        Ok(())
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if self.lock.is_own() {
            let _ = fs::remove_dir_all(self.scratch());
        }
    }
}
