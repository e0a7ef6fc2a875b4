//! The `redpoll` command, which the binary and the Python package share.

mod aggregate;
mod client_list;
mod fleet;
mod inputs;
mod inspect;
mod output;
mod run;
mod status;
mod store;
mod token;
mod values;
mod worker;

use std::ffi::{OsStr, OsString};

use clap::Parser;
use redpoll_runner::child::Program;
use redpoll_runner::cluster::Cluster;
use redpoll_tensor::checkpoint::Torch;
use redpoll_tensor::{interrupt, text};

use crate::{App, UserError};

type Result<T = (), E = UserError> = std::result::Result<T, E>;

/// What the command needs Python for.
pub trait Host {
    /// The reader and writer of PyTorch's files.
    fn torch(&self) -> Option<&'static dyn Torch>;

    /// The app in the Python file at `path`, which may end in `:NAME`.
    fn app(&self, path: &OsStr) -> Result<App>;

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
enum Command {
    /// Combine checkpoints into one
    Aggregate(aggregate::Arguments),
    /// Show what checkpoints hold, how they differ, and which lies far from the rest
    Inspect(inspect::Arguments),
    /// Know a fleet's workers, and lease them out
    Manager(fleet::ManagerArguments),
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

/// Runs the command with `arguments`, which leave out its name, and gives its exit status.
pub fn run(arguments: impl IntoIterator<Item = OsString>, host: &dyn Host) -> u8 {
    let arguments: Vec<_> = ["redpoll".into()].into_iter().chain(arguments).collect();
    let result = match Command::try_parse_from(&arguments) {
        Ok(Command::Aggregate(arguments)) => aggregate::run(arguments, host),
        Ok(Command::Inspect(arguments)) => inspect::run(arguments, host),
        Ok(Command::Manager(arguments)) => fleet::manager(arguments),
        Ok(Command::Proxy(arguments)) => fleet::proxy(arguments),
        Ok(Command::Release(arguments)) => token::release(arguments),
        Ok(Command::Status(arguments)) => status::run(arguments),
        Ok(Command::Token(command)) => token::run(command),
        Ok(Command::Run(arguments)) => run::run(*arguments, host),
        Ok(Command::Store(command)) => store::run(command, host),
        Ok(Command::Worker(arguments)) => worker::run(*arguments, host),
        Err(usage) => {
            // The error may repeat an argument, so it is made again from arguments that can be shown.
            let usage = Command::try_parse_from(arguments.into_iter().map(without_password))
                .err()
                .unwrap_or(usage);
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    match result {
        Ok(()) => 0,
        Err(_) if interrupt::check().is_err() => 130,
        Err(error) => {
            output::complain("error", text::block(&error.to_string()));
            1
        }
    }
}
