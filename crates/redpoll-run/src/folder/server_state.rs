//! `resume/server-N`: what a round hook keeps from round to round. A run without any has no such file.

use std::path::Path;

use redpoll_sys::Result;
use redpoll_tensor::codec::sealed::Format;
use redpoll_tensor::{Dict, record};
use serde::{Deserialize, Serialize};

const FORMAT: Format = Format { name: "server state", version: 1 };
pub(super) const PREFIX: &str = "server-";

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct ServerState {
    /// `server.state`.
    #[serde(with = "record::raw")]
    pub(crate) state: Dict,
    /// The state of each strategy that the hook has used beside the run's own, by its text.
    #[serde(with = "record::raw")]
    pub(crate) strategies: Dict,
}

impl ServerState {
    pub(crate) fn is_empty(&self) -> bool {
        self.state.is_empty() && self.strategies.is_empty()
    }

    pub(crate) fn save(&self, path: &Path) -> Result<()> {
        FORMAT.save(record::to_value(self), path)
    }

    pub(super) fn open(path: &Path) -> Result<Self> {
        record::from_value(FORMAT.open(path)?.copied()?).map_err(|error| error.in_file(path))
    }
}
