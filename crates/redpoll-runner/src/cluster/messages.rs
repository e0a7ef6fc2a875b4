//! What a coordinator and its hosts say to each other. Both are the same release, so there is no version.

use std::time::Duration;

use redpoll_tensor::codec::{Encoded, decode};
use redpoll_tensor::{Data, Value, record};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Result;

/// A batch of calls, or of their answers, ends at the one that takes it past this size.
pub(super) const BATCH_BYTES: usize = 4 << 20;

/// Tells a host to start its child. The answer is an `Outcome`.
#[derive(Serialize, Deserialize)]
pub(super) struct HostSetup {
    pub(super) threads: usize,
    pub(super) device: String,
    pub(super) hash_seed: String,
    #[serde(with = "record::raw")]
    pub(super) opening: Value,
    pub(super) deadline: Option<Duration>,
}

/// One call of a batch.
#[derive(Serialize, Deserialize)]
pub(super) struct BatchCall {
    pub(super) target: String,
    pub(super) function: String,
    #[serde(with = "record::raw")]
    pub(super) argument: Value,
    /// The name of the file with the client's accepted state, and that file's content.
    pub(super) reads: Option<String>,
    #[serde(with = "record::raw")]
    pub(super) state: Option<Data>,
    /// The name of the file that the call may make.
    pub(super) writes: String,
}

/// The answers to a batch's calls, or to the first few of them.
#[derive(Serialize, Deserialize)]
pub(super) struct BatchAnswers {
    pub(super) answers: Vec<BatchAnswer>,
    /// Whether the host can take another batch without being set up again.
    pub(super) is_ready: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct BatchAnswer {
    #[serde(with = "record::raw")]
    pub(super) outcome: Value,
    /// The content of the file that the call has made.
    #[serde(with = "record::raw")]
    pub(super) state: Option<Data>,
    pub(super) took: Duration,
    /// As in [`Reply`](crate::Reply).
    pub(super) is_first: bool,
}

pub(super) fn value_to_bytes(value: &Value) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    Encoded::new(value)?.append_to(&mut bytes)?;
    Ok(bytes)
}

pub(super) fn to_bytes(message: &impl Serialize) -> Result<Vec<u8>> {
    value_to_bytes(&record::to_value(message))
}

pub(super) fn from_bytes<T: DeserializeOwned>(bytes: &Data) -> Result<T> {
    Ok(record::from_value(decode(bytes)?)?)
}
