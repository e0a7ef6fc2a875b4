//! Lets connections in, and checks each call's token before anything else is read.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use redpoll_sys::process::lock;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, SetOnce};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::body::Body;

use super::tokens::{Credential, Role};
use super::unauthenticated::Unauthenticated;
use super::{Hub, RpcCaller, service};
use crate::net::{Listener, ReadTurns, Watched, flow, serve_http2};

/// The time that a connection has to show a token.
const PATIENCE: Duration = Duration::from_secs(10);
/// How long a connection with a bad token stays open, so that the client receives the refusal.
const REFUSAL_TIME: Duration = Duration::from_secs(1);
/// The calls that a worker's connection may have open.
const MAX_WORKERS_CALLS: usize = 16;

/// One connection to the manager.
struct IncomingConnection {
    hub: Arc<Hub>,
    unauthenticated: Unauthenticated,
    number: u64,
    peer: SocketAddr,
    /// The token that its first call showed. A connection gets no second try.
    credential: SetOnce<Option<Arc<Credential>>>,
    calls: Arc<Semaphore>,
    turns: ReadTurns,
}

/// Accepts and serves connections. All of them end when this future is dropped.
pub(super) async fn serve(mut listener: Listener, acceptor: TlsAcceptor, hub: Arc<Hub>) {
    let (unauthenticated, mut connections) = (Unauthenticated::default(), JoinSet::new());
    let turns = ReadTurns::default();
    for number in 1.. {
        let (socket, peer) = listener.accept().await;
        let evicted = unauthenticated.enter(number).await;
        let calls = Arc::new(Semaphore::new(MAX_WORKERS_CALLS));
        let incoming = IncomingConnection {
            hub: hub.clone(),
            unauthenticated: unauthenticated.clone(),
            number,
            peer,
            credential: SetOnce::new(),
            calls,
            turns: turns.clone(),
        };
        connections.spawn(Arc::new(incoming).serve(socket, acceptor.clone(), evicted));
        while connections.try_join_next().is_some() {}
    }
}

impl IncomingConnection {
    async fn serve(
        self: Arc<Self>,
        socket: TcpStream,
        acceptor: TlsAcceptor,
        evicted: CancellationToken,
    ) {
        let until_refused = async {
            let shown =
                evicted.run_until_cancelled(tokio::time::timeout(PATIENCE, self.credential.wait()));
            match shown.await {
                Some(Ok(Some(credential))) => {
                    self.unauthenticated.leave(self.number);
                    credential.revoked.cancelled().await;
                }
                Some(Ok(None)) => tokio::time::sleep(REFUSAL_TIME).await,
                None | Some(Err(_)) => {}
            }
        };
        tokio::select! {
            _ = self.serve_calls(socket, acceptor) => {}
            () = until_refused => {}
        }
        self.unauthenticated.leave(self.number);
    }

    async fn serve_calls(self: &Arc<Self>, socket: TcpStream, acceptor: TlsAcceptor) -> Option<()> {
        socket.readable().await.ok()?;
        let start = Instant::now();
        let mut socket =
            Box::pin(acceptor.accept(Watched::new(socket, Some(self.turns.clone())))).await.ok()?;
        // A connection that can't send keeps one frame with its header, and not rustls's 64 KiB.
        socket.get_mut().1.set_buffer_limit(Some(flow::MAX_FRAME as usize + 9));
        let answer = |request| {
            let (admitted, hub) = (self.admit(&request), self.hub.clone());
            async move {
                match admitted {
                    Ok(caller) => service::answer(hub, request, caller).await,
                    Err(status) => status.into_http(),
                }
            }
        };
        serve_http2(socket, start.elapsed(), answer).await.ok()
    }

    fn admit(&self, request: &http::Request<Body>) -> Result<RpcCaller, Status> {
        let header = request.headers().get(http::header::AUTHORIZATION);
        let secret = header.and_then(|header| header.to_str().ok()?.strip_prefix("Bearer "));
        let shown = secret.and_then(|secret| lock(&self.hub.tokens).check(secret)).map(Arc::new);
        let _ = self.credential.set(shown.clone());
        let first = self.credential.get().cloned().flatten();
        let Some(credential) =
            first.filter(|first| shown.is_some_and(|shown| shown.token == first.token))
        else {
            return Err(Status::unauthenticated(
                "the token is refused: it is wrong, or has been revoked",
            ));
        };
        let method = request.uri().path().rsplit('/').next().unwrap_or_default();
        let (roles, action): (&[_], _) = match method {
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
        if !roles.contains(&credential.role) {
            return Err(Status::permission_denied(format!(
                "this {} token can't {action}",
                credential.role.name()
            )));
        }
        let permit =
            (credential.role == Role::Join).then(|| self.calls.clone().try_acquire_owned());
        let permit = permit
            .transpose()
            .map_err(|_| Status::resource_exhausted("the connection has too many calls"))?;
        Ok(RpcCaller {
            credential: Some(credential),
            connection: self.number,
            address: self.peer.to_string(),
            _permit: permit.map(Arc::new),
        })
    }
}
