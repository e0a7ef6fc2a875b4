//! What runs in a worker: the app's hooks, behind the two functions that a run calls.

pub(crate) mod loss;
pub(crate) mod messages;
pub(crate) mod state;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use redpoll_aggregate::UserError;
use redpoll_runner::functions::Functions;
use redpoll_runner::{Call, Fault, Files, Place, Request, Seeding, Service};
use redpoll_sys::process::in_the_original;
use redpoll_tensor::{Dict, Value};

use crate::app::{Cache, Role};
use crate::config::same_dict;
use crate::saves::Save;
use crate::{App, Context, seeds};
use messages::{Answer, Opening, Orders, Task};

/// An app in one process, where its `setup` runs once, for the coordinator and clients alike. A
/// `setup` that asks which of the two it is for runs once for each.
pub(crate) struct Hooks {
    pub(crate) app: App,
    /// For clients, and for the coordinator.
    caches: [OnceLock<Option<Cache>>; 2],
}

impl Hooks {
    pub(crate) fn new(app: App) -> Arc<Self> {
        Arc::new(Self { app, caches: <_>::default() })
    }

    /// What all calls' contexts have in common. The first time, this runs `setup`.
    pub(crate) fn context(
        &self,
        opening: &Opening,
        place: &Place,
        is_coordinator: bool,
    ) -> Result<Context, Fault> {
        let mut context = Context {
            clients: opening.clients,
            run_seed: opening.seed,
            device: place.device.clone(),
            threads: place.threads,
            seeding: if is_coordinator {
                Seeding::Public
            } else {
                place.seeding.max(opening.seeding)
            },
            role: Role::new(is_coordinator),
            ..Context::default()
        };
        let own = &self.caches[usize::from(is_coordinator)];
        if own.get().is_none() {
            let seed = seeds::for_call(opening.seed, 0, seeds::SETUP, "");
            let config = overridden(opening.config.clone(), place);
            let mut context = Context { seed, config, ..context.clone() };
            let cache = self.app.setup.as_ref().map(|setup| guarded(|| setup(&mut context)));
            let cache = cache.transpose()?;
            if !context.role.was_asked_for() {
                let _ = self.caches[usize::from(!is_coordinator)].set(cache.clone());
            }
            let _ = own.set(cache);
        }
        context.cache = own.get().cloned().flatten();
        Ok(context)
    }
}

fn overridden(mut config: Dict, place: &Place) -> Dict {
    config.extend(place.overrides.clone());
    config
}

/// Calls a hook, whose panic is one more way to fail.
pub(crate) fn guarded<T>(hook: impl FnOnce() -> Result<T, UserError>) -> Result<T, Fault> {
    match in_the_original(|| catch_unwind(AssertUnwindSafe(hook))) {
        Ok(result) => result.map_err(Fault::from),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
            Err(Fault::new("Panic", &format!("it panicked: {text}")))
        }
    }
}

/// The service through which a run calls `app`.
pub fn service(app: App) -> Box<dyn Service + Send> {
    Box::new(Clients::new(Hooks::new(app)))
}

/// The files in which `call` finds and leaves its client's state.
pub(crate) fn files(call: &Call) -> Files {
    let name = |save: Save| state::file_name(&call.target, &save);
    let task = Task::from_value(call.argument.clone());
    let (accepted, next) =
        task.map_or((None, Save::unstamped(1)), |task| (task.accepted, task.next));
    Files { reads: accepted.map(name), writes: name(next) }
}

/// Acts as whichever client it is called as.
pub(crate) struct Clients {
    hooks: Arc<Hooks>,
    place: Place,
    context: Context,
    functions: Functions,
}

impl Clients {
    pub(crate) fn new(hooks: Arc<Hooks>) -> Self {
        let functions = hooks.app.functions.clone();
        Self { hooks, place: Place::default(), context: Context::default(), functions }
    }
}

impl Service for Clients {
    fn version(&self) -> String {
        self.hooks.app.version.clone()
    }

    fn functions(&self) -> Vec<String> {
        self.functions.own.keys().cloned().collect()
    }

    fn trains(&self) -> bool {
        self.hooks.app.train.is_some() || self.hooks.app.evaluate.is_some()
    }

    fn prepare(&mut self, place: Place, opening: Value) -> Result<(), Fault> {
        self.context = self.hooks.context(&Opening::from_value(opening)?, &place, false)?;
        self.place = place;
        Ok(())
    }

    fn call(&mut self, request: Request<'_>) -> Result<Value, Fault> {
        if Functions::is_meant(&request) {
            return self.functions.serve(request);
        }
        let (orders, task) =
            (Orders::from_value(request.shared.clone())?, Task::from_value(request.argument)?);
        let client = request.target;
        let knows_losses = task.next.stamp.is_some();
        let before =
            task.accepted.map(|save| state::load(&self.place.dir, client, &save, knows_losses));
        let before = before.transpose()?.unwrap_or_default();
        let mut context = Context {
            client: Some(client.to_owned()),
            index: Some(task.index),
            clients: orders.clients.unwrap_or(self.context.clients),
            round: orders.round,
            config: overridden(orders.config, &self.place),
            seed: seeds::for_call(self.context.run_seed, orders.round, seeds::CLIENT, client),
            state: before.clone(),
            ..self.context.clone()
        };
        let app = &self.hooks.app;
        let answer = match (request.function, &app.train, &app.evaluate) {
            (messages::TRAIN, Some(train), _) => {
                let update = guarded(|| train(orders.model.clone(), &mut context))?;
                let saved = (!same_dict(&before, &context.state)).then_some(task.next);
                if let Some(save) = &saved {
                    state::save(&self.place.dir, client, save, context.state)?;
                }
                Answer::of_training(update, saved, orders.model.layout())
            }
            (messages::EVALUATE, _, Some(evaluate)) => Answer {
                score: guarded(|| evaluate(orders.model, &mut context))?,
                ..Answer::default()
            },
            (other, ..) => {
                return Err(Fault::new("Error", &format!("the app has no {other} hook")));
            }
        };
        Ok(Answer { skipped: context.skipped_metrics, ..answer }.within_limits().into_value())
    }
}
