//! What sets a call apart from the plain `train` and `evaluate` that every release understands.

use serde::{Deserialize, Serialize};

/// The name under which a client's `train` hook is called.
pub const TRAIN: &str = "train";
/// The name under which its `evaluate` hook is called.
pub const EVALUATE: &str = "evaluate";
/// The name under which any of its queries is called.
pub const QUERY: &str = "query";
/// `train` with details or an extra. A worker of the first release would ignore those, but refuses this name.
pub const CUSTOM_TRAIN: &str = "train/2";
/// The same for `evaluate`.
pub const CUSTOM_EVALUATE: &str = "evaluate/2";

/// `train`, whose reply the site is to encode, and to noise or to mask, as the run's terms say.
pub const PROTECTED_TRAIN: &str = "train/protected";
/// The same for `evaluate`.
pub const PROTECTED_EVALUATE: &str = "evaluate/protected";
/// The same for a query.
pub const PROTECTED_QUERY: &str = "query/protected";
/// Asks for the upload that goes with a ticket. It reaches no hook.
pub const MASK: &str = "mask";
/// Asks for the key of that upload's private mask.
pub const OPEN: &str = "open";

/// Whether a site applies the run's terms to its reply to `function`.
pub fn is_protected(function: &str) -> bool {
    [PROTECTED_TRAIN, PROTECTED_EVALUATE, PROTECTED_QUERY].contains(&function)
}

/// The hook that a call of `function` reaches, as logs and the audit name it.
pub fn hook_of(function: &str) -> &str {
    match function {
        CUSTOM_TRAIN | PROTECTED_TRAIN => TRAIN,
        CUSTOM_EVALUATE | PROTECTED_EVALUATE => EVALUATE,
        PROTECTED_QUERY => QUERY,
        other => other,
    }
}

/// How a client is to treat a call.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CallDetails {
    /// The call's number in its round, which goes into its seed. It is 0 for the round's first `train`
    /// and for the evaluation after the round.
    pub number: u64,
    /// Whether an update may be any value.
    pub unchecked: bool,
    /// Whether changes of the client's state are dropped.
    pub discards_state: bool,
    /// The name of the query.
    pub query: Option<String>,
    /// Whether the run's strategy is FedNova, so that a site normalises its own clients' steps too.
    pub fednova: bool,
}

impl CallDetails {
    /// Whether a worker that ignores the details still does what is meant. A site that ignores
    /// `fednova` counts as one client, which is valid too.
    pub fn can_be_ignored(&self) -> bool {
        *self == Self { fednova: self.fednova, ..Self::default() }
    }
}

/// How large a reply may be.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ReplyLimit {
    /// The bytes of the model and the extra that the client was sent.
    pub sent: usize,
    /// The bytes that a reply may take beyond those.
    pub max_reply: usize,
}

impl ReplyLimit {
    /// The most bytes of a reply's model, extra and pooled metrics.
    pub fn bytes(self) -> usize {
        self.sent.saturating_add(self.max_reply)
    }

    /// The most items in them, each of which takes about 64 bytes once it is decoded.
    pub fn items(self) -> usize {
        (self.bytes() / 64).max(1 << 20)
    }
}
