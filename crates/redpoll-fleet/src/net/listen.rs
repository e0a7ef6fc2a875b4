//! Binds a listening socket, and accepts its connections.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use redpoll_sys::notice::Notify;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::url::HostPort;
use crate::{Error, Result};

/// Room for a fleet that comes back all at once.
const BACKLOG: u32 = 4096;
const BETWEEN_WARNINGS: Duration = Duration::from_secs(60);

/// Listens at `address`, and gives the port. Also raises the process's limit on open files as far as it can.
pub async fn bind(address: &HostPort) -> Result<(TcpListener, u16)> {
    redpoll_sys::process::allow_all_open_files();
    let listen = async {
        let found = tokio::net::lookup_host((address.host.as_str(), address.port)).await?;
        let found = found.min_by_key(SocketAddr::is_ipv6);
        let found = found.ok_or_else(|| std::io::Error::other("it has no address"))?;
        let socket = if found.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(found)?;
        let port = socket.local_addr()?.port();
        Ok::<_, std::io::Error>((socket.listen(BACKLOG)?, port))
    };
    listen.await.map_err(|error| Error::Invalid(format!("cannot listen at {address}: {error}")))
}

/// A socket that listens, and says in a log when it can't take a connection.
pub struct Listener {
    socket: TcpListener,
    log: Notify,
    last_warning: Option<Instant>,
}

impl Listener {
    /// Takes the connections of `socket`.
    pub fn new(socket: TcpListener, log: Notify) -> Self {
        Self { socket, log, last_warning: None }
    }

    /// The next connection. After an error, as when the process is out of files, it logs and tries again.
    pub async fn accept(&mut self) -> (TcpStream, SocketAddr) {
        loop {
            let error = match self.socket.accept().await {
                Ok((socket, peer)) => {
                    let _ = socket.set_nodelay(true);
                    return (socket, peer);
                }
                Err(error) => error,
            };
            match Errno::from_io_error(&error) {
                // The peer closed the connection before it was accepted.
                Some(Errno::CONNABORTED) => {}
                Some(Errno::MFILE) => {
                    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
                    self.warn(&format!(
                        "this process has reached its limit of {limit} open files, and each \
                         connection takes one: raise it with ulimit -n, or systemd's LimitNOFILE"
                    ));
                }
                _ => self.warn(&error.to_string()),
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    /// Says that a connection is dropped because there are `most` already.
    pub fn warn_of_limit(&mut self, most: usize) {
        self.warn(&format!("it has {most} already, which is its limit"));
    }

    fn warn(&mut self, why: &str) {
        if self.last_warning.is_none_or(|at| at.elapsed() > BETWEEN_WARNINGS) {
            self.last_warning = Some(Instant::now());
            let at = self.socket.local_addr().map(|at| format!(" at {at}")).unwrap_or_default();
            (self.log)(&format!("cannot take more connections{at}: {why}"));
        }
    }
}
