//! A run's calls outside of its rounds: queries and evaluations, which change no state.

use std::collections::BTreeMap;

use redpoll_aggregate::Metrics;
use redpoll_tensor::{Home, Model};

use crate::server::{Replies, Server, ServerCall};
use crate::{Error, Result, Run};

/// What stands for the run's own model in a [`CrossEvaluation`].
const GLOBAL: &str = "global";

/// The result of [`Run::cross_evaluate`]: metrics by the model's owner, and then by the client whose
/// data has scored that model. The owner `global` stands for the model that the clients started from.
pub type CrossEvaluation = BTreeMap<String, BTreeMap<String, Metrics>>;

impl Run {
    /// Calls the query `name`: on the clients that `call` names, or else on all. It changes no state.
    ///
    /// Between the rounds of a loop it uses the loop's workers. At other times it starts workers for
    /// this call alone.
    pub fn ask(&mut self, name: &str, call: impl Into<ServerCall>) -> Result<Replies> {
        let subject = format!("query {}", redpoll_sys::text::line(name));
        self.aside(&subject, 0, |server, _| server.ask(name, call))
    }

    /// Has all clients score `model`, or else the run's. It changes no state.
    ///
    /// If `model` has the names and shapes of the run's model, as one from the run's files does, it is
    /// given the same container and the same framework's tensors.
    pub fn evaluate(&mut self, model: Option<Model>) -> Result<Replies> {
        self.aside("evaluate", 0, |server, own| server.evaluate(in_form_of(server, own, model)?))
    }

    /// Has each client train `model`, or else the run's, and has all clients score each result and
    /// that model itself. It changes no state.
    pub fn cross_evaluate(&mut self, model: Option<Model>) -> Result<CrossEvaluation> {
        if self.terms().any() {
            return Err(Error::Invalid(format!(
                "cross_evaluate needs each client's model, and the run has {}",
                self.terms()
            )));
        }
        self.aside("cross_evaluate", 1, |server, own| {
            cross(server, in_form_of(server, own, model)?)
        })
    }
}

/// `model` in the form of the run's `own` model, as far as the two match. Without a `model`, it is
/// `own`.
fn in_form_of(server: &Server, own: Option<&Model>, model: Option<Model>) -> Result<Model> {
    let (own, model) = match (own, model) {
        (Some(own), Some(model)) if own.any_value().or(model.any_value()).is_none() => (own, model),
        (_, Some(model)) => return Ok(model),
        (Some(own), None) => return Ok(own.clone()),
        (None, None) => return Err(crate::resume::no_model()),
    };
    let torch =
        own.layout().iter().map(|(_, spec)| spec.home()).find(|it| matches!(it, Home::Torch(_)));
    Ok(match model.paired_with(own.layout()) {
        Ok(data) => own.with_data(data),
        Err(how) => {
            server.record(|round, _| {
                round.warnings.push(format!("the model differs from the app's own: {how}"));
                Ok(())
            })?;
            model.rehomed(|_, home| torch.unwrap_or(home).clone())
        }
    })
}

fn cross(server: &Server, model: Model) -> Result<CrossEvaluation> {
    if server.clients()?.iter().any(|client| client == GLOBAL) {
        let why = format!("a client is called {GLOBAL}, which stands for the run's model here");
        return Err(Error::Invalid(why));
    }
    let scores_of = |model: Model| -> Result<BTreeMap<String, Metrics>> {
        let replies = server.evaluate(model)?;
        let own = |client: String| Ok(replies.score(&client)?.map(|score| (client, score.metrics)));
        replies.clients()?.into_iter().map(own).filter_map(Result::transpose).collect()
    };
    let mut table = CrossEvaluation::from([(GLOBAL.into(), scores_of(model.clone())?)]);
    let call = ServerCall::from(model.clone());
    let trained =
        server.train(if model.any_value().is_some() { call.unchecked() } else { call })?;
    for client in trained.clients()? {
        if let Some(update) = trained.update(&client)? {
            table.insert(client, scores_of(update.model)?);
        }
    }
    Ok(table)
}
