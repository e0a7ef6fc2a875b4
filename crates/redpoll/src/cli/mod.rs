//! The `redpoll` command, which the binary and the Python package share.

mod aggregate;
mod apps;
mod backup;
mod client_list;
mod dashboard;
mod host;
mod identity;
mod inputs;
mod inspect;
mod log;
mod manager;
mod network;
mod new;
mod output;
mod proxy;
mod report;
mod result;
mod run;
mod samples;
mod settings_file;
mod site_terms;
mod spelling;
mod status;
mod store;
mod strategy;
mod study;
mod token;
mod values;
mod worker;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{CommandFactory, FromArgMatches, Parser};
use redpoll_sys::{interrupt, text};
use tracing::error;

use result::Result;

pub use self::host::{CommandHost, NoPython};
#[doc(hidden)]
pub use self::run::server::{Sampling, ServerInputs, ServerPlan};

/// Federated learning and computing for fleets of devices
#[derive(Parser)]
#[command(name = "redpoll", version, max_term_width = 100)]
struct CommandLine {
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
    log_format: log::LogFormat,
    /// Take flags from this TOML file, as in min-samples = 20. The command line overrides the file
    #[arg(long, global = true, value_name = "FILE", display_order = 997, help_heading = "Options")]
    settings: Option<PathBuf>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Combine checkpoints into one
    Aggregate(aggregate::AggregateArguments),
    /// Read, approve and revoke the apps that runs have shipped to this site
    #[command(subcommand)]
    Apps(apps::AppsCommand),
    /// Ask an app's clients one of its queries, and add up their answers
    Ask(Box<study::AskArguments>),
    /// Back up a run's folder, even while the run is in progress
    Backup(backup::BackupArguments),
    /// Print a shell's script for completing this command
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Show runs, finished and live, in a browser
    Dashboard(dashboard::DashboardArguments),
    /// Score a model on an app's clients
    Evaluate(Box<study::EvaluateArguments>),
    /// Print a site's name and key, for other sites' --peers
    Identity(identity::IdentityArguments),
    /// Show what checkpoints hold, how they differ, and which of them are outliers
    Inspect(inspect::InspectArguments),
    /// Start a manager, which keeps track of a fleet's workers and leases them out
    Manager(manager::ManagerArguments),
    /// Write a small app that is ready to run
    New(new::NewArguments),
    /// Start a gateway through which a closed network's workers reach their manager
    Proxy(proxy::ProxyArguments),
    /// Let another device take a worker's name
    Release(token::ReleaseArguments),
    /// Report the code, settings, sites and privacy terms behind a run's models, or a worker's runs
    Report(report::ReportArguments),
    /// Train an app, or resume its run
    Run(Box<run::RunArguments>),
    /// Show a manager's workers and leases, and why each request waits
    Status(status::StatusArguments),
    /// List, read, write and remove the values that devices share
    #[command(subcommand)]
    Store(store::StoreCommand),
    /// Issue, list and revoke a manager's tokens
    #[command(subcommand)]
    Token(token::TokenCommand),
    /// Serve an app on this device: its functions, and one client of its runs
    Worker(Box<worker::WorkerArguments>),
}

fn without_password(argument: OsString) -> OsString {
    let text = argument.to_string_lossy();
    match text.split_once("://").and_then(|(start, rest)| Some((start, rest.rsplit_once('@')?.1))) {
        Some((start, end)) => format!("{start}://***@{end}").into(),
        None => argument,
    }
}

impl Command {
    fn run(self, host: &dyn CommandHost) -> Result {
        match self {
            Self::Aggregate(arguments) => aggregate::run(arguments, host),
            Self::Apps(command) => apps::run(command),
            Self::Ask(arguments) => study::ask(*arguments, host),
            Self::Backup(arguments) => backup::run(arguments),
            Self::Completions { shell } => completions(shell),
            Self::Dashboard(arguments) => dashboard::run(arguments),
            Self::Evaluate(arguments) => study::evaluate(*arguments, host),
            Self::Identity(arguments) => identity::run(arguments),
            Self::Inspect(arguments) => inspect::run(arguments, host),
            Self::Manager(arguments) => manager::run(arguments),
            Self::New(arguments) => new::run(arguments),
            Self::Proxy(arguments) => proxy::run(arguments),
            Self::Release(arguments) => token::release(arguments),
            Self::Report(arguments) => report::run(arguments),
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
    clap_complete::generate(shell, &mut CommandLine::command(), "redpoll", &mut script);
    output::print(String::from_utf8(script)?.trim_end());
    Ok(())
}

/// The exit status for a mistake in the arguments. It is the same as clap's.
const USAGE: u8 = 2;

/// The exit status of a command that was asked to stop.
pub const STOPPED: u8 = 130;

/// Runs the command with `arguments`, which leave out its name, and gives its exit status.
pub fn run(arguments: impl IntoIterator<Item = OsString>, host: &dyn CommandHost) -> u8 {
    let given: Vec<_> = ["redpoll".into()].into_iter().chain(arguments).collect();
    let arguments = match settings_file::expand(CommandLine::command, &given) {
        Ok(arguments) => arguments,
        Err(error) => {
            eprintln!("error: {}", text::block(&error.to_string()));
            return USAGE;
        }
    };
    let has_file = arguments != given;
    let matches = CommandLine::command().try_get_matches_from(&arguments);
    let result = match matches
        .and_then(|matches| Ok((CommandLine::from_arg_matches(&matches)?, matches)))
    {
        Ok((CommandLine { command, log_format, .. }, matches)) => {
            log::start(log_format);
            spelling::warn_of_entries(&matches);
            command.run(host)
        }
        Err(usage) => {
            // Clap's error may quote an argument, so parse again with the passwords masked.
            let usage = CommandLine::try_parse_from(arguments.into_iter().map(without_password))
                .err()
                .unwrap_or(usage);
            let _ = usage.print();
            if has_file && usage.use_stderr() {
                eprintln!("The keys of the --settings file count as flags here.");
            }
            return usage.exit_code() as u8;
        }
    };
    match result {
        Ok(()) => 0,
        Err(_) if interrupt::check().is_err() => STOPPED,
        Err(error) => {
            error!("{}", text::block(&error.to_string()));
            1
        }
    }
}
