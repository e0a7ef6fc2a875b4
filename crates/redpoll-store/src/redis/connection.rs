//! One connection to one Redis server, and the errors for what can go wrong with it.
//!
//! The `redis` crate packs commands and parses replies. Its own connection drops a reply when a
//! signal arrives during the wait, and can't look for Ctrl-C.

use std::fmt::Display;
use std::io::{BufReader, ErrorKind, Read, Write};

use redis::{Cmd, Parser, RedisError, ServerError, Value, cmd};
use redpoll_sys::{interrupt, text};

use super::socket::{self, Stream};
use crate::address::{Node, RedisUrl};
use crate::{Error, Result};

/// The parser asks for 8 KiB at a time.
const BUFFER: usize = 128 << 10;
/// The longest reply is a listing, with about 100 bytes for each key.
const MAX_REPLY: u64 = 1 << 30;

pub(super) struct RedisConnection {
    stream: BufReader<Box<dyn Stream>>,
    parser: Parser,
}

/// Why an exchange with a server failed, sorted by how the pool should react.
pub(super) enum ExchangeError {
    /// The connection is gone; a new one may work.
    Broken(Error),
    /// The server is busy or resharding, and will serve again soon.
    TryAgain(Error),
    /// The server can't serve now. It may recover, or another may take its address over.
    Unavailable(Error),
    /// The slot is on another node from now on.
    Moved(Error),
    /// The key is on this node, while its slot migrates.
    Ask(Node, Error),
    Fatal(Error),
}

impl From<ExchangeError> for Error {
    fn from(failure: ExchangeError) -> Self {
        use ExchangeError::*;
        match failure {
            Broken(error) | TryAgain(error) | Unavailable(error) => error,
            Moved(error) | Ask(_, error) | Fatal(error) => error,
        }
    }
}

/// One node of a Redis URL. It connects, sends and receives, and names the node in errors.
#[derive(Clone, Copy)]
pub(super) struct RedisServer<'a> {
    pub(super) url: &'a RedisUrl,
    pub(super) node: &'a Node,
}

impl RedisServer<'_> {
    pub(super) fn connect(self) -> Result<RedisConnection, ExchangeError> {
        let url = self.url;
        let tls =
            url.tls.then(|| socket::tls_config(url)).transpose().map_err(ExchangeError::Fatal)?;
        let stream = socket::connect(self.node, url.timeout, tls)
            .map_err(|error| self.failure(error.into()))?;
        let mut connection = RedisConnection {
            stream: BufReader::with_capacity(BUFFER, stream),
            parser: Parser::new(),
        };
        if url.user.is_some() || url.password.is_some() {
            self.ask(
                &mut connection,
                cmd("AUTH").arg(&url.user).arg(url.password.as_deref().unwrap_or("")),
            )?;
        }
        if url.db != 0 {
            self.ask(&mut connection, cmd("SELECT").arg(url.db))?;
        }
        Ok(connection)
    }

    /// Makes a request on a connection that has no other under way.
    pub(super) fn ask(
        self,
        connection: &mut RedisConnection,
        command: &Cmd,
    ) -> Result<Value, ExchangeError> {
        self.send(connection, &command.get_packed_command())?;
        match self.receive(connection)? {
            Value::ServerError(error) => Err(self.refusal(&error)),
            reply => Ok(reply),
        }
    }

    pub(super) fn send(
        self,
        connection: &mut RedisConnection,
        packed: &[u8],
    ) -> Result<(), ExchangeError> {
        let stream = connection.stream.get_mut();
        stream.write_all(packed).and_then(|()| stream.flush()).map_err(|error| {
            // A server that hangs up on a request may have said why.
            let has_hung_up =
                matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset);
            match has_hung_up.then(|| self.receive(connection)) {
                Some(Ok(Value::ServerError(why))) => self.refusal(&why),
                _ => self.failure(error.into()),
            }
        })
    }

    /// The next reply, which may be a refusal.
    pub(super) fn receive(self, connection: &mut RedisConnection) -> Result<Value, ExchangeError> {
        let reply = connection.parser.parse_value(connection.stream.by_ref().take(MAX_REPLY));
        reply.map_err(|error| self.failure(error))
    }

    fn failure(self, error: RedisError) -> ExchangeError {
        if let Err(stop) = interrupt::check() {
            ExchangeError::Fatal(stop.into())
        } else if error.is_timeout() {
            let cause =
                format!("it does not answer in time (timeout={})", self.url.timeout.as_secs_f64());
            ExchangeError::Fatal(Error::Unreachable(self.message("can't be reached", cause)))
        } else if error.is_io_error() {
            ExchangeError::Broken(Error::Unreachable(self.message("can't be reached", error)))
        } else {
            ExchangeError::Fatal(Error::Refused(
                self.message("does not speak Redis's protocol", error),
            ))
        }
    }

    pub(super) fn refusal(self, error: &ServerError) -> ExchangeError {
        let (code, details) = (error.code(), error.details().unwrap_or_default());
        let message = |what: &str| self.message(what, format!("{code} {details}"));
        let refused = |what: &str| ExchangeError::Fatal(Error::Refused(message(what)));
        let moving = || Error::Unreachable(message("keeps redirecting"));
        let unavailable =
            |what: &str| ExchangeError::Unavailable(Error::Unreachable(message(what)));
        // Redis 6 wraps the errors of a script's commands in an ERR.
        let is = |wanted: &str| code == wanted || details.contains(&format!("-{wanted} "));
        match (code, self.node.redirects_to(details)) {
            ("MOVED" | "ASK" | "CROSSSLOT", _) if !self.url.cluster => {
                refused("is part of a cluster, so its URL starts with redis+cluster://")
            }
            ("ASK", Some(node)) => ExchangeError::Ask(node, moving()),
            ("MOVED", _) => ExchangeError::Moved(moving()),
            ("TRYAGAIN" | "BUSY" | "CLUSTERDOWN", _) => {
                ExchangeError::TryAgain(Error::Unreachable(message("is not ready")))
            }
            ("LOADING" | "MASTERDOWN", _) => unavailable("is not ready"),
            _ if is("READONLY") => unavailable("is a replica, and takes no writes"),
            _ if is("NOREPLICAS") => unavailable("has too few replicas to take writes"),
            _ if is("MISCONF") => unavailable("can't save to its disk, and takes no writes"),
            _ if details.contains("max number of clients") => unavailable("has too many clients"),
            ("WRONGPASS", _) => refused("refuses the user or the password"),
            // Before a login, Redis does not even read a long request.
            _ if code == "NOAUTH" || details.contains("unauthenticated") => {
                refused("needs a password, as in redis://:PASSWORD@HOST")
            }
            _ if code == "OOM" || details.contains("OOM command") => refused("is full"),
            _ => refused("refuses"),
        }
    }

    fn message(self, what: &str, cause: impl Display) -> String {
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
