//! Lets connections in, and checks each call's token before anything else is read.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::server::conn::http2::Builder;
use hyper_util::rt::{TokioExecutor, TokioIo};
use redpoll_sys::process::lock;
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SetOnce};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tower::ServiceExt;

use super::Hub;
use super::lobby::Lobby;
use super::service::Service;
use super::tokens::{Pass, Role};
use crate::net::{Listener, Watched};
use crate::wire::{self, manager_server::ManagerServer};

/// The time that a connection has to show a token.
const PATIENCE: Duration = Duration::from_secs(10);
/// The time that one with a bad token has to hear so.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// The calls that a user's connection may have open, and a worker's.
const MAX_CALLS: u32 = 1 << 17;
const MAX_WORKERS_CALLS: usize = 16;

/// Who makes a call.
#[derive(Clone)]
pub(crate) struct Caller {
    /// `None` within the manager's process.
    pub(super) pass: Option<Arc<Pass>>,
    pub(super) connection: u64,
    pub(super) address: String,
    /// The call counts against its connection for as long as this lasts.
    _place: Option<Arc<OwnedSemaphorePermit>>,
}

impl Caller {
    pub(crate) fn local() -> Self {
        Self { pass: None, connection: 0, address: "this process".into(), _place: None }
    }
}

struct Door {
    hub: Arc<Hub>,
    lobby: Lobby,
    number: u64,
    peer: SocketAddr,
    /// What its first call showed. A connection gets no second try.
    pass: SetOnce<Option<Arc<Pass>>>,
    calls: Arc<Semaphore>,
}

/// All connections end when this is dropped.
pub(super) async fn serve(mut listener: Listener, acceptor: TlsAcceptor, hub: Arc<Hub>) {
    let (lobby, mut connections) = (Lobby::default(), JoinSet::new());
    for number in 1.. {
        let (socket, peer) = listener.accept().await;
        let thrown_out = lobby.enter(number).await;
        let calls = Arc::new(Semaphore::new(MAX_WORKERS_CALLS));
        let door = Door {
            hub: hub.clone(),
            lobby: lobby.clone(),
            number,
            peer,
            pass: SetOnce::new(),
            calls,
        };
        connections.spawn(Arc::new(door).serve(socket, acceptor.clone(), thrown_out));
        while connections.try_join_next().is_some() {}
    }
}

impl Door {
    async fn serve(
        self: Arc<Self>,
        socket: TcpStream,
        acceptor: TlsAcceptor,
        thrown_out: CancellationToken,
    ) {
        let until_unwelcome = async {
            let shown =
                thrown_out.run_until_cancelled(tokio::time::timeout(PATIENCE, self.pass.wait()));
            match shown.await {
                Some(Ok(Some(pass))) => {
                    self.lobby.leave(self.number);
                    pass.revoked.cancelled().await;
                }
                Some(Ok(None)) => tokio::time::sleep(LAST_WORDS).await,
                None | Some(Err(_)) => {}
            }
        };
        tokio::select! {
            _ = self.converse(socket, acceptor) => {}
            () = until_unwelcome => {}
        }
        self.lobby.leave(self.number);
    }

    async fn converse(self: &Arc<Self>, socket: TcpStream, acceptor: TlsAcceptor) -> Option<()> {
        let socket = Box::pin(acceptor.accept(Watched::new(socket))).await.ok()?;
        let server = ManagerServer::new(Service(self.hub.clone()))
            .max_decoding_message_size(wire::MAX_MESSAGE);
        let door = self.clone();
        let service = hyper::service::service_fn(move |mut request: http::Request<Incoming>| {
            let admitted = door.admit(&request).map(|caller| {
                request.extensions_mut().insert(caller);
                server.clone().oneshot(request)
            });
            async move {
                match admitted {
                    Ok(response) => response.await,
                    Err(status) => Ok::<_, Infallible>(status.into_http()),
                }
            }
        });
        Builder::new(TokioExecutor::new())
            .initial_stream_window_size(wire::STREAM_WINDOW)
            .initial_connection_window_size(wire::CONNECTION_WINDOW)
            .max_frame_size(wire::MAX_HTTP_FRAME)
            .max_concurrent_streams(MAX_CALLS)
            // A run calls all of its requests off at once, and does so for weeks.
            .max_pending_accept_reset_streams(MAX_CALLS as usize)
            .max_local_error_reset_streams(None)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(socket), service)
            .await
            .ok()
    }

    fn admit(&self, request: &http::Request<Incoming>) -> Result<Caller, Status> {
        let header = request.headers().get(http::header::AUTHORIZATION);
        let secret = header.and_then(|header| header.to_str().ok()?.strip_prefix("Bearer "));
        let shown = secret.and_then(|secret| lock(&self.hub.tokens).check(secret)).map(Arc::new);
        let _ = self.pass.set(shown.clone());
        let first = self.pass.get().cloned().flatten();
        let Some(pass) =
            first.filter(|first| shown.is_some_and(|shown| shown.token == first.token))
        else {
            return Err(Status::unauthenticated(
                "the token is refused: it is wrong, or has been revoked",
            ));
        };
        let method = request.uri().path().rsplit('/').next().unwrap_or_default();
        let (roles, deed): (&[_], _) = match method {
            "Pulse" => (&[Role::Join, Role::Lease, Role::Admin], "connect"),
            "Join" | "Attend" => {
                (&[Role::Join], "join as a worker: use a join token, as in join.url")
            }
            "Lease" | "Summarize" => (
                &[Role::Lease, Role::Admin],
                "lease workers or see them: use admin.url, or a lease token",
            ),
            _ => (&[Role::Admin], "manage tokens and names: use admin.url"),
        };
        if !roles.contains(&pass.role) {
            return Err(Status::permission_denied(format!(
                "this {} token can't {deed}",
                pass.role.name()
            )));
        }
        let place = (pass.role == Role::Join).then(|| self.calls.clone().try_acquire_owned());
        let place = place
            .transpose()
            .map_err(|_| Status::resource_exhausted("the connection has too many calls"))?;
        Ok(Caller {
            pass: Some(pass),
            connection: self.number,
            address: self.peer.to_string(),
            _place: place.map(Arc::new),
        })
    }
}
