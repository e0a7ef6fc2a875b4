//! `Label`: how errors name an update or a model.

use std::fmt;
use std::path::PathBuf;

use redpoll_sys::text;

/// What messages call a model.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Label {
    Peer(String),
    Index(usize),
    File(PathBuf),
    Model,
}

impl Label {
    pub(crate) fn name(&self) -> String {
        match self {
            Self::Peer(name) => name.clone(),
            Self::Index(index) => index.to_string(),
            Self::File(path) => path.to_string_lossy().into_owned(),
            Self::Model => self.to_string(),
        }
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Peer(name) => write!(f, "the update of {}", text::line(name)),
            Self::Index(index) => write!(f, "update {index}"),
            Self::File(path) => f.write_str(&text::path(path)),
            Self::Model => f.write_str("the model"),
        }
    }
}
