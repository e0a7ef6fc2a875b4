//! Where an update is made: loads a client's state, calls its hook, and saves the state.
//!
//! This runs in the app's process. The answer goes on through `stages/`, outside that process.

use std::sync::Arc;

use redpoll_tensor::{Value, record};

use super::hooks::{Hooks, guarded, overridden};
use super::messages::{Answer, ClientInput, EVALUATE, RoundInput, TRAIN};
use super::state;
use crate::functions::Functions;
use crate::{App, Context, Description, Fault, Request, Score, Service, ServiceOptions, seeds};

/// The service through which a run calls `app`.
pub fn service(app: App) -> Box<dyn Service + Send> {
    Box::new(ClientService::new(Hooks::new(app)))
}

/// Acts as whichever client a call names.
pub struct ClientService {
    hooks: Arc<Hooks>,
    options: ServiceOptions,
    /// What all calls' contexts have in common.
    context: Context,
    functions: Functions,
}

impl ClientService {
    /// The service of `hooks`, which the coordinator may share.
    pub fn new(hooks: Arc<Hooks>) -> Self {
        let functions = hooks.app.functions.clone();
        Self { hooks, options: <_>::default(), context: Context::default(), functions }
    }
}

impl Service for ClientService {
    fn describe(&self) -> Description {
        let app = &self.hooks.app;
        Description {
            version: app.version.clone(),
            functions: self.functions.own.keys().cloned().collect(),
            trains: app.train.is_some() || app.evaluate.is_some(),
        }
    }

    fn prepare(&mut self, options: ServiceOptions, opening: Value) -> Result<(), Fault> {
        self.context = self.hooks.context(&record::from_value(opening)?, &options, false)?;
        self.options = options;
        Ok(())
    }

    fn call(&mut self, request: Request<'_>) -> Result<Value, Fault> {
        if Functions::is_invocation(&request) {
            return self.functions.serve(request);
        }
        // The model is read into memory, since a hook may keep it after its file has been reused.
        let RoundInput { round, model, config, clients } =
            RoundInput::from_value(request.shared.clone().loaded()?)?;
        let ClientInput { index, accepted, next } = ClientInput::from_value(request.argument)?;
        let (client, dir, is_stamped) = (request.target, &self.options.dir, next.stamp.is_some());
        let before = accepted.map(|save| state::load(dir, client, &save, is_stamped));
        let before = before.transpose()?.unwrap_or_default();
        let mut context = Context {
            client: Some(client.to_owned()),
            index: Some(index),
            clients: clients.unwrap_or(self.context.clients),
            round,
            config: overridden(config, &self.options),
            seed: seeds::for_call(self.context.run_seed, round, seeds::CLIENT, client),
            state: before.clone(),
            ..self.context.clone()
        };
        let (app, mut answer) = (&self.hooks.app, Answer::default());
        match (request.function, &app.train, &app.evaluate) {
            (TRAIN, Some(train), _) => {
                if let Some(update) = guarded(|| train(model, &mut context))? {
                    answer.score = Some(Score { samples: update.samples, metrics: update.metrics });
                    answer.model = Some(update.model.to_value());
                }
                if !Value::are_identical_dicts(&before, &context.state) {
                    state::save(dir, client, &next, context.state)?;
                    (answer.saved, answer.stamped) = (true, is_stamped);
                }
            }
            (EVALUATE, _, Some(evaluate)) => {
                answer.score = guarded(|| evaluate(model, &mut context))?;
            }
            (other, ..) => {
                return Err(Fault::new("Error", &format!("the app has no {other} hook")));
            }
        }
        Ok(Answer { skipped: context.skipped_metrics, ..answer }.into_value())
    }
}
