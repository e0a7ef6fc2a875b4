//! `redpoll worker`: serves an app on this device.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use redpoll_tensor::checkpoint::Files;
use redpoll_worker::WorkerCode;
use redpoll_worker::child::Code;
use tracing::info;

use super::network::{ConnectFlags, ListenFlags};
use super::site_terms::{SiteTermsFlags, shipped_loader};
use super::values::{bytes, config};
use super::{CommandHost, Result};
use crate::{Device, Dict, Venue, Worker};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("venue").required(true).args(["join", "listen", "store"]))]
#[command(group = clap::ArgGroup::new("code").multiple(true).args(["app", "apps"]))]
pub(super) struct WorkerArguments {
    /// The Python file of an app, FILE:NAME if it has several, or a Flower project's folder. Several apps need names. Without one it serves only shipped apps, files and modules
    app: Vec<OsString>,
    /// Count these files in the app's folder towards its digest, as the run's --include does
    #[arg(long, value_name = "GLOB", requires = "app")]
    include: Vec<String>,
    /// Join a manager: give its join.url, or the URL in that file
    #[arg(long, value_name = "URL")]
    join: Option<OsString>,
    /// Listen for users, with no manager, and write admin.url in --dir
    #[arg(long, value_name = "HOST:PORT", conflicts_with_all = ["ca", "via"])]
    listen: Option<String>,
    /// Train for the runs that use this directory or Redis
    #[arg(long, value_name = "URL", requires = "code", conflicts_with_all = ["kind", "hardware", "allow_code", "max_upload", "ca", "via"])]
    store: Option<OsString>,
    /// The worker's name, which is also its name as a client [default: the machine's name]
    #[arg(long)]
    name: Option<String>,
    /// The kind of device, by which users can ask for this worker [default: its processor's]
    #[arg(long)]
    kind: Option<String>,
    /// The folder where the worker keeps its identity and the client's state [default: .redpoll/NAME]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// The device to compute on, which hooks see as ctx.device. With --processes, cuda or a list gives
    /// each process its own
    #[arg(long, default_value = "cpu")]
    device: String,
    /// Hardware to report beside what the worker finds itself, as in opencl:0,vulkan:0
    #[arg(long, value_name = "DEVICE,...", value_delimiter = ',')]
    hardware: Vec<Device>,
    /// How many threads the math libraries use; their results can depend on it [default: all]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// Run the client as this many processes, with the environment that torchrun gives
    #[arg(long, default_value_t = 1, value_name = "N", requires = "code")]
    processes: usize,
    /// Override an entry of ctx.config, as JSON or text. The value never leaves the device
    #[arg(long, value_name = "KEY=VALUE", value_parser = config)]
    set: Vec<Dict>,
    /// Let users who lease this worker upload code and run it, with all of your rights
    #[arg(long)]
    allow_code: bool,
    /// The most that one lease may upload, or one call may send, as in 500M [default: 64G]
    #[arg(long, value_name = "BYTES", value_parser = bytes)]
    max_upload: Option<u64>,
    /// Send a failure's text, which may hold private data, and not only its type
    #[arg(long)]
    send_tracebacks: bool,
    /// Seed the global random generators from secret entropy, so that the run can't cancel the app's
    /// noise
    #[arg(long, requires = "code")]
    secret_seed: bool,
    /// Stop once a run has ended
    #[arg(long)]
    once: bool,
    /// Serve only training, and refuse files and functions
    #[arg(long, requires = "code", conflicts_with = "allow_code")]
    train_only: bool,
    /// Add a line to this file for each message, before it is sent
    #[arg(long, value_name = "FILE")]
    audit: Option<PathBuf>,
    /// Write the final model of a run here: a checkpoint, or a folder for the app's export. The path may have {run}, {app} and {round}
    #[arg(long, value_name = "PATH", requires = "code")]
    save_model: Option<PathBuf>,
    #[command(flatten)]
    terms: SiteTermsFlags,
    #[command(flatten)]
    connect: ConnectFlags,
    #[command(flatten)]
    listener: ListenFlags,
}

pub(super) fn run(arguments: WorkerArguments, host: &dyn CommandHost) -> Result {
    let mut worker = Worker::new(arguments.name.unwrap_or_else(redpoll_sys::process::host_name));
    worker.kind = arguments.kind.unwrap_or(worker.kind);
    worker.dir = arguments.dir.unwrap_or(worker.dir);
    (worker.device, worker.threads) = (arguments.device, arguments.threads);
    (worker.hardware, worker.allow_code) = (arguments.hardware, arguments.allow_code);
    worker.max_upload = arguments.max_upload.unwrap_or(worker.max_upload);
    worker.set = arguments.set.into_iter().flatten().collect();
    (worker.send_tracebacks, worker.once) = (arguments.send_tracebacks, arguments.once);
    (worker.train_only, worker.audit) = (arguments.train_only, arguments.audit);
    (worker.save_model, worker.secret_seed) = (arguments.save_model, arguments.secret_seed);
    (worker.include, worker.processes) = (arguments.include, arguments.processes);
    arguments.terms.apply(&mut worker)?;

    let apps = arguments.app.iter().map(|app| Some(app.as_os_str()));
    let own = apps.chain(arguments.app.is_empty().then_some(None));
    let own = own.map(|app| host.program(app).map(Code::Program)).collect::<Result<_>>()?;
    let code = WorkerCode { own, shipped: shipped_loader(&worker, host)?, passes_calls_on: false };
    let log = Arc::new(|line: &str| info!("{line}"));
    let venue = match (arguments.join, arguments.listener.listen_if_given(arguments.listen)?) {
        (Some(url), _) => Venue::Join(arguments.connect.endpoint(url)?),
        (_, Some(listen)) => Venue::Listen(listen),
        _ => Venue::store(arguments.store.unwrap_or_default())?,
    };
    Ok(venue.serve_code(code, &worker, Files::new(host.torch(), None), log)?)
}
