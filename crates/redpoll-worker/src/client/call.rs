//! Where an update is made: loads a client's state, calls its hook, and saves the state.
//!
//! This runs in the app's process. The answer goes on through `stages/`, outside that process.

use std::sync::Arc;

use redpoll_privacy::noise::PrivateTraining;
use redpoll_sys::folder::DraftFolder;
use redpoll_sys::{atomic, text};
use redpoll_tensor::{Dict, Model, Value, record};

use super::answer::Answer;
use super::details::{EVALUATE, QUERY, TRAIN, hook_of, is_protected};
use super::export::{ExportInput, export};
use super::hooks::{Hooks, guarded, overridden};
use super::messages::{ClientInput, RoundInput};
use super::state;
use crate::functions::Functions;
use crate::service::EXPORT;
use crate::{
    App, CHECK, Context, Description, Fault, Request, Score, Service, ServiceOptions, seeds,
};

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
    /// The config that the run was given, with the worker's overrides.
    config: Dict,
    functions: Functions,
}

impl ClientService {
    /// The service of `hooks`, which the coordinator may share.
    pub fn new(hooks: Arc<Hooks>) -> Self {
        let functions = hooks.app.functions.clone();
        let (options, context, config) = Default::default();
        Self { hooks, options, context, config, functions }
    }

    fn export(&self, request: Request<'_>) -> Result<(), Fault> {
        let ExportInput { folder, round } = record::from_value(request.argument)?;
        let model = Model::from_record(request.shared.clone().loaded()?)?;
        let mut context = Context {
            client: Some(request.target.to_owned()),
            round,
            config: self.config.clone(),
            seed: seeds::for_call(self.context.run_seed, round, seeds::EXPORT, ""),
            ..self.context.clone()
        };
        let discarded = (context.rank > 0).then(|| DraftFolder::within(atomic::folder_of(&folder)));
        let discarded = discarded.transpose()?;
        export(
            &self.hooks.app,
            model,
            discarded.as_ref().map_or(&folder, DraftFolder::path),
            &mut context,
        )
    }
}

impl Service for ClientService {
    fn describe(&self) -> Description {
        let app = &self.hooks.app;
        Description {
            version: app.version.clone(),
            name: app.name.clone(),
            source: app.source.clone(),
            functions: self.functions.own.keys().cloned().collect(),
            trains: app.train.is_some() || app.evaluate.is_some() || !app.queries.is_empty(),
            exports: app.export.is_some(),
        }
    }

    fn prepare(&mut self, options: ServiceOptions, opening: Value) -> Result<(), Fault> {
        let opening = record::from_value(opening)?;
        self.context = self.hooks.context(&opening, &options, false)?;
        self.config = overridden(opening.config, &options);
        self.options = options;
        Ok(())
    }

    fn call(&mut self, request: Request<'_>) -> Result<Value, Fault> {
        if Functions::is_invocation(&request) {
            return self.functions.serve(request);
        }
        if request.function == CHECK {
            return Ok(Answer::default().into_value());
        }
        if request.function == EXPORT {
            return self.export(request).map(|()| Value::None);
        }
        // The model is read into memory, since a hook may keep it after its file has been reused.
        let RoundInput { round, model, extra, config, clients, mut call, .. } =
            RoundInput::from_value(request.shared.clone().loaded()?)?;
        let ClientInput {
            index,
            accepted,
            next,
            extra: own_extra,
            steps_key,
            is_guarded,
            count,
            ..
        } = ClientInput::from_value(request.argument.loaded()?)?;
        call.number = count.unwrap_or(call.number);
        let (client, dir, is_stamped) = (request.target, &self.options.dir, next.stamp.is_some());
        let before = accepted.map(|save| state::load(dir, client, &save, is_stamped));
        let before = before.transpose()?.unwrap_or_default();
        let mut context = Context {
            client: Some(client.to_owned()),
            index: Some(index),
            clients: clients.unwrap_or(self.context.clients),
            round,
            config: overridden(config, &self.options),
            seed: seeds::for_client(self.context.run_seed, round, call.number, client),
            state: before.clone(),
            extra: own_extra.unwrap_or(extra),
            call,
            ..self.context.clone()
        };
        let (app, mut answer) = (&self.hooks.app, Answer::default());
        match (hook_of(request.function), &app.train, &app.evaluate) {
            (TRAIN, Some(train), _) => {
                let tied_names = model.layout().tied_names();
                // Each process would take steps of its own, and only the first one's would be charged.
                let steps_key = steps_key.filter(|_| !self.options.has_peers);
                let private = steps_key.map(PrivateTraining::new).unwrap_or_default();
                context.private = private.clone();
                let update = guarded(|| train(model, &mut context));
                answer.record_uses = private.finish();
                if let Some(update) = update? {
                    // The true count of records is private too.
                    let declared = answer.record_uses.first().map(|it| it.settings.records);
                    let (samples, metrics, pooled) =
                        (declared.unwrap_or(update.samples), update.metrics, update.pooled);
                    answer.score = Some(Score { samples, metrics, pooled });
                    answer.model = Some(match context.call.unchecked {
                        true => update.model.into_typed_value(),
                        false => update.model.to_value_without(&tied_names),
                    });
                    answer.extra = unless_none(update.extra);
                    answer.site_clients =
                        Some(update.site_clients).filter(|n| *n > 1 && answer.extra.is_some());
                }
                let has_changed = !context.call.discards_state
                    && context.rank == 0
                    && !Value::are_identical_dicts(&before, &context.state);
                let is_journalled = is_guarded
                    && (is_protected(request.function) || !answer.record_uses.is_empty());
                if has_changed && is_journalled {
                    answer.state = Some(context.state);
                } else if has_changed {
                    state::save(dir, client, &next, (context.state, None))?;
                    (answer.saved, answer.stamped) = (true, is_stamped);
                }
            }
            (EVALUATE, _, Some(evaluate)) => {
                answer.score = guarded(|| evaluate(model, &mut context))?;
            }
            (QUERY, ..) => {
                let name = context.call.query.clone().unwrap_or_default();
                let value = std::mem::take(&mut context.extra);
                match app.queries.get(&name).or(app.any_query.as_ref()) {
                    Some(query) => {
                        answer.extra = unless_none(guarded(|| query(value, &mut context))?)
                    }
                    None => {
                        let name = text::line(&name);
                        answer.misfit = Some(format!("its app has no query called {name}"));
                    }
                }
            }
            (other, ..) => {
                return Err(Fault::new("Error", &format!("the app has no {other} hook")));
            }
        }
        if context.rank > 0 {
            return Ok(Value::None);
        }
        Ok(Answer { skipped: context.skipped_metrics, ..answer }.into_value())
    }
}

fn unless_none(value: Value) -> Option<Value> {
    (!matches!(value, Value::None)).then_some(value)
}
