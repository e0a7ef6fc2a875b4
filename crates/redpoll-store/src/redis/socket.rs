//! A socket whose waits end on Ctrl-C or a timeout, and not on any other signal.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::time::{Duration, Instant};

use redpoll_sys::{interrupt, tls};
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, StreamOwned};

use crate::address::{Node, RedisUrl};
use crate::{Error, Result};

/// The longest wait between checks for Ctrl-C.
const TICK: Duration = Duration::from_millis(100);
/// How long to try each of a host's addresses.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

struct Socket {
    stream: TcpStream,
    timeout: Duration,
}

impl Socket {
    fn retry_until_timeout(
        &mut self,
        mut transfer: impl FnMut(&mut TcpStream) -> io::Result<usize>,
    ) -> io::Result<usize> {
        let start = Instant::now();
        loop {
            match transfer(&mut self.stream) {
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                other => return other,
            }
            interrupt::check()?;
            if start.elapsed() > self.timeout {
                return Err(ErrorKind::TimedOut.into());
            }
        }
    }
}

impl Read for Socket {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.retry_until_timeout(|stream| stream.read(into))
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry_until_timeout(|stream| stream.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) fn connect(
    node: &Node,
    timeout: Duration,
    tls: Option<ClientConfig>,
) -> io::Result<Box<dyn Stream>> {
    let mut stream = Err(io::Error::other("it has no address"));
    for address in (node.host.as_str(), node.port).to_socket_addrs()? {
        stream =
            stream.or_else(|_| TcpStream::connect_timeout(&address, timeout.min(CONNECT_TIMEOUT)));
    }
    let stream = stream?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(TICK))?;
    stream.set_write_timeout(Some(TICK))?;
    let mut socket = Socket { stream, timeout };
    let Some(config) = tls else { return Ok(Box::new(socket)) };
    let name = ServerName::try_from(node.host.clone()).map_err(io::Error::other)?;
    let mut session = ClientConnection::new(Arc::new(config), name).map_err(io::Error::other)?;
    let explained = |error| tls::refused_certificate(&error).map_or(error, io::Error::other);
    session.complete_io(&mut socket).map_err(explained)?;
    Ok(Box::new(StreamOwned::new(session, socket)))
}

/// The URL's own authority is trusted, or else the system's.
pub(super) fn tls_config(url: &RedisUrl) -> Result<ClientConfig> {
    let invalid = |cause| Error::Invalid(format!("TLS can't be set up: {cause}"));
    let verifier = tls::authorities(url.ca.as_deref())?;
    let config = ClientConfig::builder_with_provider(tls::provider());
    let config = config.with_safe_default_protocol_versions().map_err(invalid)?;
    let config = config.dangerous().with_custom_certificate_verifier(verifier);
    let Some((cert, key)) = url.cert.as_ref().zip(url.key.as_ref()) else {
        return Ok(config.with_no_client_auth());
    };
    config.with_client_auth_cert(tls::certificates(cert)?, tls::private_key(key)?).map_err(invalid)
}
