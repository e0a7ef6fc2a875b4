//! `ServerCall`: what a round sends in one call, and to whom.

use std::collections::BTreeMap;
use std::sync::Arc;

use redpoll_sys::text;
use redpoll_tensor::{Model, Value};

use crate::{Error, Result};

/// The same thing for all clients, or each one's own.
#[derive(Clone)]
pub(super) enum ForClients<T> {
    All(Arc<T>),
    Each(BTreeMap<String, Arc<T>>),
}

impl<T> ForClients<T> {
    fn each(own: impl IntoIterator<Item = (impl Into<String>, impl Into<Arc<T>>)>) -> Self {
        Self::Each(own.into_iter().map(|(client, it)| (client.into(), it.into())).collect())
    }

    /// The item for `client`. If each client has its own, `client` must be one of
    /// [`ServerCall::named_clients`].
    pub(super) fn of(&self, client: &str) -> &Arc<T> {
        match self {
            Self::All(same) => same,
            Self::Each(own) => &own[client],
        }
    }

    pub(super) fn for_all(&self) -> Option<&Arc<T>> {
        if let Self::All(same) = self { Some(same) } else { None }
    }

    fn clients(&self) -> Option<Vec<&String>> {
        if let Self::Each(own) = self { Some(own.keys().collect()) } else { None }
    }
}

/// What a [`Server`](super::Server) sends, and to whom. A [`Model`] or a [`Value`] alone converts into one.
#[derive(Clone)]
pub struct ServerCall {
    pub(super) model: ForClients<Model>,
    pub(super) value: ForClients<Value>,
    clients: Option<Vec<String>>,
    pub(super) is_checked: bool,
}

impl Default for ServerCall {
    fn default() -> Self {
        let (model, value) = (ForClients::All(Arc::default()), ForClients::All(Arc::default()));
        Self { model, value, clients: None, is_checked: true }
    }
}

impl From<Model> for ServerCall {
    fn from(model: Model) -> Self {
        Self { model: ForClients::All(model.into()), ..Self::default() }
    }
}

impl From<Value> for ServerCall {
    fn from(value: Value) -> Self {
        Self::default().with_value(value)
    }
}

impl ServerCall {
    /// A call that gives each of these clients a model of its own, and goes to those clients. Clients
    /// that share an `Arc` share the work of sending it.
    pub fn each_model(
        models: impl IntoIterator<Item = (impl Into<String>, impl Into<Arc<Model>>)>,
    ) -> Self {
        Self { model: ForClients::each(models), ..Self::default() }
    }

    /// Sets a query's value, or what a hook finds as [`Context::extra`](redpoll_worker::Context::extra).
    pub fn with_value(self, value: impl Into<Value>) -> Self {
        Self { value: ForClients::All(Arc::new(value.into())), ..self }
    }

    /// Gives each of these clients a value of its own, and sends the call to those clients.
    pub fn with_each_value(
        self,
        values: impl IntoIterator<Item = (impl Into<String>, impl Into<Arc<Value>>)>,
    ) -> Self {
        Self { value: ForClients::each(values), ..self }
    }

    /// Sends the call to these clients only.
    pub fn to(self, clients: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { clients: Some(clients.into_iter().map(Into::into).collect()), ..self }
    }

    /// Lets updates be any values. They are then not compared with the model, and can't be aggregated.
    pub fn unchecked(self) -> Self {
        Self { is_checked: false, ..self }
    }

    /// The clients that the call names, if it names any. Each has a model and a value.
    pub(super) fn named_clients(&self) -> Result<Option<Vec<&String>>> {
        let own = [("model", self.model.clients()), ("extra or value", self.value.clients())];
        let own: Vec<_> =
            own.into_iter().filter_map(|(what, names)| Some((what, names?))).collect();
        let named: Vec<_> = match &self.clients {
            Some(clients) => clients.iter().collect(),
            None if own.is_empty() => return Ok(None),
            None => own
                .iter()
                .map(|(_, names)| names)
                .max_by_key(|it| it.len())
                .cloned()
                .unwrap_or_default(),
        };
        for (what, names) in own {
            if let Some(client) = named.iter().find(|client| names.binary_search(client).is_err()) {
                let client = text::line(client);
                return Err(Error::Invalid(format!("Each has no {what} for client {client}")));
            }
        }
        Ok(Some(named))
    }
}
