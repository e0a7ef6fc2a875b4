//! An app's hooks in one process: its `setup` runs once, and a panic is one more way to fail.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use redpoll_aggregate::UserError;
use redpoll_sys::process::in_the_original;
use redpoll_tensor::Dict;

use super::messages::Opening;
use crate::app::{Cache, HookRole};
use crate::{App, Context, Fault, Seeding, ServiceOptions, seeds};

/// An app in one process, where its `setup` runs once, for the coordinator and clients alike. A
/// `setup` that asks which of the two it is for runs once for each.
pub struct Hooks {
    /// The app.
    pub app: App,
    /// What `setup` returned for clients, and for the coordinator.
    caches: [OnceLock<Option<Cache>>; 2],
}

impl Hooks {
    /// The hooks of `app`. Its `setup` does not run yet.
    pub fn new(app: App) -> Arc<Self> {
        Arc::new(Self { app, caches: <_>::default() })
    }

    /// What all calls' contexts have in common. The first time, this runs `setup`.
    pub fn context(
        &self,
        opening: &Opening,
        options: &ServiceOptions,
        is_coordinator: bool,
    ) -> Result<Context, Fault> {
        let mut context = Context {
            clients: opening.clients,
            run_seed: opening.seed,
            device: options.device.clone(),
            threads: options.threads,
            rank: options.rank,
            seeding: if is_coordinator {
                Seeding::Public
            } else {
                options.seeding.max(opening.seeding)
            },
            role: HookRole::new(is_coordinator),
            ..Context::default()
        };
        let own = &self.caches[usize::from(is_coordinator)];
        if own.get().is_none() {
            let seed = seeds::for_call(opening.seed, 0, seeds::SETUP, "");
            let config = overridden(opening.config.clone(), options);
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

pub(super) fn overridden(mut config: Dict, options: &ServiceOptions) -> Dict {
    config.extend(options.overrides.clone());
    config
}

/// Calls a hook, whose panic is one more way to fail.
pub fn guarded<T>(hook: impl FnOnce() -> Result<T, UserError>) -> Result<T, Fault> {
    match in_the_original(|| catch_unwind(AssertUnwindSafe(hook))) {
        Ok(result) => result.map_err(Fault::from),
        Err(panic) => {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or_default();
            Err(Fault::new("Panic", &format!("it panicked: {text}")))
        }
    }
}
