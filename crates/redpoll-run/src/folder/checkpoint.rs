//! `resume/checkpoint`: the record of the last committed round.

use std::path::Path;

use redpoll_sys::Result;
use redpoll_tensor::codec::sealed::Format;
use redpoll_tensor::{Dict, record};
use serde::{Deserialize, Serialize};

use crate::Settings;
use crate::saves::Saves;

const FORMAT: Format = Format { name: "checkpoint", version: 3 };
/// Version 3 only adds `table`, so a checkpoint that names none is written as version 2.
const WITHOUT_TABLE: Format = Format { version: 2, ..FORMAT };

/// All that resuming needs, beside the round's model and its strategy's and clients' state.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    /// What tells the run from all others. Workers keep their state under it.
    pub(crate) id: Option<String>,
    /// The workers that joined, if the run was given only their count.
    #[serde(default)]
    pub(crate) roster: Vec<String>,
    pub(crate) round: u64,
    #[serde(with = "record::all_bits")]
    pub(crate) seed: u64,
    pub(crate) strategy: String,
    /// The checksum of the model's file.
    pub(crate) checksum: u32,
    /// The settings that the round was played with.
    #[serde(with = "record::raw")]
    pub(crate) settings: Dict,
    /// The config for the next round.
    #[serde(with = "record::raw")]
    pub(crate) config: Dict,
    /// The config that the run was given, before any assignment.
    #[serde(with = "record::raw")]
    pub(crate) given: Dict,
    /// A checksum of the model that the run began with. Version 1 has none.
    pub(crate) first_model: Option<u32>,
    pub(crate) saves: Saves,
    /// What the slots of this history's saves start with.
    #[serde(default)]
    pub(crate) branch: String,
    /// A hash of the folder's path when it got its branch. At any other path the folder is a copy.
    pub(crate) home: Option<String>,
    /// The entries of `reset_state` that have been applied, and are still given.
    #[serde(default)]
    pub(crate) reset: Vec<String>,
    pub(crate) best: Option<Best>,
    /// The id of the client table that has the rest of `roster`, `saves` and the `clients` setting.
    /// Only the file has one: `RunFolder` gives and takes whole checkpoints.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) table: Option<u64>,
    /// The round's line in the history.
    #[serde(with = "long_text")]
    pub(crate) line: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Best {
    /// The `keep_best` by which it is best.
    pub(crate) goal: String,
    pub(crate) round: u64,
    pub(crate) value: f64,
    /// The checksum of that round's model's file. Version 1 has none.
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

    /// A copy without `roster`, `saves` and `settings`, which are as long as the run has clients.
    pub(crate) fn without_clients(&self) -> Self {
        Self {
            roster: Vec::new(),
            saves: Saves::new(),
            settings: Dict::default(),
            id: self.id.clone(),
            strategy: self.strategy.clone(),
            config: self.config.clone(),
            given: self.given.clone(),
            branch: self.branch.clone(),
            home: self.home.clone(),
            reset: self.reset.clone(),
            best: self.best.clone(),
            line: self.line.clone(),
            ..*self
        }
    }

    pub(super) fn save(&self, path: &Path) -> Result<()> {
        let format = if self.table.is_some() { FORMAT } else { WITHOUT_TABLE };
        format.save(record::to_value(self), path)
    }

    pub(crate) fn open(path: &Path) -> Result<Self> {
        record::from_value(FORMAT.open(path)?.copied()?).map_err(|error| error.in_file(path))
    }
}

/// For `#[serde(with)]`: a text that is kept as bytes, since strings count against the codec's limit.
mod long_text {
    use redpoll_tensor::{Data, record};
    use serde::{Deserializer, Serializer, de};

    pub(super) fn serialize<S: Serializer>(text: &str, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(text.as_bytes())
    }

    pub(super) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<String, D::Error> {
        let bytes =
            record::raw::deserialize::<_, Data>(from)?.into_vec().map_err(de::Error::custom)?;
        String::from_utf8(bytes).map_err(de::Error::custom)
    }
}
