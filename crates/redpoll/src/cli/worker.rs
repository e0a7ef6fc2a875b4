use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use super::output::say;
use super::values::config;
use super::{Host, Result};
use crate::{Dict, Worker};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The Python file of the app; FILE:NAME if it has several
    app: OsString,
    /// The directory or Redis that the run uses, or a file that holds its URL
    #[arg(long, value_name = "URL")]
    store: OsString,
    /// The client that this worker is [default: the machine's name]
    #[arg(long)]
    name: Option<String>,
    /// Where it keeps the client's state [default: .redpoll/NAME]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// What to compute on, as ctx.device
    #[arg(long, default_value = "cpu")]
    device: String,
    /// Threads for math libraries, whose sums depend on it [default: all]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Override an entry of ctx.config, as JSON or text. It never leaves the device
    #[arg(long, value_name = "KEY=VALUE", value_parser = config)]
    set: Vec<Dict>,
    /// Tell the coordinator a failure's text, which may hold private data, and not only its type
    #[arg(long)]
    send_tracebacks: bool,
    /// Stop once a run has ended
    #[arg(long)]
    once: bool,
}

pub(super) fn run(arguments: Arguments, host: &dyn Host) -> Result {
    let mut worker = Worker::new(arguments.name.unwrap_or_else(redpoll_store::host_name));
    worker.dir = arguments.dir.unwrap_or(worker.dir);
    (worker.device, worker.threads) = (arguments.device, arguments.threads);
    worker.set = arguments.set.into_iter().flatten().collect();
    (worker.send_tracebacks, worker.once) = (arguments.send_tracebacks, arguments.once);
    Ok(worker.serve_store(
        host.program(&arguments.app)?,
        &arguments.store,
        Arc::new(|line| say(line)),
    )?)
}
