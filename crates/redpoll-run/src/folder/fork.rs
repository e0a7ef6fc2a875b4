//! Starts a new run's folder from a round that another run has kept. That run stays as it is.

use std::fs::File;
use std::path::{Path, PathBuf};

use redpoll_aggregate::Combiner;
use redpoll_privacy::terms::PrivacyTerms;
use redpoll_sys::{IoContext, atomic, random, text};

use super::{Checkpoint, HISTORY, RunFolder, backup, history, kept};
use crate::plan::Plan;
use crate::privacy::PrivacyProgress;
use crate::{Error, Result, Settings};

/// The round that `fork` names.
pub(crate) struct ForkSource {
    parent: PathBuf,
    round: u64,
}

impl ForkSource {
    pub(crate) fn parse(given: &str) -> Result<Self> {
        match given.rsplit_once(':').map(|(parent, round)| (parent, round.parse())) {
            Some((parent, Ok(round))) if !parent.is_empty() => {
                Ok(Self { parent: parent.into(), round })
            }
            _ => Err(Error::Invalid(format!(
                "fork is {}, but must be a run's folder and a round, as in runs/old:5",
                text::line(given)
            ))),
        }
    }

    /// The terms of the parent. If its folder does not open, it has none: `begin` says why.
    pub(crate) fn terms(&self) -> PrivacyTerms {
        RunFolder::unlocked(&self.parent).binding_terms()
    }

    fn refusal(&self, why: &str) -> Error {
        let parent = text::path(&self.parent);
        Error::Invalid(format!("cannot fork round {} of {parent}: {why}", self.round))
    }

    /// Makes `out` the fork's folder, unless an earlier start has.
    pub(crate) fn begin(&self, plan: &Plan, out: &Path) -> Result<()> {
        let own = RunFolder::unlocked(out).checkpoint()?.filter(Checkpoint::is_committed);
        let checkpoint = match own {
            Some(own) => self.check_is_parent_of(own, out)?,
            None => self.copy(plan, out)?,
        };
        // The history is copied after the checkpoint, since a history without one is a sign of damage.
        let (from, to) = (self.parent.join(HISTORY), out.join(HISTORY));
        if checkpoint.round == self.round && !to.exists() && from.exists() {
            history::copy_up_to(&from, self.round, &to)?;
        }
        Ok(())
    }

    fn check_is_parent_of(&self, own: Checkpoint, out: &Path) -> Result<Checkpoint> {
        // The parent may have been removed since.
        let parent =
            RunFolder::unlocked(&self.parent).checkpoint().ok().flatten().and_then(|it| it.id);
        match own.forked_from.first() {
            Some((id, round)) if *round == self.round && parent.is_none_or(|it| it == *id) => {
                Ok(own)
            }
            _ => Err(self.refusal(&format!(
                "{} holds a run that is no fork of that: give the fork a new out",
                text::path(out)
            ))),
        }
    }

    fn copy(&self, plan: &Plan, out: &Path) -> Result<Checkpoint> {
        let (parent, source) =
            (RunFolder::unlocked(&self.parent), kept::folder_of(&self.parent, self.round));
        let latest =
            parent.checkpoint()?.ok_or_else(|| self.refusal("there is no run in that folder"))?;
        if !source.exists() {
            let rounds: Vec<_> = kept::rounds(&self.parent).iter().map(u64::to_string).collect();
            return Err(self.refusal(&match rounds.is_empty() {
                true => "that run has kept no round, since it had no keep_every".into(),
                false => format!("that run has kept only {}", text::first_of(&rounds, 20)),
            }));
        }
        let (kept, source) = (kept::checkpoint_in(&source)?, RunFolder::unlocked(&source));
        if kept.terms() != *plan.terms {
            let (then, now) = (kept.terms(), &plan.terms);
            return Err(
                self.refusal(&format!("it has {then}, which a fork must keep, but is given {now}"))
            );
        }
        source.model(&kept)?;

        let (folder, settings) = (RunFolder::lock(out)?, &plan.settings);
        source.share_files(&kept, &folder)?;
        adopt_strategy(&folder, &kept, settings)?;
        if !plan.simulates {
            self.copy_access(&folder)?;
        }
        let privacy = latest.privacy.as_ref().map(|spent| {
            let ledger = parent.privacy(&latest, None)?;
            let releases = ledger.fork_to(&folder.resume, settings.privacy_key.as_deref())?;
            let then = kept.privacy.clone().unwrap_or_default();
            Ok::<_, Error>(PrivacyProgress { releases, records: spent.records.clone(), ..then })
        });
        let parent_id = (kept.id.clone().unwrap_or_default(), self.round);
        // The branch keeps the fork's noise apart from the parent's, even with the same privacy_key.
        let branch = blake3::hash(format!("fork {} {}", kept.branch, self.round).as_bytes());
        let checkpoint = Checkpoint {
            id: Some(random::hex_digits(32)?),
            forked_from: [parent_id].into_iter().chain(kept.forked_from.clone()).collect(),
            branch: format!("{}-", &branch.to_hex()[..8]),
            home: Some(folder.home()?),
            seed: settings.seed,
            strategy: settings.strategy.to_string(),
            privacy: privacy.transpose()?,
            reset: Vec::new(),
            since_best: 0,
            is_last: false,
            is_kept: false,
            ..kept
        };
        folder.save(&checkpoint).map(|()| checkpoint)
    }

    /// Gives the fork the certificate and the tokens of a parent that listens, so that the sites' URLs hold.
    fn copy_access(&self, fork: &RunFolder) -> Result<()> {
        if fork.out.join("manager").exists() {
            return Ok(());
        }
        for name in ["join.url", "admin.url", "manager"] {
            let (draft, target) = (fork.scratch().join(name), fork.out.join(name));
            let mut copies = Vec::new();
            backup::copy(&self.parent.join(name), &draft, &mut copies)?;
            for path in &copies {
                File::open(path).and_then(|file| atomic::sync(&file)).cannot("write", path)?;
            }
            if !copies.is_empty() {
                std::fs::rename(&draft, &target).cannot("write", &target)?;
            }
        }
        Ok(())
    }
}

/// Gives the fork's strategy its state: the parent's if only the options differ, or else a new one.
fn adopt_strategy(folder: &RunFolder, kept: &Checkpoint, settings: &Settings) -> Result<()> {
    let (path, Settings { strategy, buffers, .. }) = (folder.strategy_state(kept.round), settings);
    if strategy.to_string() == kept.strategy {
        return Ok(());
    }
    let mut own = Combiner::for_run(strategy.clone(), buffers.clone());
    if path.exists() && kept.strategy.split(':').next() == Some(strategy.name()) {
        let mut parents = Combiner::for_run(kept.strategy.parse()?, buffers.clone());
        parents.load_state(&path)?;
        own.take_over(parents.state())?;
    }
    atomic::remove(&path);
    Ok(if strategy.has_state() { own.save_state(&path) } else { Ok(()) }?)
}
