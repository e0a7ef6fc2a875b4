//! The flags with which `ask` and `evaluate` find a run's clients.

use std::ffi::OsStr;
use std::path::PathBuf;

use redpoll_run::RunOptions;
use redpoll_run::watch::StoredSettings;
use redpoll_sys::text;
use tracing::warn;

use crate::cli::log::{self, note};
use crate::cli::run::default_out;
use crate::cli::run::runner::{RunnerFlags, run_options};
use crate::cli::run::settings::{CallFlags, CodeFlags, roster};
use crate::cli::values::config;
use crate::cli::{CommandHost, Result};
use crate::{Dict, Roster, Run, RunError, Settings};

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct StudyFlags {
    /// How many clients there are, or their names; N+ for whoever is online, once N are [default: those of the folder's run]
    #[arg(long, value_name = "N|N+|NAME,...", value_parser = roster)]
    clients: Option<Roster>,
    /// The folder of the run whose config, state and join.url the clients use [default: runs/APP]
    #[arg(short, long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The seed for the random choices [default: that of the folder's run, or 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Set an entry of ctx.config, as JSON or text; or set several, as a JSON object
    #[arg(long, value_name = "KEY=VALUE", value_parser = config)]
    config: Vec<Dict>,
    #[command(flatten)]
    calls: CallFlags,
    #[command(flatten)]
    code: CodeFlags,
    /// Print the whole result as JSON
    #[arg(long)]
    pub(super) json: bool,
    #[command(flatten)]
    runner: RunnerFlags,
}

impl StudyFlags {
    pub(super) fn out_of(&self, app: &OsStr) -> PathBuf {
        self.out.clone().unwrap_or_else(|| default_out(app))
    }

    /// The run of `app` in the folder, or one that has no rounds yet. Unless it `needs_model`, the app's
    /// `init` is not called.
    pub(super) fn open(
        self,
        app: &OsStr,
        needs_model: bool,
        host: &dyn CommandHost,
    ) -> Result<Run> {
        log::keep_stdout_for_the_result();
        // The app comes first, since it may register the folder's strategy.
        let (loaded, out) = (host.app(app)?, self.out_of(app));
        let (stored, folder) = (StoredSettings::of(&out), text::path(&out));
        let clients = self.clients.or_else(|| stored.as_ref().map(|it| it.clients.clone()));
        let missing = || RunError::Invalid(format!("give --clients: there is no run in {folder}"));
        let mut settings = Settings::new(clients.ok_or_else(missing)?);
        if stored.is_none() && self.out.is_some() {
            note!("there is no run in {folder}, so the clients have no state");
        }
        if let Some(stored) = stored {
            note!("the clients have the config and the state of the run in {folder}");
            if stored.clients != settings.clients {
                warn!(
                    "that run has other --clients. State goes by name, and ctx.index by the place in --clients, so a client may see other data than in the run"
                );
            }
            (settings.seed, settings.config, settings.include) =
                (stored.seed, stored.config, stored.include);
            (settings.strategy, settings.buffers) = (stored.strategy.parse()?, stored.buffers);
            settings.fraction = stored.terms.privacy.as_ref().map_or(1.0, |privacy| privacy.rate);
            (settings.secure, settings.privacy) =
                (stored.terms.secure.map(Into::into), stored.terms.privacy.map(Into::into));
        }
        settings.out = (self.out.is_some() || self.runner.listens() || out.exists()).then_some(out);
        settings.seed = self.seed.unwrap_or(settings.seed);
        settings.config.extend(self.config.into_iter().flatten());
        self.calls.apply(&mut settings);
        self.code.apply(&mut settings);
        let (runner, fleet) = self.runner.into_runner(host)?;
        let options = RunOptions {
            skips_init: !needs_model || loaded.init.is_none(),
            never_plays: true,
            ..run_options(fleet, (!settings.ship).then(|| app.into()))
        };
        let mut run = Run::with_options(loaded, settings, runner, options)?;
        run.on_warning(|warning| warn!("{warning}"));
        Ok(run)
    }
}
