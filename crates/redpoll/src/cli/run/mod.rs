//! `redpoll run`: trains an app, or resumes its run.

mod check;
mod report;
pub(super) mod runner;
pub(super) mod server;
pub(super) mod settings;
mod site;

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use clap::{Arg, Args, Command};
use redpoll_run::RunOptions;
use redpoll_sys::{interrupt, text};
use tracing::info;

use super::log::note;
use super::{CommandHost, Result, dashboard};
use crate::Run;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub(super) struct RunArguments {
    /// The Python file of the app, FILE:NAME if it has several, or a Flower project's folder. A site with --apps needs none
    #[arg(required_unless_present = "apps")]
    app: Option<OsString>,
    /// The number of the last round to run
    #[arg(long, value_name = "N", required_unless_present_any = ["join", "check"])]
    rounds: Option<u64>,
    /// Run no round, but report whether each client has joined, has the code, accepts the terms and gets
    /// through setup
    #[arg(long)]
    check: bool,
    /// The run's folder. If it already holds a run, that run is resumed [default: runs/APP]
    #[arg(short, long, value_name = "DIR")]
    out: Option<PathBuf>,
    #[command(flatten)]
    settings: settings::SettingsFlags,
    /// Train a Flower project without its server's differential privacy and secure aggregation
    #[arg(long, conflicts_with = "join")]
    without_privacy: bool,
    #[command(flatten)]
    runner: runner::RunnerFlags,
    #[command(flatten)]
    site: site::SiteFlags,
    #[command(flatten)]
    dashboard: dashboard::DashboardFlags,
}

/// The flags and the arguments of `redpoll run`.
pub(super) fn flags() -> Vec<Arg> {
    flags_of::<RunArguments>()
}

/// Whether this `flag` of `redpoll run` protects anyone: `--privacy`, and each flag of a site.
pub(super) fn is_protective(flag: &Arg) -> bool {
    flag.get_id() == "privacy"
        || flags_of::<site::SiteFlags>().iter().any(|own| own.get_id() == flag.get_id())
}

fn flags_of<T: Args>() -> Vec<Arg> {
    T::augment_args(Command::new("run")).get_arguments().cloned().collect()
}

/// The folder of a run of `app` that has no `--out`.
pub(super) fn default_out(app: &OsStr) -> PathBuf {
    let path = Path::new(app);
    let path = if path.is_dir() { path.canonicalize().unwrap_or_default() } else { path.into() };
    Path::new("runs").join(path.file_stem().unwrap_or_default())
}

pub(super) fn run(arguments: RunArguments, host: &dyn CommandHost) -> Result {
    let is_a_site = arguments.rounds.is_none() && !arguments.check;
    if !is_a_site {
        arguments.site.check_unused()?;
    }
    // The app comes first, since it may register the strategy.
    let (app, server) = match &arguments.app {
        // A site takes its plan from the upstream run, not from a `ServerApp`.
        Some(app) if is_a_site => (Some(host.app(app)?), None),
        Some(app) => {
            let inputs = arguments.settings.for_server(arguments.rounds.unwrap_or(1));
            host.app_and_server(app, inputs).map(|(app, server)| (Some(app), server))?
        }
        None => (None, None),
    };
    let out = arguments
        .out
        .unwrap_or_else(|| default_out(arguments.app.as_deref().unwrap_or("site".as_ref())));
    let given = arguments.settings.given();
    let mut settings = arguments.settings.into_settings(host)?;
    settings.out = Some(out.clone());
    if let Some(server) = server {
        let last = arguments.rounds.or(server.rounds).unwrap_or(1);
        server.check_privacy(arguments.without_privacy, &settings)?;
        server.apply(&mut settings, given, last)?;
    }
    let connect = arguments.runner.connect.clone();
    let (runner, fleet) = arguments.runner.into_runner(host)?;
    // Under privacy the fleet is hidden, since its leases would show which clients were sampled.
    let shown_fleet = fleet.clone().filter(|_| settings.privacy.is_none());
    let show = |out: &Path| arguments.dashboard.start(dashboard::sources(out, shown_fleet), out);
    let own_copy = arguments.app.filter(|_| !settings.ship);
    let app = match app {
        Some(app) if !is_a_site => app,
        app => {
            let site =
                redpoll_run::Site::new(app, settings.clone(), runner, &std::path::absolute(&out)?)?;
            fleet
                .iter()
                .try_for_each(|fleet| runner::print_join_command(fleet, own_copy.as_deref()))?;
            let _dashboard = show(&out)?;
            return arguments.site.serve(site, connect, settings, &out, host);
        }
    };

    let options = RunOptions {
        plays_at_once: true,
        never_plays: arguments.check,
        last_round: arguments.rounds,
        ..runner::run_options(fleet.clone(), own_copy)
    };
    let mut run = Run::with_options(app, settings, runner, options)?;
    let Some(last) = arguments.rounds.filter(|_| !arguments.check) else {
        report::show_terms(&run);
        return check::show(&run.check()?);
    };
    let dashboard = show(run.out())?;
    report::show_terms(&run);
    match run.round() {
        0 => {}
        _ if run.is_stopped() => {}
        round if round < last => info!("going on after round {round}"),
        round => info!(
            "nothing to train: the run has had round {round}. Raise --rounds, or choose another --out"
        ),
    }
    let played = report::play(&mut run, last);
    if played.is_err() && interrupt::check().is_err() {
        note!("stopped after round {}; the same command goes on from there", run.round());
    }
    dashboard.into_iter().for_each(redpoll_dashboard::Dashboard::close);
    played?;
    if run.round() > 0 {
        let model = text::path(&run.out().join("model.safetensors"));
        info!("the model of round {} is in {model}", run.round());
    }
    Ok(())
}
