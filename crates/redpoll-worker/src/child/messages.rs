//! What a parent asks of its child: to load, to prepare, or to call. Each gets one `Outcome` back.
//!
//! Both ends are the same build, so the messages carry no version.

use std::path::PathBuf;

use redpoll_tensor::{Data, Value, record};
use serde::{Deserialize, Serialize};

use crate::ServiceOptions;

/// Exactly one of `load`, `prepare` and `call` is there.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct ToChild {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) load: Option<ChildInput>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) prepare: Option<Preparation>,
    pub(super) call: Option<ChildCall>,
    /// Where the child is to write its answer, if that is long.
    #[serde(with = "record::path")]
    pub(super) answer_file: PathBuf,
}

/// What a child makes its service from.
#[derive(Serialize, Deserialize)]
pub struct ChildInput {
    /// The [`Program`](super::Program)'s payload.
    #[serde(with = "record::raw")]
    pub payload: Value,
    /// A file for a stack trace, whose text the parent reports if this process crashes.
    #[serde(with = "record::path")]
    pub crash_log: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Preparation {
    pub(super) options: ServiceOptions,
    #[serde(with = "record::raw")]
    pub(super) opening: Value,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ChildCall {
    pub(super) target: String,
    pub(super) function: String,
    #[serde(with = "record::raw")]
    pub(super) argument: Value,
    /// `None` if the call shares the same value as the one before.
    pub(super) shared: Option<SharedBytes>,
}

/// The encoding of a call's shared value, or where it is. With a `len` of 0, the call has none.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct SharedBytes {
    #[serde(with = "record::raw")]
    pub(super) inline: Option<Data>,
    #[serde(with = "record::path")]
    pub(super) file: PathBuf,
    pub(super) offset: usize,
    pub(super) len: usize,
}
