//! The control plane: it knows the workers, leases them out, and pairs the two ends of a session.

mod auth;
mod caller;
mod folder;
mod hub;
mod lease;
mod names;
mod queue;
mod service;
mod state;
mod summary;
mod tokens;
mod tvm;
mod unauthenticated;
mod wait_reasons;

use std::path::PathBuf;
use std::sync::Arc;

use redpoll_sys::lock::Lock;
use redpoll_sys::notice::Notify;
use tokio::runtime::Handle;

use crate::net::{Listener, bind, tls};
use crate::runtime::{self, OwnedTask, Threads, wait};
use crate::url::{HostPort, Url};
use crate::{Error, Result, Summary};
use folder::ManagerFolder;
use tokens::{Role, Tokens};

pub(crate) use caller::RpcCaller;
pub(crate) use hub::Hub;

/// Where and as whom to listen. Make it with [`Listen::new`] and set what you need.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Listen {
    /// `HOST:PORT`. Port 0 picks the port of the last start, or else a free one.
    pub address: String,
    /// `NAME:PORT`, or `NAME`, for the URLs, if others reach it under another address.
    pub advertise: Option<String>,
    /// PEM files of a certificate and its key. The URLs then have no fingerprint.
    pub certificate: Option<(PathBuf, PathBuf)>,
    /// A port on the same host, where TVM's servers and clients find a tracker, with no token.
    #[doc(hidden)]
    pub tvm_port: Option<u16>,
}

impl Listen {
    /// Listens at `address`, with a self-signed certificate.
    pub fn new(address: impl Into<String>) -> Self {
        Self { address: address.into(), advertise: None, certificate: None, tvm_port: None }
    }

    /// The address that others are to dial, given that the socket is bound to `bound`.
    fn advertised(&self, bound: &HostPort) -> Result<HostPort> {
        let is_any = bound.host.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_unspecified());
        match &self.advertise {
            Some(given) => given.parse().or_else(|_| format!("{given}:{}", bound.port).parse()),
            None if is_any => {
                Ok(HostPort { host: redpoll_sys::process::host_name(), port: bound.port })
            }
            None => Ok(bound.clone()),
        }
    }
}

/// A manager that serves from threads of its own, until it is dropped.
pub struct Manager {
    pub(crate) hub: Arc<Hub>,
    address: HostPort,
    tvm_port: Option<u16>,
    _tasks: Vec<OwnedTask>,
    _threads: Option<Threads>,
    _lock: Lock,
}

impl Manager {
    /// Starts a manager that keeps its identity in `dir`, and writes `join.url` and `admin.url` there. `log`
    /// gets a line for each worker that joins or leaves.
    pub fn start(
        listen: &Listen,
        dir: impl Into<PathBuf>,
        log: impl Fn(&str) + Send + Sync + 'static,
    ) -> Result<Self> {
        let threads = Threads::start()?;
        let manager = Self::on(&threads.handle, listen, dir.into(), false, Arc::new(log))?;
        Ok(Self { _threads: Some(threads), ..manager })
    }

    /// Starts a manager that only a worker in this process can join.
    pub(crate) fn of_one_worker(listen: &Listen, dir: PathBuf, log: Notify) -> Result<Self> {
        Self::on(&runtime::shared()?, listen, dir, true, log)
    }

    fn on(
        runtime: &Handle,
        listen: &Listen,
        dir: PathBuf,
        is_a_worker: bool,
        log: Notify,
    ) -> Result<Self> {
        let mut address: HostPort = listen.address.parse()?;
        let (folder, _lock) = ManagerFolder::take(dir)?;
        let (cert, key) = listen.certificate.clone().map_or_else(|| folder.certificate(), Ok)?;
        let (acceptor, fingerprint) = tls::acceptor(&cert, &key)?;
        let last = folder.last_port().filter(|_| address.port == 0);
        let again = last.map(|port| wait(runtime, bind(&HostPort { port, ..address.clone() })));
        let listener;
        (listener, address.port) = match again {
            Some(Ok(bound)) => bound,
            _ => wait(runtime, bind(&address))?,
        };
        folder.keep_port(address.port)?;
        let tvm = listen.tvm_port.map(|port| HostPort { port, ..address.clone() });
        let tvm = tvm.map(|address| wait(runtime, bind(&address))).transpose()?;

        let mut tokens = Tokens::open(folder.clone())?;
        let fingerprint = listen.certificate.is_none().then_some(fingerprint);
        let roles: &[_] = if is_a_worker { &[Role::Admin] } else { &[Role::Admin, Role::Join] };
        for role in roles {
            let url = Url {
                token: tokens.own(*role)?,
                address: listen.advertised(&address)?,
                fingerprint,
            };
            folder.write_url(role.name(), &url)?;
        }
        let hub = Hub::new(runtime.clone(), tokens, names::Names::open(&folder)?, is_a_worker, log);
        let logging = |socket| Listener::new(socket, hub.log.clone());
        let mut _tasks = vec![
            OwnedTask::spawn(runtime, auth::serve(logging(listener), acceptor, hub.clone())),
            OwnedTask::spawn(runtime, hub.clone().keep_time()),
        ];
        let (tvm, tvm_port) = tvm.unzip();
        _tasks.extend(tvm.map(|socket| {
            OwnedTask::spawn(runtime, tvm::serve(logging(socket), hub.tracker.clone()))
        }));
        Ok(Self { hub, address, tvm_port, _tasks, _threads: None, _lock })
    }

    /// Where it listens, as `HOST:PORT`.
    pub fn address(&self) -> String {
        self.address.to_string()
    }

    /// The port of the tracker, if there is one.
    #[doc(hidden)]
    pub fn tvm_port(&self) -> Option<u16> {
        self.tvm_port
    }

    /// A function that gives the manager's current summary.
    #[doc(hidden)]
    pub fn summaries(&self) -> impl Fn() -> Result<Summary> + Send + Sync + use<> {
        let hub = self.hub.clone();
        move || Ok(hub.summary())
    }

    /// Blocks while it serves.
    #[doc(hidden)]
    pub fn serve(self) -> Result<()> {
        wait(&self.hub.runtime, std::future::pending::<Result<(), Error>>())
    }
}
