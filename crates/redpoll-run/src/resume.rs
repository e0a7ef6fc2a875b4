//! Catches a run up with its folder, and says where what it is given differs from what that holds.

use std::path::PathBuf;

use redpoll_aggregate::Baseline;
use redpoll_sys::{IoContext, random, text};
use redpoll_tensor::codec::Encoded;
use redpoll_tensor::codec::sealed::{Checksummed, checksum};
use redpoll_tensor::{Model, Value};

use crate::folder::{Checkpoint, RunFolder};
use crate::plan::Plan;
use crate::{Error, Result, config, tensorboard};

pub(crate) fn no_model() -> Error {
    Error::Invalid("the run has no model: give one, or give the app an init hook".into())
}

/// A checksum of a model's tensors, whatever their order and framework.
fn fingerprint(model: &Model) -> Result<u32> {
    if let Some(value) = model.any_value() {
        let mut writer = Checksummed::new(std::io::sink());
        Encoded::new(value)?.write_to(&mut writer).cannot("read", "the model".as_ref())?;
        return Ok(writer.checksum());
    }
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
    /// The last committed round's, or the first. It is the value None if there is none.
    pub(crate) model: Model,
    /// What was last read from the folder, or written to it.
    pub(crate) checkpoint: Checkpoint,
    /// The warnings about the folder that are yet to be shown.
    pub(crate) warnings: Vec<String>,
    /// How the settings differ from those of the folder's last round, until that has been said.
    changed_settings: Option<String>,
    pub(crate) was_given_a_model: bool,
    /// Whether `abandon_round` is yet to be applied.
    pub(crate) abandons: bool,
    /// The round that the run has last been asked to reach.
    pub(crate) last_round: Option<u64>,
}

impl RunState {
    /// A run in `out` that has no model yet.
    pub(crate) fn new(plan: Plan, out: PathBuf) -> Self {
        let checkpoint = Checkpoint::before_any_round(&plan.settings);
        let (model, warnings, changed_settings) = (Model::of_value(Value::None), Vec::new(), None);
        let abandons = plan.settings.abandon_round;
        Self {
            plan,
            out,
            model,
            checkpoint,
            warnings,
            changed_settings,
            was_given_a_model: false,
            abandons,
            last_round: None,
        }
    }

    pub(crate) fn has_model(&self) -> bool {
        !matches!(self.model.any_value(), Some(Value::None))
    }

    /// Fails unless the app's round can start from `model`.
    pub(crate) fn set_first_model(&mut self, model: Model) -> Result<()> {
        let app = &self.plan.hooks.app;
        if app.round_hook.is_none() && app.train.is_some() {
            let hint = "A model of any other shape needs a round hook.";
            model.check_tensors().map_err(|why| Error::Invalid(format!("{why}\n  {hint}")))?;
            Baseline::new(model.clone())?;
        }
        (self.checkpoint.first_model, self.model) =
            (Some(fingerprint(&model)?), model.sharing_ties());
        Ok(())
    }

    /// Goes on with an open roster that has grown outside of a round. A client keeps the index that it
    /// has been told.
    pub(crate) fn keep_roster(&mut self, roster: Vec<String>) {
        (self.plan.names, self.checkpoint.roster) = (roster.clone().into(), roster);
    }

    fn round(&self) -> u64 {
        self.checkpoint.round
    }

    /// Takes over the last commit of `folder`, if it has one.
    pub(crate) fn catch_up(&mut self, folder: &RunFolder) -> Result<()> {
        let settings = &self.plan.settings;
        let Some(mut saved) = folder.checkpoint()? else {
            return match self.checkpoint.is_committed() {
                false => Ok(()),
                true => Err(folder.cannot_resume("its checkpoint is gone")),
            };
        };
        let mismatch = |what: String| {
            folder.cannot_resume(format!("{what}\n  To start anew, choose another folder."))
        };
        match self.difference_from(&saved) {
            Some(what) if folder.is_bound_by(&saved)? => return Err(mismatch(what)),
            // The earlier start has committed and released nothing, so this run replaces it.
            Some(_) => return Ok(()),
            None if saved.is_committed() => {}
            None if self.checkpoint.is_committed() => {
                return Err(folder.cannot_resume("its checkpoint is an older one"));
            }
            None => {
                let own = &mut self.checkpoint;
                (own.id, own.roster, own.privacy) = (saved.id, saved.roster, saved.privacy);
                return Ok(());
            }
        }
        if (saved.round, saved.checksum) != (self.round(), self.checkpoint.checksum) {
            let stored = folder.model(&saved)?;
            let model = match &saved.form {
                Some(form) => form.apply(stored)?,
                None if !self.has_model() => stored,
                None => {
                    let layout = |how| mismatch(format!("its model has another layout\n  {how}"));
                    self.model.check_tensors().map_err(|how| layout(how.to_string()))?;
                    // The first release took a named tuple for a plain one, and the strategy's state has those names.
                    if self.model.layout().is_named_form_of(stored.layout()) {
                        self.model = Model::from_value(self.model.to_value().into_untyped())?;
                    }
                    let data = stored.paired_with(self.model.layout());
                    self.model.with_data(data.map_err(|how| layout(how.to_string()))?)
                }
            };
            self.model = model.copied()?.sharing_ties();
            self.warnings.extend(self.unused_model(&saved));
            self.changed_settings = self.changed_settings(&saved);
        }
        self.warnings.extend(folder.mend(&mut saved)?);
        if settings.tensorboard && saved.has_line() && folder.is_locked() {
            self.warnings.extend(tensorboard::catch_up(&self.out).err().map(tensorboard::warning));
        }
        if settings.evaluate_first && saved.has_line() && !folder.has_scored_first() {
            let why =
                "evaluate_first does nothing: the run has had rounds, and its first model is gone";
            self.warnings.push(why.into());
        }
        saved.config = config::resumed(saved.config, &saved.given, &settings.config);
        saved.given = settings.config.clone();
        self.checkpoint = saved;
        Ok(())
    }

    /// Describes the seed, the strategy or the terms of `saved`, if this run has others. A resume must
    /// keep all three.
    fn difference_from(&self, saved: &Checkpoint) -> Option<String> {
        let Plan { settings, terms, .. } = &self.plan;
        if saved.seed != settings.seed {
            Some(format!("its seed is {}, not {}", saved.seed, settings.seed))
        } else if saved.strategy != settings.strategy.to_string() {
            Some(format!(
                "its strategy is {}, not {}",
                text::line(&saved.strategy),
                settings.strategy
            ))
        } else {
            (saved.terms() != **terms)
                .then(|| format!("it has {}, and is now given {terms}", saved.terms()))
        }
    }

    /// The warning for a first model that was given to a run which began with another.
    fn unused_model(&self, saved: &Checkpoint) -> Option<String> {
        if !self.was_given_a_model
            || self.checkpoint.is_committed()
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

    /// Warns once of changed settings, which a round is about to use unless round `last` has been run.
    pub(crate) fn warn_of_changes(&mut self, last: u64) {
        let Some(changes) = self.changed_settings.take() else { return };
        let (out, round) = (text::path(&self.out), self.round());
        self.warnings.push(match round < last {
            true => format!("the run in {out} goes on after round {round} with other settings: {changes}"),
            false => format!(
                "the run in {out} has had round {round}, so its results are those of other settings: {changes}. To use the new ones, run more rounds or choose another folder"
            ),
        });
    }

    /// Checkpoints two things before any client saves its state. A folder that may be a copy gets a new
    /// branch, if real workers serve it or it has a secret key. Entries of `reset_state` that are no
    /// longer given are forgotten.
    pub(crate) fn settle_saves(&mut self, folder: &RunFolder) -> Result<()> {
        let (home, mut settled) = (Some(folder.home()?), self.checkpoint.clone());
        settled.reset.retain(|name| self.plan.settings.reset_state.contains(name));
        // Whoever resets state may hold an old copy, whose slots the original still needs.
        let resets =
            self.plan.settings.reset_state.iter().any(|name| !settled.reset.contains(name));
        // Two histories must not share lots or noise, unless the user asks for that with a key.
        let needs_own_key = settled.privacy.is_some() && self.plan.settings.privacy_key.is_none();
        let branches = match self.plan.simulates {
            true => settled.home != home && needs_own_key,
            false => settled.home != home || resets,
        };
        if !settled.is_committed() {
            settled.home = home;
        } else if branches {
            let spends = settled
                .privacy
                .as_ref()
                .is_some_and(|it| it.terms.privacy.is_some() || !it.records.is_empty());
            if spends && settled.home != home {
                (self.plan.notify)(
                    "this folder has been moved or copied. If it is a copy, its epsilon lacks what the original has spent since",
                );
            }
            (settled.home, settled.branch) = (home, random::hex_digits(8)? + "-");
            folder.save(&settled)?;
        } else if settled.reset != self.checkpoint.reset {
            folder.save(&settled)?;
        }
        self.checkpoint = settled;
        Ok(())
    }
}
