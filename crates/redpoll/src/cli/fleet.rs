//! The flags for reaching a manager and for listening, and the commands that only serve.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use redpoll_dashboard::Sources;
use redpoll_fleet::Proxy;
use redpoll_sys::text;

use super::output::{complain, say};
use super::{Result, dashboard};
use crate::{Endpoint, Listen, Manager, ManagerSession};

#[derive(Clone, clap::Args)]
pub(super) struct Way {
    /// The authority to trust, in PEM, if the URL has no fingerprint [default: the system's]
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// Connect to this `redpoll proxy`, and not to the URL's address
    #[arg(long, value_name = "HOST:PORT")]
    via: Option<String>,
}

impl Way {
    pub(super) fn to(self, url: OsString) -> Result<Endpoint> {
        let endpoint = self.ca.into_iter().fold(Endpoint::new(url)?, Endpoint::ca);
        Ok(self.via.as_deref().into_iter().try_fold(endpoint, Endpoint::via)?)
    }
}

#[derive(clap::Args)]
pub(super) struct Target {
    /// The manager's admin.url, or its text
    url: OsString,
    #[command(flatten)]
    way: Way,
}

impl Target {
    pub(super) fn connect(self) -> Result<ManagerSession> {
        Ok(ManagerSession::connect(self.way.to(self.url)?)?)
    }
}

#[derive(clap::Args)]
pub(super) struct Face {
    /// The address for the URLs, if others reach it under another, as behind NAT
    #[arg(long, value_name = "NAME:PORT")]
    advertise: Option<String>,
    /// Your own certificate and its chain, in PEM. The URLs then have no fingerprint
    #[arg(long, value_name = "FILE", requires = "key")]
    cert: Option<PathBuf>,
    /// That certificate's key, in PEM
    #[arg(long, value_name = "FILE", requires = "cert")]
    key: Option<PathBuf>,
}

impl Face {
    /// For a command that need not listen.
    pub(super) fn at_any(self, address: Option<String>) -> Result<Option<Listen>> {
        if address.is_none() && (self.advertise.is_some() || self.cert.is_some()) {
            return Err("--advertise and --cert need --listen".into());
        }
        Ok(address.map(|address| self.at(address)))
    }
    pub(super) fn at(self, address: String) -> Listen {
        let mut listen = Listen::new(address);
        (listen.advertise, listen.certificate) = (self.advertise, self.cert.zip(self.key));
        listen
    }
}

#[derive(clap::Args)]
pub(super) struct ManagerArguments {
    /// Where to listen: 0.0.0.0 for all interfaces, port 0 for a free one
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:7400")]
    listen: String,
    /// Where it keeps its identity and tokens, and writes join.url and admin.url
    #[arg(long, default_value = "redpoll-manager")]
    dir: PathBuf,
    #[command(flatten)]
    face: Face,
    /// Be a tracker for TVM's servers and clients too. That protocol has no authentication
    #[arg(long, value_name = "PORT")]
    tvm_port: Option<u16>,
    #[command(flatten)]
    dashboard: dashboard::Flags,
}

pub(super) fn manager(arguments: ManagerArguments) -> Result {
    let mut listen = arguments.face.at(arguments.listen);
    listen.tvm_port = arguments.tvm_port;
    let manager = Manager::start(&listen, &arguments.dir, |line| say(line))?;
    let [join, admin] = ["join.url", "admin.url"].map(|name| text::path(&arguments.dir.join(name)));
    if let Some(port) = manager.tvm_port() {
        complain("note", format!("the tracker for TVM is at port {port}, and asks for no token"));
    }
    say(format!("the manager is listening at {}", manager.address()));
    say(format!("  on each device, with a copy of {join}:  redpoll worker app.py --join join.url"));
    say(format!("  to see the fleet:  redpoll status {admin}"));
    let sources = Sources { runs: None, fleet: Some(Box::new(manager.summaries())) };
    let _dashboard = arguments.dashboard.start(sources, &arguments.dir)?;
    Ok(manager.serve()?)
}

#[derive(clap::Args)]
pub(super) struct ProxyArguments {
    /// Where workers connect
    #[arg(long, value_name = "HOST:PORT")]
    listen: String,
    /// The manager's address
    #[arg(long, value_name = "HOST:PORT")]
    to: String,
}

pub(super) fn proxy(arguments: ProxyArguments) -> Result {
    let proxy = Proxy::start(&arguments.listen, &arguments.to, Arc::new(|line| say(line)))?;
    say(format!("the proxy to {} is listening at {}", arguments.to, proxy.address()));
    Ok(proxy.serve()?)
}
