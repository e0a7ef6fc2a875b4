//! The flags that say where a run's clients are.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::sync::Arc;

use clap::builder::NonEmptyStringValueParser;
use redpoll_run::RunOptions;
use redpoll_runner::cluster::ClusterRunner;
use redpoll_sys::IoContext;
use tracing::{info, warn};

use crate::cli::log::{is_interactive, note};
use crate::cli::network::{ConnectFlags, ListenFlags};
use crate::cli::output::shell_quoted;
use crate::cli::{CommandHost, Result};
use crate::{FleetRunner, LocalRunner, Runner, StoreRunner};

const SIMULATING: [&str; 5] = ["workers", "threads", "devices", "processes", "dask"];

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Where the clients are [default: simulated on this machine]")]
pub(in crate::cli) struct RunnerFlags {
    /// Listen at this address for workers, and write join.url in --out. Use 0.0.0.0 for all interfaces
    #[arg(long, value_name = "HOST:PORT", conflicts_with_all = SIMULATING, conflicts_with_all = ["manager", "store"])]
    listen: Option<String>,
    #[command(flatten)]
    listener: ListenFlags,
    /// Use the workers of a running manager: give its admin.url, or the URL of a lease token
    #[arg(long, value_name = "URL", conflicts_with_all = SIMULATING, conflicts_with = "store")]
    manager: Option<OsString>,
    #[command(flatten)]
    pub(super) connect: ConnectFlags,
    /// Use the workers that share this directory or Redis
    #[arg(long, value_name = "URL", conflicts_with_all = SIMULATING)]
    store: Option<OsString>,
    /// Simulate the clients on a Dask cluster: its scheduler's address, or its scheduler file
    #[arg(long, value_name = "ADDRESS", conflicts_with = "workers", value_parser = NonEmptyStringValueParser::new())]
    dask: Option<String>,
    /// How many worker processes to start; with 0, clients run in this process [default: one for each
    /// device, or for each --threads cores]
    #[arg(long, value_name = "N")]
    workers: Option<usize>,
    /// How many threads each worker's math libraries use
    #[arg(long, default_value_t = 1, value_name = "N")]
    threads: usize,
    /// The devices to share out among the workers, as in cuda:0,cuda:1
    #[arg(long, value_name = "DEVICE,...", value_delimiter = ',')]
    devices: Vec<String>,
    /// Run each worker as this many processes, with the environment that torchrun gives
    #[arg(long, default_value_t = 1, value_name = "N", conflicts_with = "dask")]
    processes: usize,
}

impl RunnerFlags {
    /// Whether the run has a manager of its own, which keeps its files in the run's folder.
    pub(in crate::cli) fn listens(&self) -> bool {
        self.listen.is_some()
    }

    /// The runner, and a second handle to it if it is a `FleetRunner`.
    pub(in crate::cli) fn into_runner(
        self,
        host: &dyn CommandHost,
    ) -> Result<(Box<dyn Runner>, Option<FleetRunner>)> {
        let Self { threads, devices, processes, .. } = self;
        let fleet = match (self.listener.listen_if_given(self.listen)?, self.manager) {
            (Some(listen), _) => {
                Some(FleetRunner::listen_with_log(listen, Arc::new(|line| info!("{line}"))))
            }
            (_, Some(url)) => Some(FleetRunner::new(self.connect.endpoint(url)?)),
            _ => None,
        };
        let runner: Box<dyn Runner> = match (fleet.clone(), self.store, self.dask) {
            (Some(fleet), ..) => Box::new(fleet),
            (_, Some(store), _) => Box::new(StoreRunner::new(store)?),
            (.., Some(address)) => {
                Box::new(ClusterRunner { cluster: host.dask(&address)?, threads, devices })
            }
            _ => {
                let runner =
                    LocalRunner::default().threads(threads).devices(devices).processes(processes);
                Box::new(self.workers.into_iter().fold(runner, LocalRunner::workers))
            }
        };
        Ok((runner, fleet))
    }
}

/// Prints the line to paste on each device: for its own copy of `app`, or else for a shipped one.
pub(super) fn print_join_command(fleet: &FleetRunner, app: Option<&OsStr>) -> Result {
    let Some((address, dir)) = fleet.listening() else { return Ok(()) };
    let file = dir.join("join.url");
    let url = match is_interactive() {
        true => std::fs::read_to_string(&file).cannot("read", &file)?,
        false => file.to_string_lossy().into(),
    };
    let copies = match (app.is_some(), is_interactive()) {
        (true, true) => ", with a copy of the app",
        (true, false) => ", with a copy of the app and of join.url",
        (false, true) => "",
        (false, false) => ", with a copy of join.url",
    };
    let code = app.map_or("--apps apps".into(), |app| shell_quoted(&app.to_string_lossy()));
    info!("the run is listening at {address}. On each device{copies}:");
    info!("  redpoll worker {code} --join {}", shell_quoted(url.trim()));
    Ok(())
}

/// The options with which a run's notices and its invitation reach the log, even from within `init`.
pub(in crate::cli) fn run_options(fleet: Option<FleetRunner>, app: Option<OsString>) -> RunOptions {
    let invite = move |_: &Path, _| {
        let printed = fleet.iter().try_for_each(|fleet| print_join_command(fleet, app.as_deref()));
        printed.unwrap_or_else(|error| warn!("{error}"));
    };
    RunOptions {
        on_notice: Some(Arc::new(|notice| note!("{notice}"))),
        on_attach: Some(Box::new(invite)),
        ..RunOptions::default()
    }
}
