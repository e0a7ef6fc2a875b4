use std::collections::BTreeMap;
use std::path::Path;

use redpoll_tensor::codec::sealed::Format;
use redpoll_tensor::{Dict, Error, Result, Value};

use crate::Settings;

const FORMAT: Format = Format { name: "checkpoint", version: 1 };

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
    /// How many saves of state have been accepted from each client that has any.
    pub(crate) saves: BTreeMap<String, u64>,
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
        let best = self.best.as_ref().map(|best| {
            let goal = best.goal.as_str().into();
            Value::dict([
                ("goal", goal),
                ("round", count(best.round)),
                ("value", best.value.into()),
            ])
        });
        let content = Value::dict([
            ("id", self.id.clone().into()),
            ("roster", Value::List(self.roster.iter().map(|name| name.as_str().into()).collect())),
            ("round", count(self.round)),
            ("seed", count(self.seed)),
            ("strategy", self.strategy.as_str().into()),
            ("checksum", count(self.checksum.into())),
            ("settings", self.settings.clone().into()),
            ("config", self.config.clone().into()),
            ("given", self.given.clone().into()),
            (
                "saves",
                Value::dict(
                    self.saves.iter().map(|(client, saves)| (client.as_str(), count(*saves))),
                ),
            ),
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
            saves: saved.take("saves")?,
            best: best.transpose()?,
            line: String::from_utf8_lossy(&saved.take::<redpoll_tensor::Data>("line")?.to_vec()?)
                .into_owned(),
        })
    }
}
