//! What a run with privacy terms and its sites say to each other, as `docs/formats.md` describes it.

use redpoll_privacy::masking::{CallId, Ticket, TicketList};
use redpoll_privacy::terms::PrivacyTerms;
use redpoll_privacy::{Digest, FieldHasher};
use redpoll_sys::Result;
use redpoll_tensor::{Data, Value, record};
use serde::{Deserialize, Serialize};

use super::details::hook_of;
use super::messages::entry;

/// The type of the failure with which a site says that its budget is spent, and the start of its text.
pub const BUDGET_SPENT: &str = "BudgetSpent";

/// The keys of a call's shared value that grow with an open roster.
const ROSTER_KEYS: [&str; 2] = ["roster", "clients"];

/// What a site needs, beside the terms, to encode its reply. It is the entry `encoding` of a call's
/// shared value.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct EncodingSettings {
    /// The run's `max_samples`.
    pub max_samples: Option<u64>,
    /// The run's `buffers`.
    pub buffers: Vec<String>,
    /// The norm to which an update is clipped, under privacy.
    pub clip: f64,
}

/// The terms in a run's `opening`.
pub(crate) fn terms_in(opening: &Value) -> Result<PrivacyTerms> {
    entry(opening, "terms").cloned().map_or(Ok(PrivacyTerms::default()), record::from_value)
}

/// The hash of a call of `function` with this `shared` value, without the roster.
pub fn call_digest(function: &str, shared: &Value) -> Result<Digest> {
    let mut shared = shared.clone();
    if let Value::Dict(entries) = &mut shared {
        ROSTER_KEYS.iter().for_each(|key| drop(entries.shift_remove(*key)));
    }
    Ok(FieldHasher::new("call").bytes(hook_of(function)).value(&shared)?.digest())
}

/// The hash of all that a site's reply may depend on, beside its own name, data and state: the `call`,
/// the app's `version`, the run's `opening` with its seed and terms, and the `roster`.
pub fn request_digest(
    call: &Digest,
    version: &str,
    opening: &Value,
    roster: &[String],
) -> Result<Digest> {
    let hasher = FieldHasher::new("request").bytes(call).bytes(version).value(opening)?;
    Ok(roster.iter().fold(hasher, FieldHasher::bytes).digest())
}

/// What a site says back to a protected call. An answer with neither a ticket nor words sits the call out.
#[derive(Default, Serialize, Deserialize)]
pub struct ProtectedAnswer {
    /// Under secure aggregation.
    pub ticket: Option<Ticket>,
    /// The layout that the ticket has the hash of.
    #[serde(with = "record::raw", default)]
    pub layout: Value,
    /// Without secure aggregation, the noised vector.
    #[serde(with = "record::raw", default)]
    pub words: Option<Data>,
    /// Whether it has made the save that it was told to make.
    pub saved: bool,
}

/// The shared value of `mask`. The answer is the upload, as bytes.
#[derive(Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct MaskRequest {
    /// For the audit.
    pub round: u64,
    pub id: CallId,
    pub list: TicketList,
}

/// The shared value of `open`. The answer is the key of the private mask, as bytes.
#[derive(Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct OpenRequest {
    /// For the audit.
    pub round: u64,
    pub id: CallId,
    /// The hash of the list.
    pub list: Digest,
}
