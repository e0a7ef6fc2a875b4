//! The HTTP server, which runs on threads of its own.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use http::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use redpoll_fleet::serving::{Listener, Threads, bind, wait};
use redpoll_fleet::{Error, Result};
use redpoll_sys::{IoContext, interrupt};
use tokio::task::JoinSet;

use crate::routes::Routes;
use crate::{Sources, auth};

const MAX_CONNECTIONS: usize = 256;
/// How long a client may take to send a request's headers.
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_HEAD: usize = 64 << 10;
/// A client that reads no responses must not hold a connection forever. A browser reconnects.
const CONNECTION_LIFETIME: Duration = Duration::from_secs(300);
/// A page that has not polled for this long counts as closed. It polls each second.
const LONGEST_POLL_GAP: Duration = Duration::from_secs(4);

/// A running dashboard, which serves until it is dropped.
pub struct Dashboard {
    url: String,
    token_file: PathBuf,
    routes: Arc<Routes>,
    threads: Threads,
}

impl Dashboard {
    /// Listens at `address`. Beyond loopback, or if it `always_needs_token`, requests need the
    /// token in `token_file`. `log` is told when connections can't be accepted.
    pub fn start(
        address: &str,
        sources: Sources,
        token_file: PathBuf,
        always_needs_token: bool,
        log: impl Fn(&str) + Send + Sync + 'static,
    ) -> Result<Self> {
        let threads = Threads::start()?;
        let (listener, _) = wait(&threads.handle, bind(&address.parse()?))?;
        let bound = listener.local_addr().cannot("listen at", address.as_ref())?;
        let token =
            (always_needs_token || !bound.ip().is_loopback()).then(|| auth::token(&token_file));
        let routes = Arc::new(Routes::new(sources, token.transpose()?));
        threads.handle.spawn(serve(Listener::new(listener, Arc::new(log)), routes.clone()));
        let url = match bound.ip().is_unspecified() {
            true => format!("http://{}:{}/", redpoll_sys::process::host_name(), bound.port()),
            false => format!("http://{bound}/"),
        };
        Ok(Self { url, token_file, routes, threads })
    }

    /// Where the page is.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The token that requests need, if any, and its file.
    pub fn token(&self) -> Option<(&str, &PathBuf)> {
        self.routes.token.as_deref().zip(Some(&self.token_file))
    }

    /// Serves until Ctrl-C.
    pub fn serve(self) -> Result<()> {
        wait(&self.threads.handle, std::future::pending::<Result<(), Error>>())
    }

    /// Stops serving, after an open page has had time to fetch the final state.
    pub fn close(self) {
        // The first poll brings the final state. By the second, the page has fetched the last round too.
        for _ in 0..2 {
            let Some(seen) = self.routes.last_poll() else { return };
            while self.routes.last_poll() == Some(seen) {
                if seen.elapsed() > LONGEST_POLL_GAP || interrupt::sleep(interrupt::TICK).is_err() {
                    return;
                }
            }
        }
    }
}

async fn serve(mut listener: Listener, routes: Arc<Routes>) {
    let mut connections = JoinSet::new();
    loop {
        let ((socket, _), routes) = (listener.accept().await, routes.clone());
        while connections.try_join_next().is_some() {}
        let service = service_fn(move |request: Request<Incoming>| {
            let (routes, head) = (routes.clone(), request.into_parts().0);
            async move { Ok::<_, Infallible>(routes.answer(head).await) }
        });
        if connections.len() < MAX_CONNECTIONS {
            let connection = Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(HEADER_TIMEOUT)
                .max_header_size(MAX_HEAD)
                .serve_connection(TokioIo::new(socket), service);
            connections.spawn(tokio::time::timeout(CONNECTION_LIFETIME, connection));
        } else {
            listener.warn_of_limit(MAX_CONNECTIONS);
        }
    }
}
