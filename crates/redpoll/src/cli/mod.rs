//! The `redpoll` command, which the binary and the Python package share.

mod aggregate;
mod backup;
mod client_list;
mod dashboard;
mod fleet;
mod inputs;
mod inspect;
mod new;
mod output;
mod run;
mod spelling;
mod status;
mod store;
mod token;
mod values;
mod worker;

use std::ffi::{OsStr, OsString};

use clap::{CommandFactory, FromArgMatches, Parser};
use redpoll_runner::cluster::Cluster;
use redpoll_sys::{interrupt, text};
use redpoll_tensor::checkpoint::Torch;
use redpoll_worker::child::Program;

use crate::{App, UserError};

#[doc(hidden)]
pub use self::run::server::{Sampling, ServerInputs, ServerPlan};

type Result<T = (), E = UserError> = std::result::Result<T, E>;

/// What the command needs Python for.
pub trait Host {
    /// The reader and writer of PyTorch's files.
    fn torch(&self) -> Option<&'static dyn Torch>;

    /// The app in the Python file at `path`, which may end in `:NAME`.
    fn app(&self, path: &OsStr) -> Result<App>;

    /// That app for a run's coordinator, and the plan of its `ServerApp` if it is a Flower project.
    #[doc(hidden)]
    fn app_and_server(&self, path: &OsStr, _: ServerInputs) -> Result<(App, Option<ServerPlan>)> {
        Ok((self.app(path)?, None))
    }

    /// How to start a process that loads that app, or none, and serves it.
    fn program(&self, path: Option<&OsStr>) -> Result<Program>;

    /// The Dask cluster whose scheduler has `address`.
    fn dask(&self, address: &str) -> Result<Box<dyn Cluster>>;

    /// Runs the Python file at `path`, for the strategies that it registers.
    fn import(&self, path: &OsStr) -> Result;
}

/// The host of the standalone binary.
pub struct NoPython;

const NEEDS_PYTHON: &str =
    "this binary has no Python: use the `redpoll` command that comes with the Python package";

impl Host for NoPython {
    fn torch(&self) -> Option<&'static dyn Torch> {
        None
    }

    fn app(&self, _: &OsStr) -> Result<App> {
        Err(NEEDS_PYTHON.into())
    }

    fn program(&self, path: Option<&OsStr>) -> Result<Program> {
        if path.is_some() {
            return Err(NEEDS_PYTHON.into());
        }
        Ok(Program { command: vec![std::env::current_exe()?.into()], payload: crate::Value::None })
    }

    fn dask(&self, _: &str) -> Result<Box<dyn Cluster>> {
        Err(NEEDS_PYTHON.into())
    }

    fn import(&self, _: &OsStr) -> Result {
        Err(NEEDS_PYTHON.into())
    }
}

/// Federated learning and computing for fleets of devices
#[derive(Parser)]
#[command(name = "redpoll", version, max_term_width = 100)]
struct Line {
    #[command(subcommand)]
    command: Command,
    /// With json, each line of the log is an object with time, level and message
    #[arg(
        long,
        global = true,
        value_enum,
        default_value = "text",
        value_name = "FORMAT",
        display_order = 998,
        help_heading = "Options"
    )]
    log_format: output::LogFormat,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Combine checkpoints into one
    Aggregate(aggregate::Arguments),
    /// Copy a run's folder whole, even while the run is playing
    Backup(backup::Arguments),
    /// Print a shell's script for completing this command
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Show runs, finished and live, in a browser
    Dashboard(dashboard::Arguments),
    /// Show what checkpoints hold, how they differ, and which lies far from the rest
    Inspect(inspect::Arguments),
    /// Know a fleet's workers, and lease them out
    Manager(fleet::ManagerArguments),
    /// Write a small app that runs as it is
    New(new::Arguments),
    /// Be the gateway through which a closed network's workers reach their manager
    Proxy(fleet::ProxyArguments),
    /// Let another device take a worker's name
    Release(token::Release),
    /// Train an app, or go on with its run
    Run(Box<run::Arguments>),
    /// Show a manager's workers and leases, and why each request waits
    Status(status::Arguments),
    /// Look at the values that devices share, and change them
    #[command(subcommand)]
    Store(store::Command),
    /// Issue, list and revoke a manager's tokens
    #[command(subcommand)]
    Token(token::Command),
    /// Serve an app on this device: its functions, and one client of its runs
    Worker(Box<worker::Arguments>),
}

fn without_password(argument: OsString) -> OsString {
    let text = argument.to_string_lossy();
    match text.split_once("://").and_then(|(start, rest)| Some((start, rest.rsplit_once('@')?.1))) {
        Some((start, end)) => format!("{start}://***@{end}").into(),
        None => argument,
    }
}

impl Command {
    fn run(self, host: &dyn Host) -> Result {
        match self {
            Self::Aggregate(arguments) => aggregate::run(arguments, host),
            Self::Backup(arguments) => backup::run(arguments),
            Self::Completions { shell } => completions(shell),
            Self::Dashboard(arguments) => dashboard::run(arguments),
            Self::Inspect(arguments) => inspect::run(arguments, host),
            Self::Manager(arguments) => fleet::manager(arguments),
            Self::New(arguments) => new::run(arguments),
            Self::Proxy(arguments) => fleet::proxy(arguments),
            Self::Release(arguments) => token::release(arguments),
            Self::Run(arguments) => run::run(*arguments, host),
            Self::Status(arguments) => status::run(arguments),
            Self::Store(command) => store::run(command, host),
            Self::Token(command) => token::run(command),
            Self::Worker(arguments) => worker::run(*arguments, host),
        }
    }
}

fn completions(shell: clap_complete::Shell) -> Result {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Line::command(), "redpoll", &mut script);
    output::give(String::from_utf8(script)?.trim_end());
    Ok(())
}

/// The exit status of a command that was asked to stop.
pub const STOPPED: u8 = 130;

/// Runs the command with `arguments`, which leave out its name, and gives its exit status.
pub fn run(arguments: impl IntoIterator<Item = OsString>, host: &dyn Host) -> u8 {
    let arguments: Vec<_> = ["redpoll".into()].into_iter().chain(arguments).collect();
    let matches = Line::command().try_get_matches_from(&arguments);
    let result = match matches.and_then(|matches| Ok((Line::from_arg_matches(&matches)?, matches)))
    {
        Ok((Line { command, log_format }, matches)) => {
            output::log_as(log_format);
            spelling::warn_of_entries(&matches);
            command.run(host)
        }
        Err(usage) => {
            // The error may repeat an argument, so it is made again from arguments that can be shown.
            let usage = Line::try_parse_from(arguments.into_iter().map(without_password))
                .err()
                .unwrap_or(usage);
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    match result {
        Ok(()) => 0,
        Err(_) if interrupt::check().is_err() => STOPPED,
        Err(error) => {
            output::complain("error", text::block(&error.to_string()));
            1
        }
    }
}
