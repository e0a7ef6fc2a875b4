//! A gateway that splices bytes which it can't read.

use std::sync::Arc;

use redpoll_sys::notice::Notify;
use tokio::io::copy_bidirectional_with_sizes;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

use crate::net::{Listener, Watched, bind, dial};
use crate::runtime::{Threads, wait};
use crate::url::HostPort;
use crate::{Error, Result};

const MAX_CONNECTIONS: usize = 8192;
/// The buffer's size, for each direction of each connection.
const BUFFER: usize = 32 << 10;

/// Passes each connection on to one address, until it is dropped.
pub struct Proxy {
    address: HostPort,
    threads: Threads,
}

impl Proxy {
    /// Listens at `listen` for the manager at `to`. Both are `HOST:PORT`.
    pub fn start(listen: &str, to: &str, log: Notify) -> Result<Self> {
        let (mut address, to, threads) = (listen.parse()?, to.parse()?, Threads::start()?);
        let (listener, port) = wait(&threads.handle, bind(&address))?;
        address = HostPort { port, ..address };
        if address == to {
            return Err(Error::Invalid("a proxy can't lead to itself".into()));
        }
        threads.handle.spawn(serve(Listener::new(listener, log.clone()), to, log));
        Ok(Self { address, threads })
    }

    /// Where it listens.
    pub fn address(&self) -> String {
        self.address.to_string()
    }

    /// Serves until Ctrl-C.
    pub fn serve(self) -> Result<()> {
        wait(&self.threads.handle, std::future::pending())
    }
}

async fn serve(mut listener: Listener, to: HostPort, log: Notify) {
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let trouble = Arc::new(std::sync::Mutex::new(None));
    loop {
        let (socket, _) = listener.accept().await;
        let Ok(permit) = room.clone().try_acquire_owned() else {
            listener.warn_of_limit(MAX_CONNECTIONS);
            continue;
        };
        let (to, log, trouble) = (to.clone(), log.clone(), trouble.clone());
        tokio::spawn(async move {
            let upstream = dial(&to).await;
            let now = upstream.as_ref().err().map(Error::to_string);
            if std::mem::replace(&mut *redpoll_sys::process::lock(&trouble), now.clone()) != now {
                log(&now.unwrap_or_else(|| format!("{to} answers again")));
            }
            if let Ok(upstream) = upstream {
                splice(socket, upstream).await;
            }
            drop(permit);
        });
    }
}

/// Copies bytes both ways. Both ends send heartbeats, so a silent one is gone.
async fn splice(one: TcpStream, other: TcpStream) {
    let [mut one, mut other] = [one, other].map(|socket| Watched::new(socket, None));
    let _ = copy_bidirectional_with_sizes(&mut one, &mut other, BUFFER, BUFFER).await;
}
