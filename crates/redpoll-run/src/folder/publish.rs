//! Brings the files that users read, and the kept rounds, up to a run's checkpoint.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use redpoll_sys::{IoContext, atomic, text};
use redpoll_tensor::Data;
use redpoll_tensor::codec::sealed::checksum;
use redpoll_worker::client::state;

use super::client_table::{self, ClientTable};
use super::{
    BEST, Best, CHECKPOINT, Checkpoint, FIRST_ID, HISTORY, MODEL, RunFolder, calls_record,
    feedback, history, kept, server_state,
};
use crate::Result;

impl RunFolder {
    /// Brings the files that users read up to a `checkpoint` that has just been saved. Gives warnings.
    pub(crate) fn publish(&self, checkpoint: &Checkpoint) -> Result<Vec<String>> {
        if !checkpoint.has_line() {
            return self.tidy(checkpoint).map(|()| Vec::new());
        }
        if let Some(Best { round, .. }) = checkpoint.best
            && (round == checkpoint.round
                || !self.out.join(BEST).exists() && self.model_of(round).exists())
        {
            self.link(round, BEST)?;
        }
        self.link(checkpoint.round, MODEL)?;
        let warnings =
            history::append(&self.out.join(HISTORY), checkpoint.round, &checkpoint.line)?;
        self.keep(checkpoint)?;
        self.tidy(checkpoint).map(|()| warnings)
    }

    /// Makes the files that users read agree with `checkpoint`, whatever has happened to them. Gives
    /// warnings about what can't be put right. A best model that is lost is taken out of `checkpoint`.
    pub(crate) fn mend(&self, checkpoint: &mut Checkpoint) -> Result<Vec<String>> {
        if !self.is_locked() || !checkpoint.has_line() {
            return Ok(Vec::new());
        }
        let mut warnings =
            history::mend(&self.out.join(HISTORY), checkpoint.round, &checkpoint.line)?;
        if let Some(best) = &checkpoint.best {
            let is_whole = |path: &Path| match best.checksum {
                Some(sum) => Data::open(path)
                    .and_then(|data| checksum(&data))
                    .is_ok_and(|found| found == sum),
                None => path.exists(),
            };
            if is_whole(&self.model_of(best.round)) {
                self.link(best.round, BEST)?;
            } else if !is_whole(&self.out.join(BEST)) {
                warnings.push(format!(
                    "{}, the model of round {}, is lost or damaged; the best of the rounds to come takes its place",
                    text::path(&self.out.join(BEST)), best.round
                ));
                checkpoint.best = None;
            }
        }
        self.link(checkpoint.round, MODEL)?;
        self.keep(checkpoint)?;
        self.tidy(checkpoint).map(|()| warnings)
    }

    /// Copies the best model, which is that of `round`, to a name that no later one takes.
    pub(crate) fn keep_best_aside(&self, round: u64) -> Result<PathBuf> {
        let (best, aside) =
            (self.out.join(BEST), self.out.join(format!("best.{round}.safetensors")));
        let source =
            [self.model_of(round), best].into_iter().find_map(|path| File::open(path).ok());
        if let Some(mut source) = source {
            atomic::write(&aside, |writer| io::copy(&mut source, writer))?;
        }
        Ok(aside)
    }

    /// Gives `to` the models and the states that `checkpoint` names, and that this folder has.
    pub(super) fn share_files(&self, checkpoint: &Checkpoint, to: &Self) -> Result<()> {
        let states = checkpoint.saves.iter().map(|(client, save)| state::file_name(client, save));
        let states = states.map(|name| (self.clients().join(&name), to.clients().join(name)));
        atomic::make_private_folder(&to.clients())?;
        let own = self.files_of(checkpoint).into_iter().zip(to.files_of(checkpoint));
        for (source, target) in own.chain(states).filter(|(source, _)| source.exists()) {
            atomic::remove(&target);
            atomic::link_or_copy(&source, &target)?;
        }
        Ok(atomic::sync_folder(&to.clients()).cannot("write", &to.clients())?)
    }

    /// Removes what `checkpoint` doesn't need.
    fn tidy(&self, checkpoint: &Checkpoint) -> Result<()> {
        atomic::sync_folder(&self.out).cannot("write", &self.out)?;
        let mut needed = self.files_of(checkpoint);
        needed
            .extend(self.table.borrow().as_ref().map(|it| ClientTable::path(&self.resume, it.id)));
        atomic::remove_in(&self.resume, |name| {
            let is_of_a_round = [
                "model-",
                "strategy-",
                server_state::PREFIX,
                calls_record::PREFIX,
                feedback::PREFIX,
                client_table::PREFIX,
            ]
            .iter()
            .any(|start| name.starts_with(start));
            name.starts_with(atomic::DRAFT)
                || name == FIRST_ID
                || is_of_a_round && !needed.contains(&self.resume.join(name))
        });
        Ok(())
    }

    /// The models, and the files of the coordinator's state, that `checkpoint` may name.
    pub(super) fn files_of(&self, checkpoint: &Checkpoint) -> Vec<PathBuf> {
        let (round, best) = (checkpoint.round, checkpoint.best.as_ref().map(|best| best.round));
        let starts = checkpoint.starting_models.iter().map(|(round, _)| *round);
        let models: BTreeSet<_> = starts.chain(best).chain([round]).collect();
        let own = [
            self.strategy_state(round),
            self.server_state_of(round),
            self.calls_of(round),
            self.feedback_of(round),
        ];
        models.into_iter().map(|round| self.model_of(round)).chain(own).collect()
    }

    /// Copies the round of `checkpoint` to `kept/`, if it is to be kept and is not there.
    fn keep(&self, checkpoint: &Checkpoint) -> Result<()> {
        let target = kept::folder_of(&self.out, checkpoint.round);
        let is_the_same = |kept: Checkpoint| kept.line == checkpoint.line;
        if !checkpoint.is_kept || kept::checkpoint_in(&target).is_ok_and(is_the_same) {
            return Ok(());
        }
        let draft = Self::unlocked(&self.scratch().join(kept::KEPT));
        let _ = fs::remove_dir_all(&draft.out);
        fs::create_dir(&draft.out).cannot("make the folder", &draft.out)?;
        self.share_files(checkpoint, &draft)?;
        atomic::link_or_copy(&self.model_of(checkpoint.round), &draft.out.join(MODEL))?;
        checkpoint.save(&draft.resume.join(CHECKPOINT))?;
        let put_in_place = || {
            atomic::sync_folder(&draft.out)?;
            fs::create_dir_all(atomic::folder_of(&target))?;
            // The target holds a round of another history, if this folder was restored from an older
            // copy.
            let _ = fs::remove_dir_all(&target);
            fs::rename(&draft.out, &target)?;
            atomic::sync_folder(atomic::folder_of(&target))
        };
        Ok(put_in_place().cannot("write", &target)?)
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
