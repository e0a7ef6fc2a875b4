//! `redpoll manager`: keeps track of a fleet's workers, and leases them out.

use std::path::PathBuf;

use redpoll_dashboard::Sources;
use redpoll_sys::text;
use tracing::info;

use super::log::note;
use super::network::ListenFlags;
use super::{Result, dashboard};
use crate::Manager;

#[derive(clap::Args)]
pub(super) struct ManagerArguments {
    /// Where to listen: 0.0.0.0 for all interfaces, port 0 for a free one
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7400")]
    listen: String,
    /// The folder where the manager keeps its identity and tokens, and writes join.url and admin.url
    #[arg(long, default_value = "redpoll-manager")]
    dir: PathBuf,
    #[command(flatten)]
    listener: ListenFlags,
    /// Also act as a tracker for TVM's servers and clients. TVM's protocol has no authentication
    #[arg(long, value_name = "PORT")]
    tvm_port: Option<u16>,
    #[command(flatten)]
    dashboard: dashboard::DashboardFlags,
}

pub(super) fn run(arguments: ManagerArguments) -> Result {
    let mut listen = arguments.listener.listen(arguments.listen);
    listen.tvm_port = arguments.tvm_port;
    let manager = Manager::start(&listen, &arguments.dir, |line| info!("{line}"))?;
    let [join, admin] = ["join.url", "admin.url"].map(|name| text::path(&arguments.dir.join(name)));
    if let Some(port) = manager.tvm_port() {
        note!("the tracker for TVM is at port {port}, and asks for no token");
    }
    info!("the manager is listening at {}", manager.address());
    info!("  on each device, with a copy of {join}:  redpoll worker app.py --join join.url");
    info!("  to see the fleet:  redpoll status {admin}");
    let sources = Sources { runs: None, fleet: Some(Box::new(manager.summaries())) };
    let _dashboard = arguments.dashboard.start(sources, &arguments.dir)?;
    Ok(manager.serve()?)
}
