//! A user's connection to a manager, through which workers are leased.

use std::sync::Arc;
use std::time::{Duration, Instant};

use redpoll_sys::process::PerProcess;
use tokio::runtime::Handle;

use super::WorkerSession;
use super::exchange::Exchange;
use crate::access::{Access, Connection};
use crate::runtime::{self, Backoff, pause, wait};
use crate::url::Url;
use crate::wire::lease_request::Wanted;
use crate::wire::{self, Name, Nothing};
use crate::{Endpoint, Error, Result, Summary, Token};

/// How far past a request's timeout its answer, or a worker's welcome, may come.
const SLACK: Duration = Duration::from_secs(3);

/// Which worker is wanted, and on what terms. Make it with [`LeaseRequest::new`] and set what you need.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LeaseRequest {
    /// A kind or a name; `None` for any worker.
    pub kind: Option<String>,
    /// Higher goes first; among equals, the older. 1 by default.
    pub priority: i32,
    /// How long to wait for a worker.
    pub timeout: Option<Duration>,
    /// When the lease is taken away.
    pub lease_timeout: Option<Duration>,
}

impl Default for LeaseRequest {
    fn default() -> Self {
        Self { kind: None, priority: 1, timeout: None, lease_timeout: None }
    }
}

impl LeaseRequest {
    /// A request for a worker with this kind or name, without any timeout.
    pub fn new(kind: impl Into<String>) -> Self {
        Self { kind: Some(kind.into()), ..Self::default() }
    }
}

/// Who this process is, for people who read a manager's summary.
pub(crate) fn user() -> String {
    let login = std::env::var("USER").map(|login| login + "@").unwrap_or_default();
    format!("{login}{}:{}", redpoll_sys::process::host_name(), std::process::id())
}

/// A connection to a manager, which threads can share. It connects again after a loss, or a fork.
pub struct ManagerSession {
    endpoint: Endpoint,
    connection: PerProcess<Option<Arc<Connection>>>,
}

impl ManagerSession {
    /// Connects, and has the token checked.
    pub fn connect(endpoint: Endpoint) -> Result<Self> {
        let session = Self { endpoint, connection: PerProcess::new() };
        session.with(async |_| Ok(()))?;
        Ok(session)
    }

    pub(crate) async fn connection(&self) -> Result<Arc<Connection>> {
        if let Some(open) = self.connection.lock().clone().filter(|old| !old.is_closed()) {
            return Ok(open);
        }
        let opened = Connection::open(&self.endpoint).await?;
        Ok(self.connection.lock().insert(opened).clone())
    }

    fn with<T>(&self, work: impl AsyncFnOnce(Arc<Connection>) -> Result<T>) -> Result<T> {
        wait(&runtime::shared()?, async { work(self.connection().await?).await })
    }

    /// The workers, the leases, and why each request waits.
    pub fn summary(&self) -> Result<Summary> {
        self.with(async |connection| Access::Remote(connection).summary().await)
    }

    /// Waits for a worker, and leases it until the session is dropped. The wait outlasts a restart
    /// of the manager.
    pub fn request(&self, request: &LeaseRequest) -> Result<WorkerSession> {
        self.lease(request.kind.clone().map(Wanted::Key), request)
    }

    fn lease(&self, wanted: Option<Wanted>, terms: &LeaseRequest) -> Result<WorkerSession> {
        let (runtime, start, mut backoff) =
            (runtime::shared()?, Instant::now(), Backoff::default());
        let left = || terms.timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
        loop {
            let request = wire::LeaseRequest {
                wanted: wanted.clone(),
                priority: terms.priority,
                timeout: left().map(|left| left.as_secs_f64()),
                lease_timeout: terms.lease_timeout.map(|timeout| timeout.as_secs_f64()),
                user: user(),
                resumes: false,
            };
            let patience = left().map_or(Duration::MAX, |left| left.saturating_add(SLACK));
            let open =
                async { Exchange::open(&Access::Remote(self.connection().await?), request).await };
            let silent = |_| {
                Error::Timeout("no worker came in time: it, or the manager, does not answer".into())
            };
            match wait(&runtime, async {
                tokio::time::timeout(patience, open).await.map_err(silent)?
            }) {
                Err(error @ (Error::Lost(_) | Error::Unreachable(_))) => match left() {
                    Some(Duration::ZERO) => {
                        return Err(Error::Timeout(format!("no worker came in time: {error}")));
                    }
                    left => pause(&runtime, backoff.next().min(left.unwrap_or(Duration::MAX)))?,
                },
                opened => return Ok(WorkerSession::new(opened?, Handle::clone(&runtime))),
            }
        }
    }

    /// Leases a worker and does `work` with it. If that fails because the worker is lost, it is done
    /// again with another, up to `retries` times.
    pub fn request_and_run<T>(
        &self,
        request: &LeaseRequest,
        retries: u32,
        mut work: impl FnMut(WorkerSession) -> Result<T>,
    ) -> Result<T> {
        for _ in 0..retries {
            match work(self.request(request)?) {
                Err(Error::Lost(_)) => {}
                other => return other,
            }
        }
        work(self.request(request)?)
    }

    /// Makes a token, and gives its URL. The manager can't show it again.
    #[doc(hidden)]
    pub fn issue_token(
        &self,
        name: String,
        role: String,
        worker: Option<String>,
    ) -> Result<String> {
        let token = Token { name, role, worker, issued: 0 };
        let issued =
            self.with(async |connection| Ok(connection.client().issue_token(token).await?))?;
        Ok(Url { token: issued.into_inner().secret, ..self.endpoint.url() }.reveal())
    }

    #[doc(hidden)]
    pub fn tokens(&self) -> Result<Vec<Token>> {
        self.with(async |connection| {
            Ok(connection.client().list_tokens(Nothing {}).await?.into_inner().tokens)
        })
    }

    #[doc(hidden)]
    pub fn revoke_token(&self, name: String) -> Result<()> {
        self.with(async |connection| {
            Ok(connection.client().revoke_token(Name { name }).await.map(drop)?)
        })
    }

    #[doc(hidden)]
    pub fn release_name(&self, name: String) -> Result<()> {
        self.with(async |connection| {
            Ok(connection.client().release_name(Name { name }).await.map(drop)?)
        })
    }
}

impl WorkerSession {
    /// Connects to a worker that listens, and waits up to `timeout` while another has it.
    pub fn connect(endpoint: Endpoint, timeout: Option<Duration>) -> Result<Self> {
        let terms = LeaseRequest { timeout, ..LeaseRequest::default() };
        ManagerSession::connect(endpoint)?.lease(Some(Wanted::Listener(Nothing {})), &terms)
    }
}
