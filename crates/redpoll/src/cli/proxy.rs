//! `redpoll proxy`: passes workers' connections on to their manager.

use std::sync::Arc;

use redpoll_fleet::Proxy;
use tracing::info;

use super::Result;

#[derive(clap::Args)]
pub(super) struct ProxyArguments {
    /// The address at which workers connect to the proxy
    #[arg(long, value_name = "HOST:PORT")]
    listen: String,
    /// The manager's address
    #[arg(long, value_name = "HOST:PORT")]
    to: String,
}

pub(super) fn run(arguments: ProxyArguments) -> Result {
    let proxy = Proxy::start(&arguments.listen, &arguments.to, Arc::new(|line| info!("{line}")))?;
    info!("the proxy to {} is listening at {}", arguments.to, proxy.address());
    Ok(proxy.serve()?)
}
