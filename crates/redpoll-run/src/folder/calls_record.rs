//! `resume/calls-N`: the calls that an asynchronous run had under way when it committed round N.
//!
//! It has no results. A resumed run makes those calls again, from the same models and with the same seeds.

use std::collections::BTreeMap;
use std::path::Path;

use redpoll_sys::Result;
use redpoll_tensor::codec::sealed::Format;
use redpoll_tensor::{Dict, record};
use serde::{Deserialize, Serialize};

const FORMAT: Format = Format { name: "record of calls under way", version: 1 };

pub(super) const PREFIX: &str = "calls-";

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct CallsRecord {
    pub(crate) calls: Vec<RecordedCall>,
    /// The rounds in which those calls began.
    pub(crate) starts: Vec<RecordedStart>,
    /// How often each client has been called.
    pub(crate) counts: BTreeMap<String, u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RecordedCall {
    pub(crate) client: String,
    /// The round in which it began, from the model of the round before.
    pub(crate) round: u64,
    /// How often its client had been called before.
    pub(crate) count: u64,
    /// When it ends on the simulated clock.
    pub(crate) end: Option<f64>,
    /// Why it then fails, if that is known already, as from the app's `duration`.
    pub(crate) failure: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct RecordedStart {
    pub(crate) round: u64,
    /// The config of that round's calls.
    #[serde(with = "record::raw")]
    pub(crate) config: Dict,
}

impl CallsRecord {
    pub(crate) fn save(&self, path: &Path) -> Result<()> {
        FORMAT.save(record::to_value(self), path)
    }

    pub(super) fn open(path: &Path) -> Result<Self> {
        record::from_value(FORMAT.open(path)?.copied()?).map_err(|error| error.in_file(path))
    }
}
