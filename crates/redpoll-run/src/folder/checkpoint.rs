//! `resume/checkpoint`: the record of the last committed round.

use std::path::Path;

use redpoll_sys::{Error, Result};
use redpoll_tensor::codec::sealed::Format;
use redpoll_tensor::{Dict, Value};

use crate::Settings;
use crate::saves::{self, Saves};

const FORMAT: Format = Format { name: "checkpoint", version: 2 };

/// All that resuming needs, beside the round's model and its strategy's and clients' state.
#[derive(Clone, Default)]
pub(crate) struct Checkpoint {
    /// What tells the run from all others. Workers keep their state under it.
    pub(crate) id: Option<String>,
    /// The workers that joined, if the run was given only their count.
    pub(crate) roster: Vec<String>,
    pub(crate) round: u64,
    pub(crate) seed: u64,
    pub(crate) strategy: String,
    /// Of the model's file.
    pub(crate) checksum: u32,
    /// Those that the round was played with.
    pub(crate) settings: Dict,
    /// The config for the next round.
    pub(crate) config: Dict,
    /// The config that the run was given, before any assignment.
    pub(crate) given: Dict,
    /// Of the tensors of the model that the run began with. Version 1 has none.
    pub(crate) first_model: Option<u32>,
    pub(crate) saves: Saves,
    /// What the slots of this history's saves start with.
    pub(crate) branch: String,
    /// Stands for the path at which the folder got its branch. At any other path it is a copy.
    pub(crate) home: Option<String>,
    /// The entries of `reset_state` that have been applied, and are still given.
    pub(crate) reset: Vec<String>,
    pub(crate) best: Option<Best>,
    /// The round's line in the history.
    pub(crate) line: String,
}

#[derive(Clone)]
pub(crate) struct Best {
    /// The `keep_best` by which it is best.
    pub(crate) goal: String,
    pub(crate) round: u64,
    pub(crate) value: f64,
    /// Of its model's file. Version 1 has none.
    pub(crate) checksum: Option<u32>,
}

impl Checkpoint {
    pub(crate) fn before_any_round(settings: &Settings) -> Self {
        let (config, given) = (settings.config.clone(), settings.config.clone());
        Self {
            seed: settings.seed,
            strategy: settings.strategy.to_string(),
            config,
            given,
            ..Self::default()
        }
    }

    pub(super) fn save(&self, path: &Path) -> Result<()> {
        let count = |count: u64| Value::Int(count as i64);
        let list = |names: &[String]| Value::List(names.iter().cloned().map(Value::Str).collect());
        let best = self.best.as_ref().map(|best| {
            let goal = best.goal.as_str().into();
            Value::dict([
                ("goal", goal),
                ("round", count(best.round)),
                ("value", best.value.into()),
                ("checksum", best.checksum.map(i64::from).into()),
            ])
        });
        let content = Value::dict([
            ("id", self.id.clone().into()),
            ("roster", list(&self.roster)),
            ("round", count(self.round)),
            ("seed", count(self.seed)),
            ("strategy", self.strategy.as_str().into()),
            ("checksum", count(self.checksum.into())),
            ("settings", self.settings.clone().into()),
            ("config", self.config.clone().into()),
            ("given", self.given.clone().into()),
            ("first_model", self.first_model.map(i64::from).into()),
            ("saves", saves::to_value(&self.saves)),
            ("branch", self.branch.as_str().into()),
            ("home", self.home.clone().into()),
            ("reset", list(&self.reset)),
            ("best", best.into()),
            // As bytes, since strings count against the codec's limit.
            ("line", Value::Bytes(self.line.clone().into_bytes().into())),
        ]);
        FORMAT.save(content, path)
    }

    pub(crate) fn open(path: &Path) -> Result<Self> {
        Self::from_value(FORMAT.open(path)?.copied()?).map_err(|error| error.in_file(path))
    }

    fn from_value(mut saved: Value) -> Result<Self> {
        let best = saved.take::<Option<Value>>("best")?.map(|mut best| {
            Ok::<_, Error>(Best {
                goal: best.take("goal")?,
                round: best.take("round")?,
                value: best.take("value")?,
                checksum: best.take::<Option<u64>>("checksum")?.map(|sum| sum as u32),
            })
        });
        Ok(Self {
            id: saved.take("id")?,
            roster: saved.take::<Option<_>>("roster")?.unwrap_or_default(),
            round: saved.take("round")?,
            seed: saved.take::<i64>("seed")? as u64,
            strategy: saved.take("strategy")?,
            checksum: saved.take::<u64>("checksum")? as u32,
            settings: saved.take("settings")?,
            config: saved.take("config")?,
            given: saved.take("given")?,
            first_model: saved.take::<Option<u64>>("first_model")?.map(|sum| sum as u32),
            saves: saved.take("saves")?,
            branch: saved.take::<Option<_>>("branch")?.unwrap_or_default(),
            home: saved.take("home")?,
            reset: saved.take::<Option<_>>("reset")?.unwrap_or_default(),
            best: best.transpose()?,
            line: String::from_utf8_lossy(&saved.take::<redpoll_tensor::Data>("line")?.to_vec()?)
                .into_owned(),
        })
    }
}
