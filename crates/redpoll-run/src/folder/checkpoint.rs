//! `resume/checkpoint`: the record of the last committed round.

use std::path::Path;
use std::sync::Arc;

use redpoll_privacy::terms::PrivacyTerms;
use redpoll_sys::Result;
use redpoll_tensor::codec::sealed::Format;
use redpoll_tensor::{Dict, record};
use redpoll_worker::apps::AppIdentity;
use serde::{Deserialize, Serialize};

use super::last_round::BeyondTheLine;
use super::model_form::ModelForm;
use crate::Settings;
use crate::privacy::PrivacyProgress;
use crate::saves::Saves;
use crate::simulated_time::SimulatedTime;

const FORMAT: Format = Format { name: "checkpoint", version: 6 };

/// For a run that has neither calls under way nor feedback.
const WITHOUT_CALLS: Format = Format { version: 5, ..FORMAT };
/// For such a run without privacy. A release that knows no ledger refuses any other.
const WITHOUT_PRIVACY: Format = Format { version: 4, ..FORMAT };

/// All that resuming needs, beside the round's model and the state of its strategy, server and clients.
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
    /// The settings that the round was run with.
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
    pub(crate) saves: Arc<Saves>,
    /// What the slots of this history's saves start with.
    #[serde(default)]
    pub(crate) branch: String,
    /// A hash of the folder's path when it got its branch. At any other path the folder is a copy.
    pub(crate) home: Option<String>,
    /// The entries of `reset_state` that have been applied, and are still given.
    #[serde(default)]
    pub(crate) reset: Vec<String>,
    pub(crate) best: Option<Best>,
    /// How many evaluations there have been since the best.
    #[serde(default)]
    pub(crate) since_best: u64,
    /// Whether the round is to be kept whole.
    #[serde(default)]
    pub(crate) is_kept: bool,
    /// Each app that the coordinator has had, with the first round that it has run.
    #[serde(default)]
    pub(crate) apps: Vec<(u64, AppIdentity)>,
    /// The id of each run that this one is a fork of, and the round; its parent first.
    #[serde(default)]
    pub(crate) forked_from: Vec<(String, u64)>,
    /// The form of the model, if that need not be the form of `init`'s.
    pub(crate) form: Option<ModelForm>,
    /// Whether `init` has used its server. It has then been committed as round 0, and is not called again.
    #[serde(default)]
    pub(crate) has_init: bool,
    /// Whether the round has a file with the server's state.
    #[serde(default)]
    pub(crate) has_server_state: bool,
    /// Whether the round has a file with the calls under way.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_calls: bool,
    /// The earlier rounds whose models those calls started from, each with its file's checksum.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) starting_models: Vec<(u64, u32)>,
    /// Whether the round has a file with the feedback of `compress_down`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_feedback: bool,
    /// The round since which `compress` has had error feedback, if it has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) feedback_since: Option<u64>,
    /// Whether the round hook has made this round the run's last.
    #[serde(default)]
    pub(crate) is_last: bool,
    pub(crate) clock: Option<SimulatedTime>,
    #[serde(default)]
    pub(crate) beyond_the_line: BeyondTheLine,
    /// The run's terms and what it has spent. A run with terms saves a checkpoint for this field and its
    /// id, before it has committed anything.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) privacy: Option<PrivacyProgress>,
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

    /// Whether it has been written to a folder, as a round or an `init` that has used its server is.
    pub(crate) fn is_committed(&self) -> bool {
        self.has_line() || self.has_init
    }

    /// Whether its round is in the history. Round 0 is only if it has been scored.
    pub(crate) fn has_line(&self) -> bool {
        self.round > 0 || !self.line.is_empty()
    }

    /// The checksum of the model of `round`, if that is its own or a starting one.
    pub(crate) fn checksum_of(&self, round: u64) -> Option<u32> {
        let own = self.is_committed().then_some((self.round, self.checksum));
        self.starting_models.iter().chain(&own).find(|(of, _)| *of == round).map(|(_, sum)| *sum)
    }

    /// The ids of `forked_from`.
    pub(crate) fn ancestors(&self) -> Vec<String> {
        self.forked_from.iter().map(|(id, _)| id.clone()).collect()
    }

    /// The terms that it was saved under.
    pub(crate) fn terms(&self) -> PrivacyTerms {
        self.privacy.as_ref().map(|it| it.terms.clone()).unwrap_or_default()
    }

    /// A copy without `roster`, `saves` and `settings`, which are as long as the run has clients.
    pub(crate) fn without_clients(&self) -> Self {
        Self {
            roster: Vec::new(),
            saves: Arc::default(),
            settings: Dict::default(),
            id: self.id.clone(),
            strategy: self.strategy.clone(),
            config: self.config.clone(),
            given: self.given.clone(),
            branch: self.branch.clone(),
            home: self.home.clone(),
            reset: self.reset.clone(),
            best: self.best.clone(),
            apps: self.apps.clone(),
            forked_from: self.forked_from.clone(),
            form: self.form.clone(),
            starting_models: self.starting_models.clone(),
            beyond_the_line: self.beyond_the_line.clone(),
            line: self.line.clone(),
            privacy: self.privacy.clone(),
            ..*self
        }
    }

    pub(super) fn save(&self, path: &Path) -> Result<()> {
        let format = match self.privacy {
            _ if self.has_calls || self.has_feedback || self.feedback_since.is_some() => FORMAT,
            Some(_) => WITHOUT_CALLS,
            None => WITHOUT_PRIVACY,
        };
        match self.privacy {
            // The saves tell which clients have trained, so only the owner may read the file.
            Some(_) => format.save_private(record::to_value(self), path),
            None => format.save(record::to_value(self), path),
        }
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
