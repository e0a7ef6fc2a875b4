//! What each client of one call is sent. Clients that get the same share one value.

use std::collections::HashMap;
use std::sync::Arc;

use redpoll_aggregate::Baseline;
use redpoll_runner::Call;
use redpoll_tensor::codec::Encoded;
use redpoll_tensor::{Dict, Model, Value};
use redpoll_worker::client::details::{CUSTOM_EVALUATE, CUSTOM_TRAIN, CallDetails, ReplyLimit};
use redpoll_worker::client::messages::{ClientInput, CompressionRequest, RoundInput};
use redpoll_worker::sent_model::SentModel;

use super::delivery::CallDelivery;
use super::downlink::ModelDescriber;
use super::request::ForClients;
use crate::{Phase, Result};

/// A client's own value of up to this size travels in its call, so that the model is still shared.
const SMALL_VALUE: usize = 32 << 10;

pub(super) struct CallInput {
    pub(super) phase: Phase,
    pub(super) details: CallDetails,
    pub(super) model: ForClients<Model>,
    pub(super) value: ForClients<Value>,
    /// What updates are checked against, unless they may be any values.
    pub(super) baseline: Option<ForClients<Baseline>>,
    /// The clients that the call names, by their indices in the roster.
    pub(super) named: Option<Vec<usize>>,
    /// Whether it waits until an open roster has as many workers as the run wants.
    pub(super) waits: bool,
    pub(super) delivery: CallDelivery,
    pub(super) compress: Option<CompressionRequest>,
}

/// What all of a try's clients are told.
pub(super) struct TrySettings {
    pub(super) round: u64,
    pub(super) config: Dict,
    pub(super) clients: Option<usize>,
    pub(super) max_reply: usize,
    /// Whether all workers of the call are known to take a model whose tied tensors are sent once.
    pub(super) sends_ties_once: bool,
    pub(super) models: ModelDescriber,
}

/// What several clients of a call are sent alike.
#[derive(Clone)]
pub(super) struct SharedInput {
    pub(super) value: Arc<Value>,
    pub(super) model: Option<Arc<SentModel>>,
    pub(super) limit: ReplyLimit,
}

/// One client's part of a call.
pub(super) struct ClientShare {
    pub(super) shared: SharedInput,
    pub(super) own_value: Option<Value>,
}

impl SharedInput {
    pub(super) fn into_call(
        self,
        id: usize,
        client: &str,
        function: &'static str,
        own: ClientInput,
    ) -> Call {
        let Self { value: shared, model, limit } = self;
        Call {
            id,
            target: client.into(),
            function,
            argument: own.into_value(),
            shared,
            model,
            limit,
        }
    }
}

impl CallInput {
    /// What the timeline and the live status call it: its hook, or its step of a secure sum.
    pub(super) fn name(&self) -> &'static str {
        match &self.delivery {
            CallDelivery::Step(step) => step.function,
            _ => self.phase.name(),
        }
    }

    /// The name under which workers are called: the hook's own, if a released worker can serve it.
    pub(super) fn function(&self, settings: &TrySettings) -> &'static str {
        let is_plain_model = |model: &Arc<Model>| {
            model.is_of_version_1()
                && (!settings.sends_ties_once || model.layout().tied_names().is_empty())
        };
        let is_plain = self.details.can_be_ignored()
            && self.compress.is_none()
            && self.value.for_all().is_some_and(|value| matches!(**value, Value::None))
            && match &self.model {
                ForClients::All(model) => is_plain_model(model),
                ForClients::Each(models) => models.values().all(is_plain_model),
            };
        match self.phase {
            Phase::Train if !is_plain => CUSTOM_TRAIN,
            Phase::Evaluate if !is_plain => CUSTOM_EVALUATE,
            phase => phase.name(),
        }
    }

    /// A further request to the `named` clients of this call.
    pub(super) fn followed_by(&self, delivery: CallDelivery, named: Vec<usize>) -> Self {
        let (model, value) = (ForClients::All(Arc::default()), ForClients::All(Arc::default()));
        let (phase, details, named) = (self.phase, self.details.clone(), Some(named));
        Self {
            phase,
            details,
            model,
            value,
            baseline: None,
            named,
            waits: false,
            delivery,
            compress: None,
        }
    }

    /// What is sent, where all clients get the same.
    pub(super) fn shared_by_all(&self, settings: &TrySettings) -> Result<SharedInput> {
        self.shared(self.model.of(""), Some(self.value.of("")), settings)
    }

    /// The part of each of `clients`.
    pub(super) fn shares<'a>(
        &self,
        clients: impl Iterator<Item = &'a str>,
        settings: &TrySettings,
    ) -> Result<Vec<ClientShare>> {
        let (mut made, mut shares) = (HashMap::new(), Vec::new());
        for client in clients {
            let (model, value) = (self.model.of(client), self.value.of(client));
            let is_own =
                self.value.for_all().is_none() && Encoded::new(value)?.size() <= SMALL_VALUE;
            let shared_value = (!is_own).then_some(value);
            let key = (Arc::as_ptr(model), shared_value.map(Arc::as_ptr));
            if let std::collections::hash_map::Entry::Vacant(entry) = made.entry(key) {
                entry.insert(self.shared(model, shared_value.map(|value| &**value), settings)?);
            }
            shares.push(ClientShare {
                shared: made[&key].clone(),
                own_value: is_own.then(|| (**value).clone()),
            });
        }
        Ok(shares)
    }

    /// `value` is `None` if each client has a small one of its own.
    fn shared(
        &self,
        model: &Model,
        value: Option<&Value>,
        settings: &TrySettings,
    ) -> Result<SharedInput> {
        let value_size = value.map(Encoded::new).transpose()?.map_or(SMALL_VALUE, |it| it.size());
        let sent = Encoded::new(&model.to_value())?.size() + value_size;
        let limit = ReplyLimit { sent, max_reply: settings.max_reply };
        let input = RoundInput {
            round: settings.round,
            model: model.clone(),
            extra: value.cloned().unwrap_or_default(),
            config: settings.config.clone(),
            clients: settings.clients,
            call: self.details.clone(),
            limit: Some(limit),
            compress: self.compress.clone(),
        };
        let value = input.into_value(settings.sends_ties_once);
        Ok(SharedInput {
            model: settings.models.describe(&value, Some(model))?,
            value: value.into(),
            limit,
        })
    }
}
