//! `redpoll dashboard`, and the flags with which other commands serve the same page.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use redpoll_dashboard::{Dashboard, Sources};
use redpoll_sys::text;
use tracing::{info, warn};

use super::Result;
use super::log::is_interactive;
use super::network::ConnectFlags;
use crate::FleetRunner;

const ADDRESS: &str = "127.0.0.1:7401";

#[derive(clap::Args)]
pub(super) struct DashboardArguments {
    /// A run's folder, or a folder of runs [default: runs]
    runs: Option<PathBuf>,
    /// The address to listen at. Unless it is a loopback address, visitors need a token
    #[arg(long, value_name = "HOST:PORT", default_value = ADDRESS)]
    listen: String,
    /// Ask for the token in this file, which is made if it is missing [default: RUNS/dashboard.token, beyond loopback]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Also show a manager's fleet: give its admin.url, or the URL of a lease token
    #[arg(long, value_name = "URL")]
    manager: Option<OsString>,
    #[command(flatten)]
    connect: ConnectFlags,
}

pub(super) fn run(arguments: DashboardArguments) -> Result {
    let DashboardArguments { runs, listen, token_file, manager, connect } = arguments;
    if let Some(runs) = runs.as_ref().filter(|runs| !runs.is_dir()) {
        return Err(format!("there is no folder {}", text::path(runs)).into());
    }
    let (runs, manager) =
        (runs.unwrap_or("runs".into()), manager.map(|url| connect.endpoint(url)).transpose()?);
    let sources = sources(&runs, manager.map(FleetRunner::new));
    Ok(start(&listen, sources, token_file, &runs)?.serve()?)
}

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Watching it")]
pub(super) struct DashboardFlags {
    /// Serve the dashboard and /metrics. Unless the address is a loopback one, visitors need a token
    #[arg(long, value_name = "HOST:PORT", num_args = 0..=1, default_missing_value = ADDRESS)]
    dashboard: Option<String>,
    /// Ask for the token in this file, which is made if it is missing [default: dashboard.token in its folder, beyond loopback]
    #[arg(long, value_name = "FILE", requires = "dashboard")]
    token_file: Option<PathBuf>,
}

impl DashboardFlags {
    /// Starts the dashboard if it was asked for. By default its token file is in `home`.
    pub(super) fn start(self, sources: Sources, home: &Path) -> Result<Option<Dashboard>> {
        self.dashboard.map(|address| start(&address, sources, self.token_file, home)).transpose()
    }
}

pub(super) fn sources(runs: &Path, fleet: Option<FleetRunner>) -> Sources {
    Sources {
        runs: Some(runs.into()),
        fleet: fleet.map(|fleet| Box::new(move || fleet.summary()) as _),
    }
}

fn start(
    address: &str,
    sources: Sources,
    token_file: Option<PathBuf>,
    home: &Path,
) -> Result<Dashboard> {
    let (always_needs_token, file) =
        (token_file.is_some(), token_file.unwrap_or(home.join("dashboard.token")));
    let dashboard =
        Dashboard::start(address, sources, file, always_needs_token, |line| warn!("{line}"))?;
    let token = match dashboard.token() {
        Some((token, _)) if is_interactive() => format!("#token={token}"),
        Some((_, file)) => format!(" and its token is in {}", text::path(file)),
        None => String::new(),
    };
    info!("the dashboard is at {}{token}", dashboard.url());
    Ok(dashboard)
}
