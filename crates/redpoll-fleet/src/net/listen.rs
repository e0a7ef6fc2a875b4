//! Takes connections.

use std::net::SocketAddr;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::url::HostPort;
use crate::{Error, Result};

/// Room for a fleet that comes back all at once.
const BACKLOG: u32 = 4096;

/// Listens at `address`, and gives the port. It also takes all the open files that the system allows.
pub async fn bind(address: &HostPort) -> Result<(TcpListener, u16)> {
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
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

/// The next connection. Errors pass, as when the process is out of files.
pub async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    loop {
        match listener.accept().await {
            Ok((socket, peer)) => {
                let _ = socket.set_nodelay(true);
                return (socket, peer);
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}
