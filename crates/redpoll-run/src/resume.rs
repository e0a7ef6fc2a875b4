//! Catches a run up with its folder, and says where what it is given differs from what that holds.

use std::path::PathBuf;

use redpoll_sys::{random, text};
use redpoll_tensor::Model;
use redpoll_tensor::codec::sealed::checksum;

use crate::folder::{Checkpoint, RunFolder};
use crate::plan::Plan;
use crate::{Result, config};

/// A checksum of a model's tensors, whatever their order and framework.
fn fingerprint(model: &Model) -> Result<u32> {
    let mut sum = 0_u32;
    for ((name, _), data) in model.layout().iter().zip(model.data()) {
        let hash = blake3::Hasher::new()
            .update(name.as_bytes())
            .update(&checksum(data)?.to_le_bytes())
            .finalize();
        sum ^= hash.as_bytes().first_chunk().map_or(0, |bytes| u32::from_le_bytes(*bytes));
    }
    Ok(sum)
}

/// How far a run has come, as of its last look at its folder.
pub(crate) struct RunState {
    pub(crate) plan: Plan,
    pub(crate) out: PathBuf,
    /// The last committed round's, or the first.
    pub(crate) model: Model,
    /// What was last read from the folder, or written to it.
    pub(crate) checkpoint: Checkpoint,
    /// The warnings about the folder that are yet to be shown.
    pub(crate) warnings: Vec<String>,
    /// How the settings differ from those of the folder's last round, until that has been said.
    changed_settings: Option<String>,
    was_given_a_model: bool,
}

impl RunState {
    /// Makes the first model, for a run in `out`.
    pub(crate) fn new(mut plan: Plan, out: PathBuf) -> Result<Self> {
        let was_given_a_model = plan.settings.model.is_some();
        let model = plan.first_model()?;
        let first_model = Some(fingerprint(&model)?);
        let checkpoint = Checkpoint { first_model, ..Checkpoint::before_any_round(&plan.settings) };
        let (warnings, changed_settings) = (Vec::new(), None);
        Ok(Self { plan, out, model, checkpoint, warnings, changed_settings, was_given_a_model })
    }

    fn round(&self) -> u64 {
        self.checkpoint.round
    }

    /// Takes over the last commit of `folder`, if it has one.
    pub(crate) fn catch_up(&mut self, folder: &RunFolder) -> Result<()> {
        let settings = &self.plan.settings;
        let Some(mut saved) = folder.checkpoint()? else {
            return match self.round() {
                0 => Ok(()),
                _ => Err(folder.cannot_resume("its checkpoint is gone")),
            };
        };
        let mismatch = |what: String| {
            folder.cannot_resume(format!("{what}\n  To start anew, choose another folder."))
        };
        if saved.seed != settings.seed {
            return Err(mismatch(format!("its seed is {}, not {}", saved.seed, settings.seed)));
        }
        if saved.strategy != settings.strategy.to_string() {
            let theirs = text::line(&saved.strategy);
            return Err(mismatch(format!("its strategy is {theirs}, not {}", settings.strategy)));
        }
        if (saved.round, saved.checksum) != (self.round(), self.checkpoint.checksum) {
            let data = folder.model(&saved)?.paired_with(self.model.layout());
            let data =
                data.map_err(|how| mismatch(format!("its model has another layout\n  {how}")))?;
            self.model = self.model.with_data(data).copied()?;
            self.warnings.extend(self.unused_model(&saved));
            self.changed_settings = self.changed_settings(&saved);
        }
        self.warnings.extend(folder.mend(&mut saved)?);
        saved.config = config::resumed(saved.config, &saved.given, &settings.config);
        saved.given = settings.config.clone();
        self.checkpoint = saved;
        Ok(())
    }

    /// The warning for a first model that was given to a run which began with another.
    fn unused_model(&self, saved: &Checkpoint) -> Option<String> {
        if !self.was_given_a_model
            || self.round() > 0
            || saved.first_model == self.checkpoint.first_model
        {
            return None;
        }
        let why = if saved.first_model.is_some() { "began with another" } else { "has begun" };
        Some(format!(
            "the given model is not used: the run in {} {why}, and goes on from its round {}. To start from the given one, choose another folder",
            text::path(&self.out),
            saved.round
        ))
    }

    /// How the settings differ from the last round's, if they do.
    fn changed_settings(&self, saved: &Checkpoint) -> Option<String> {
        let settings = &self.plan.settings;
        let mut then = saved.settings.clone();
        then.insert("config".into(), saved.given.clone().into());
        let changes =
            config::changes(&then, &settings.record(&self.plan.hooks.app, &settings.config));
        let described =
            changes.iter().map(|(name, how)| config::describe(name, &how["from"], &how["to"]));
        let described: Vec<_> = described.collect();
        (!described.is_empty()).then(|| text::first_of(&described, 10))
    }

    /// Warns once of changed settings, which a round is about to use unless `last` has been played.
    pub(crate) fn warn_of_changes(&mut self, last: u64) {
        let Some(changes) = self.changed_settings.take() else { return };
        let (out, round) = (text::path(&self.out), self.round());
        self.warnings.push(match round < last {
            true => format!("the run in {out} goes on after round {round} with other settings: {changes}"),
            false => format!(
                "the run in {out} has had round {round}, so its results are those of other settings: {changes}. To use the new ones, play more rounds or choose another folder"
            ),
        });
    }

    /// Checkpoints what must be settled before a client saves its state: the branch of a folder that
    /// may be a copy, if real workers serve it, and which entries of `reset_state` are no longer given.
    pub(crate) fn settle_saves(&mut self, folder: &RunFolder, simulates: bool) -> Result<()> {
        let (home, mut settled) = (Some(folder.home()?), self.checkpoint.clone());
        settled.reset.retain(|name| self.plan.settings.reset_state.contains(name));
        // Whoever resets state may hold an old copy, whose slots the original still needs.
        let resets =
            self.plan.settings.reset_state.iter().any(|name| !settled.reset.contains(name));
        if settled.round == 0 {
            settled.home = home;
        } else if (settled.home != home || resets) && !simulates {
            (settled.home, settled.branch) = (home, random::hex_digits(8)? + "-");
            folder.save(&settled)?;
        } else if settled.reset != self.checkpoint.reset {
            folder.save(&settled)?;
        }
        self.checkpoint = settled;
        Ok(())
    }
}
