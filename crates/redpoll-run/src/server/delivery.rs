//! What is sent in a call under privacy terms, and what is kept of its replies.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use redpoll_aggregate::Update;
use redpoll_privacy::Digest;
use redpoll_privacy::masking::{CallId, Ticket};
use redpoll_privacy::words::ReplyLayout;
use redpoll_tensor::{KeptValue, Value};
use redpoll_worker::client::details::ReplyLimit;
use redpoll_worker::sent_model::SentModel;
use redpoll_worker::stages::CallEncoding;

/// What a call's clients are sent.
#[derive(Default)]
pub(super) enum CallDelivery {
    /// A hook's input, made anew for each try.
    #[default]
    Plain,
    /// A hook's input under the run's terms, which is the same in each try.
    Protected(Arc<ProtectedCall>),
    /// A request that follows a ticket.
    Step(StepCall),
}

pub(super) struct ProtectedCall {
    pub(super) function: &'static str,
    pub(super) shared: Arc<Value>,
    pub(super) model: Option<Arc<SentModel>>,
    /// The limit on the hook's answer.
    pub(super) limit: ReplyLimit,
    pub(super) encoding: CallEncoding,
    /// Whether the sites encode their answers. If not, the coordinator does.
    pub(super) is_at_sites: bool,
    pub(super) id: CallId,
    pub(super) request: Digest,
    /// How many names of the roster the request has.
    pub(super) roster: usize,
    /// Under privacy, its place in the ledger.
    pub(super) place: u64,
    /// Whether its clients have drawn lots, so that it goes on with whoever has succeeded.
    pub(super) has_lots: bool,
}

/// `mask` or `open`, whose answer is so many `bytes`.
pub(super) struct StepCall {
    pub(super) function: &'static str,
    /// For each client, by its index.
    pub(super) shared: HashMap<usize, Arc<Value>>,
    pub(super) bytes: usize,
}

impl CallDelivery {
    /// Whether the call ends well even if it lacks its quorum.
    pub(super) fn may_fall_short(&self) -> bool {
        match self {
            Self::Plain => false,
            Self::Protected(call) => call.has_lots,
            Self::Step(_) => true,
        }
    }
}

/// One client's part in a sum.
pub(super) struct SumPart {
    /// The hashes of its request and of its layout, which all in the sum must share.
    pub(super) form: (Digest, Digest),
    pub(super) ticket: Option<Ticket>,
    /// Its bytes, unless it has a ticket or is a zero that needs no noise.
    pub(super) words: KeptValue,
}

/// What has come of a call under privacy terms.
#[derive(Default)]
pub(super) struct CallSum {
    /// By the clients' indices, until they have been added up.
    pub(super) contributions: BTreeMap<usize, SumPart>,
    /// The layouts of the contributions, by their hashes.
    pub(super) layouts: HashMap<Digest, ReplyLayout>,
    /// The mean and the sums, unless there are no replies.
    pub(super) update: Option<Update>,
    /// Whether it has noise. Nothing else of the call may then be shown.
    pub(super) is_noised: bool,
}
