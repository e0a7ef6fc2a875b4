//! What a run says to its clients, as `docs/formats.md` describes it.

use redpoll_privacy::Digest;
use redpoll_privacy::masking::CallId;
use redpoll_privacy::terms::PrivacyTerms;
use redpoll_sys::Result;
use redpoll_tensor::{Dict, Home, Model, Value, record};
use serde::{Deserialize, Serialize};

use super::details::{CallDetails, ReplyLimit};
use super::save::Save;
use crate::Seeding;

/// What a worker hears once, before its first call.
#[derive(Serialize, Deserialize)]
pub struct Opening {
    /// The run's seed.
    #[serde(with = "record::all_bits")]
    pub seed: u64,
    /// The size of the roster.
    pub clients: usize,
    /// The config that the run was given. Assignments are left out, so that `setup` does the same
    /// whenever a worker starts.
    #[serde(with = "record::raw")]
    pub config: Dict,
    /// The least secret seeding that clients may use. A site sets it for its own clients.
    #[serde(default)]
    pub seeding: Seeding,
    /// The run's privacy terms, if it has any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub terms: Option<PrivacyTerms>,
}

/// The value that calls share.
#[allow(missing_docs)]
pub struct RoundInput {
    pub round: u64,
    /// The model, which is empty for a query.
    pub model: Model,
    /// What is sent beside the model, or a query's value.
    pub extra: Value,
    pub config: Dict,
    /// The size of a roster that has grown since the opening.
    pub clients: Option<usize>,
    pub call: CallDetails,
    /// The first release sends none.
    pub limit: Option<ReplyLimit>,
    pub compress: Option<CompressionRequest>,
}

/// How a client is to compress its update.
#[derive(Clone, Serialize, Deserialize)]
pub struct CompressionRequest {
    /// The scheme's text.
    pub scheme: String,
    /// Globs of more tensors that stay exact.
    pub buffers: Vec<String>,
    /// The round since which the run has had error feedback without a break. A client drops feedback from before it.
    pub since: u64,
}

#[derive(Serialize, Deserialize)]
struct RoundRecord {
    round: u64,
    #[serde(with = "record::raw")]
    model: Value,
    clients: Option<usize>,
    #[serde(with = "record::raw")]
    config: Dict,
    #[serde(with = "record::raw", default)]
    extra: Value,
    call: Option<CallDetails>,
    limit: Option<ReplyLimit>,
    #[serde(skip_serializing_if = "Option::is_none")]
    compress: Option<CompressionRequest>,
}

impl RoundInput {
    /// The form in which it travels. With `has_ties_once`, tied tensors travel once, which the first release
    /// can't read.
    pub fn into_value(self, has_ties_once: bool) -> Value {
        let Self { round, model, extra, config, clients, call, limit, compress } = self;
        let model = if has_ties_once { model.to_short_record() } else { model.to_record() };
        let (model, extra) = (on_the_cpu(model), on_the_cpu(extra));
        let call = (call != CallDetails::default()).then_some(call);
        record::to_value(&RoundRecord {
            round,
            model,
            clients,
            config,
            extra,
            call,
            limit,
            compress,
        })
    }

    pub(crate) fn from_value(value: Value) -> Result<Self> {
        let RoundRecord { round, model, clients, config, extra, call, limit, compress } =
            record::from_value(value)?;
        let (model, call) = (Model::from_record(model)?, call.unwrap_or_default());
        Ok(Self { round, model, extra, config, clients, call, limit, compress })
    }

    /// The details in the `shared` value of a call.
    pub(crate) fn details_in(shared: &Value) -> CallDetails {
        let details = entry(shared, "call").and_then(|call| record::from_value(call.clone()).ok());
        details.unwrap_or_default()
    }

    pub(crate) fn limit_in(shared: &Value) -> Option<ReplyLimit> {
        record::from_value(entry(shared, "limit")?.clone()).ok()
    }
}

/// The entry `name` of `record`, if that is a dict which has it.
pub fn entry<'a>(record: &'a Value, name: &str) -> Option<&'a Value> {
    if let Value::Dict(fields) = record { fields.get(name) } else { None }
}

/// `value` as clients get it. The coordinator's devices mean nothing to them.
fn on_the_cpu(mut value: Value) -> Value {
    for leaf in value.leaves_mut() {
        if let Value::Tensor(tensor) = leaf
            && matches!(tensor.spec().home(), Home::Torch(Some(_)))
        {
            *tensor = tensor.clone().at_home(Home::Torch(None));
        }
    }
    value
}

/// What workers hear at a run's end, beside the model.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RunEnding {
    /// The run's last committed round. The first release sends only the model.
    pub round: u64,
    /// The round that the loop was to reach.
    pub last: u64,
    /// Which copy of the run it is.
    pub branch: String,
    /// The round of the model, if that is an earlier one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model_round: Option<u64>,
}

impl RunEnding {
    /// The form in which it travels with `model`.
    pub fn with_model(&self, model: Model) -> Value {
        let mut result = on_the_cpu(model.to_record());
        if let (Value::Dict(entries), Value::Dict(own)) = (&mut result, record::to_value(self)) {
            entries.extend(own);
        }
        result
    }
}

/// The argument of one client's call.
pub struct ClientInput {
    /// The client's index in the roster.
    pub index: usize,
    /// The last of its saves of state that the run has accepted.
    pub accepted: Option<Save>,
    /// The save that it is to make, if its state changes.
    pub next: Save,
    /// An extra or a query's value of its own, in place of the shared one.
    pub extra: Option<Value>,
    /// What tells a protected call from all others.
    pub id: Option<CallId>,
    /// The secret behind `ctx.private`. On a real worker it is the guard's, never the coordinator's.
    pub steps_key: Option<Digest>,
    /// Whether a guard journals the reply. A state that depends on noise is then the guard's to save.
    pub is_guarded: bool,
    /// In an asynchronous run, how often the client has been called before. It stands for the call's number.
    pub count: Option<u64>,
}

#[derive(Serialize, Deserialize)]
struct ClientRecord {
    index: usize,
    /// How many saves have been accepted. The first release sends and reads only this.
    saves: u64,
    accepted: Option<Save>,
    next: Option<Save>,
    #[serde(with = "record::raw", default, skip_serializing_if = "Option::is_none")]
    extra: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<CallId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    steps_key: Option<Digest>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_guarded: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    count: Option<u64>,
}

impl ClientInput {
    /// The form in which it travels.
    pub fn into_value(self) -> Value {
        let Self { index, accepted, next, extra, id, steps_key, is_guarded, count } = self;
        let (saves, next, extra) =
            (next.number.saturating_sub(1), Some(next), extra.map(on_the_cpu));
        record::to_value(&ClientRecord {
            index,
            saves,
            accepted,
            next,
            extra,
            id,
            steps_key,
            is_guarded,
            count,
        })
    }

    /// Reads what [`ClientInput::into_value`] gave, in any release.
    pub fn from_value(value: Value) -> Result<Self> {
        let ClientRecord { index, saves, accepted, next, extra, id, steps_key, is_guarded, count } =
            record::from_value(value)?;
        let (accepted, next) = match next {
            Some(next) => (accepted, next),
            None => ((saves > 0).then(|| Save::unstamped(saves)), Save::unstamped(saves + 1)),
        };
        Ok(Self { index, accepted, next, extra, id, steps_key, is_guarded, count })
    }
}
