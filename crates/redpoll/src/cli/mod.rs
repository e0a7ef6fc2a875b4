//! The `redpoll` command, which the binary and the Python package share.

mod aggregate;
mod client_list;
mod inputs;
mod inspect;
mod output;
mod run;

use std::ffi::{OsStr, OsString};

use clap::Parser;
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
    /// Train an app with simulated clients, or go on with its run
    Run(Box<run::Arguments>),
}

/// Runs the command with `arguments`, which leave out its name, and gives its exit status.
pub fn run(arguments: impl IntoIterator<Item = OsString>, host: &dyn Host) -> u8 {
    let result = match Command::try_parse_from(["redpoll".into()].into_iter().chain(arguments)) {
        Ok(Command::Aggregate(arguments)) => aggregate::run(arguments, host),
        Ok(Command::Inspect(arguments)) => inspect::run(arguments, host),
        Ok(Command::Run(arguments)) => run::run(*arguments, host),
        Err(usage) => {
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
