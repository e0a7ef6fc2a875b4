//! One connection to one server, and the words for what goes wrong with it.

use std::error::Error as StdError;
use std::fmt::Display;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use redis::io::tcp::TcpSettings;
use redis::{
    Client, ClientTlsConfig, ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo, RedisError,
    ServerError, TlsCertificates, Value,
};
use redpoll_tensor::{IoContext, interrupt, text};

use crate::address::{Node, RedisUrl};
use crate::{Error, Result};

/// The longest wait before a look for Ctrl-C.
const TICK: Duration = Duration::from_millis(100);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Why an exchange with a server stopped short.
pub(super) enum Setback {
    /// The connection is gone; a new one may work.
    Broken(Error),
    /// The server can't yet, but soon will.
    Later(Error),
    /// The slot is on another node from now on.
    Moved(Error),
    /// The key is on this node, while its slot migrates.
    Ask(Node, Error),
    Final(Error),
}

impl From<Setback> for Error {
    fn from(setback: Setback) -> Self {
        use Setback::*;
        let (Broken(error) | Later(error) | Moved(error) | Ask(_, error) | Final(error)) = setback;
        error
    }
}

/// A server, as errors speak of it.
#[derive(Clone, Copy)]
pub(super) struct Server<'a> {
    pub(super) url: &'a RedisUrl,
    pub(super) node: &'a Node,
}

impl Server<'_> {
    pub(super) fn connect(self) -> Result<redis::Connection, Setback> {
        let client = self.client().map_err(Setback::Final)?;
        let connect = || {
            let connection =
                client.get_connection_with_timeout(self.url.timeout.min(CONNECT_TIMEOUT))?;
            connection.set_read_timeout(Some(TICK))?;
            connection.set_write_timeout(Some(self.url.timeout))?;
            Ok(connection)
        };
        connect().map_err(|error: RedisError| self.failure(&error))
    }

    fn client(self) -> Result<Client> {
        let (url, Node { host, port }) = (self.url, self.node.clone());
        let mut login =
            RedisConnectionInfo::default().set_skip_set_lib_name().set_db(url.db.into());
        login = url.user.iter().fold(login, RedisConnectionInfo::set_username);
        if url.user.is_some() || url.password.is_some() {
            login = login.set_password(url.password.as_deref().unwrap_or_default());
        }
        let address = match url.tls {
            true => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
            false => ConnectionAddr::Tcp(host, port),
        };
        let invalid = |error| Error::Setting(self.says("can't be used", error));
        let info = address.into_connection_info().map_err(invalid)?.set_redis_settings(login);
        let info = info.set_tcp_settings(TcpSettings::default().set_nodelay(true));
        if !url.tls {
            return Client::open(info).map_err(invalid);
        }
        // It fails if the program has chosen a provider, which then serves.
        #[allow(deprecated, reason = "ring lacks post-quantum keys, but builds for any device")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let read = |path: &Option<PathBuf>| {
            path.as_ref().map(|path| std::fs::read(path).cannot("read", path)).transpose()
        };
        let own = read(&url.cert)?.zip(read(&url.key)?);
        let client_tls =
            own.map(|(client_cert, client_key)| ClientTlsConfig { client_cert, client_key });
        Client::build_with_tls(info, TlsCertificates { client_tls, root_cert: read(&url.ca)? })
            .map_err(invalid)
    }

    /// The next reply, which may be a refusal. The parser keeps what it has when a read times out.
    pub(super) fn receive(self, connection: &mut redis::Connection) -> Result<Value, Setback> {
        let start = Instant::now();
        loop {
            match connection.recv_response() {
                Err(error) if error.is_timeout() || is_a_signal(&error) => {
                    interrupt::check().map_err(|stop| Setback::Final(stop.into()))?;
                    if start.elapsed() > self.url.timeout {
                        return Err(self.silence());
                    }
                }
                other => return other.map_err(|error| self.failure(&error)),
            }
        }
    }

    fn silence(self) -> Setback {
        let seconds = self.url.timeout.as_secs_f64();
        let cause = format!("it does not answer in time (timeout={seconds})");
        Setback::Final(Error::Unreachable(self.says("can't be reached", cause)))
    }

    pub(super) fn failure(self, error: &RedisError) -> Setback {
        if error.is_timeout() {
            self.silence()
        } else if error.kind() == redis::ErrorKind::AuthenticationFailed {
            Setback::Final(Error::Refused(self.says("refuses the user or the password", error)))
        } else if error.is_io_error() {
            Setback::Broken(Error::Unreachable(self.says("can't be reached", error)))
        } else {
            Setback::Final(Error::Refused(self.says("can't be used", error)))
        }
    }

    pub(super) fn refusal(self, error: &ServerError) -> Setback {
        let (code, details) = (error.code(), error.details().unwrap_or_default());
        let says = |what: &str| self.says(what, format!("{code} {details}"));
        let refused = |what: &str| Setback::Final(Error::Refused(says(what)));
        let moving = || Error::Unreachable(says("keeps redirecting"));
        match (code, self.node.redirects_to(details)) {
            ("MOVED" | "ASK" | "CROSSSLOT", _) if !self.url.cluster => {
                refused("is part of a cluster, so its URL starts with redis+cluster://")
            }
            ("ASK", Some(node)) => Setback::Ask(node, moving()),
            ("MOVED", _) => Setback::Moved(moving()),
            ("TRYAGAIN" | "LOADING" | "BUSY" | "CLUSTERDOWN" | "MASTERDOWN", _) => {
                Setback::Later(Error::Unreachable(says("is not ready")))
            }
            ("NOAUTH", _) => refused("needs a password, as in redis://:PASSWORD@HOST"),
            // Redis 6 wraps the errors of a script's commands.
            _ if code == "OOM" || details.contains("OOM command") => refused("is full"),
            _ => refused("refuses"),
        }
    }

    fn says(self, what: &str, cause: impl Display) -> String {
        // A server that does not know a command repeats its arguments.
        let cause = cause.to_string();
        let mut cause = cause.split(", with args").next().unwrap_or_default().to_owned();
        if let Some(password) = &self.url.password {
            cause = cause.replace(password, "***");
        }
        let cause: String = cause.chars().take(400).collect();
        format!("Redis at {} {what}: {}", self.node, text::line(&cause))
    }
}

fn is_a_signal(error: &RedisError) -> bool {
    // That is how the crate keeps an I/O error.
    let source =
        error.source().and_then(|source| source.downcast_ref::<Arc<dyn StdError + Send + Sync>>());
    let source = source.and_then(|source| source.downcast_ref::<io::Error>());
    source.is_some_and(|source| source.kind() == io::ErrorKind::Interrupted)
}
