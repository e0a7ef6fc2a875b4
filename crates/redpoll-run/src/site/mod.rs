//! One client of a larger run, which passes each call down to clients of its own.
//!
//! To its worker it is an app like any other. What it must remember of its clients is its `ctx.state`,
//! so when the larger run does a round again, theirs is rolled back with it.

mod clients;
mod service;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use redpoll_runner::Runner;
use redpoll_sys::notice::Notify;
use redpoll_worker::child::Program;
use redpoll_worker::{App, Fault};

use crate::plan::Plan;
use crate::{Error, Phase, Result, Round, Settings};

/// A site: the settings that it applies to its own clients, and the runner that reaches them.
pub struct Site {
    /// `None` if it serves only shipped apps.
    app: Option<App>,
    settings: Settings,
    runner: Box<dyn Runner>,
    /// Whether `abandon_round` is yet to be applied.
    abandons: AtomicBool,
    /// Where to say what it is waiting for.
    pub notify: Notify,
    /// Called after each phase that has succeeded.
    pub report: fn(Phase, &Round),
}

impl Site {
    /// Checks the settings. The runner may keep files in `out`.
    pub fn new(
        mut app: Option<App>,
        settings: Settings,
        runner: Box<dyn Runner>,
        out: &Path,
    ) -> Result<Self> {
        // The larger run has already made each round's config.
        app.iter_mut().for_each(|app| app.config_hooks = <_>::default());
        if settings.privacy.is_some() {
            let why = "a site can't use privacy, which would withhold the samples that weigh its update: give that to the run at the top";
            return Err(Error::Invalid(why.into()));
        }
        let of_the_top = [
            ("compress_down", settings.compress_down.is_some()),
            ("asynchronous", settings.asynchronous.is_some()),
            ("tensorboard", settings.tensorboard),
        ];
        if let Some((name, _)) = of_the_top.iter().find(|(_, is_given)| *is_given) {
            return Err(Error::Invalid(format!(
                "a site can't use {name}, since it takes no steps of its own: give that to the run at the top"
            )));
        }
        match &app {
            Some(app) => Plan::new(app.clone(), settings.clone(), &runner, &<_>::default())?,
            None => {
                Plan::new(unseen_app("", None), for_shipped(&settings), &runner, &<_>::default())?
            }
        };
        if settings.strategy.has_state() {
            return Err(Error::Invalid(format!(
                "a site can't use {}, which keeps state: give that to the run at the top",
                settings.strategy.name()
            )));
        }
        runner.attach(out)?;
        Ok(Self {
            app,
            abandons: settings.abandon_round.into(),
            settings,
            runner,
            notify: redpoll_sys::notice::to_standard_error(),
            report: |_, _| (),
        })
    }
}

/// What stands for a shipped app in the site's own process, which never imports it. Simulated clients
/// run it through `program`.
fn unseen_app(version: &str, program: Option<Program>) -> App {
    const ELSEWHERE: &str =
        "a shipped app does not run in the site's own process: give it --workers 1 or more";
    let mut app = App::new(version)
        .train(|_, _| Err(ELSEWHERE.into()))
        .evaluate(|_, _| Err(ELSEWHERE.into()));
    app.any_query = Some(Arc::new(|_, _| Err(ELSEWHERE.into())));
    app.started_by(move || program.clone().ok_or_else(|| Fault::new("Error", ELSEWHERE)))
}

/// `settings` without those that are about the files of the site's own app.
fn for_shipped(settings: &Settings) -> Settings {
    Settings {
        ship: false,
        same_code: false,
        include: Vec::new(),
        identity: None,
        ..settings.clone()
    }
}
