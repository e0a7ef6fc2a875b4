//! Reaches a manager, over a connection or by calls within the manager's own process.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use http::HeaderValue;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::runtime::Handle;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;
use tonic::body::Body;
use tower::ServiceExt;

use crate::link::{Frames, Link};
use crate::manager::{Hub, RpcCaller};
use crate::net::{Watched, dial, flow, tls};
use crate::runtime::OwnedTask;
use crate::wire::manager_client::ManagerClient;
use crate::wire::{self, Frame, JoinRequest, Nothing, Summary, Summons};
use crate::{Endpoint, Error, Result, grpc};

#[derive(Clone)]
pub(crate) enum Access {
    Remote(Arc<Connection>),
    Local(Arc<Hub>),
}

/// How a manager is reached.
pub(crate) enum Route {
    Dial(Endpoint),
    Own(Access),
}

impl Route {
    pub(crate) async fn open(&self) -> Result<Access> {
        match self {
            Self::Dial(endpoint) => Connection::open(endpoint).await.map(Access::Remote),
            Self::Own(access) => Ok(access.clone()),
        }
    }
}

/// A connection to a manager. It closes once it and every link on it have been dropped.
pub(crate) struct Connection {
    channel: AuthorizedChannel,
    origin: http::Uri,
    _tasks: [OwnedTask; 2],
}

/// Adds the token to each request.
#[derive(Clone)]
pub(crate) struct AuthorizedChannel {
    requests: SendRequest<Body>,
    authorization: HeaderValue,
}

impl tower::Service<http::Request<Body>> for AuthorizedChannel {
    type Response = http::Response<hyper::body::Incoming>;
    type Error = hyper::Error;
    type Future = BoxFuture<'static, hyper::Result<Self::Response>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<hyper::Result<()>> {
        self.requests.poll_ready(context)
    }

    fn call(&mut self, mut request: http::Request<Body>) -> Self::Future {
        request.headers_mut().insert(http::header::AUTHORIZATION, self.authorization.clone());
        self.requests.send_request(request).boxed()
    }
}

impl Connection {
    /// Connects, and has the token checked.
    pub(crate) async fn open(endpoint: &Endpoint) -> Result<Arc<Self>> {
        let url = endpoint.url();
        let socket = Watched::new(dial(endpoint.via.as_ref().unwrap_or(&url.address)).await?, None);
        let start = Instant::now();
        let socket = tls::connect(socket, &url, endpoint.ca.as_deref()).await?;
        let (requests, connection) = Builder::new(TokioExecutor::new())
            .initial_stream_window_size(flow::stream_window(start.elapsed()))
            .initial_connection_window_size(flow::CONNECTION_WINDOW)
            .max_frame_size(flow::MAX_FRAME)
            .handshake(TokioIo::new(socket))
            .await
            .map_err(|error| Status::from_error(error.into()))?;
        let driver = OwnedTask::spawn(&Handle::current(), connection);
        let invalid = || Error::Invalid("the URL is not valid".into());
        let mut authorization =
            HeaderValue::try_from(format!("Bearer {}", url.token)).map_err(|_| invalid())?;
        authorization.set_sensitive(true);
        let origin: http::Uri =
            format!("https://{}", url.address).parse().map_err(|_| invalid())?;
        let channel = AuthorizedChannel { requests, authorization };
        let mut client = ManagerClient::with_origin(channel.clone(), origin.clone());
        let beats = client.pulse(wire::beats()).await?.into_inner();
        let pulse = OwnedTask::spawn(&Handle::current(), beats.try_for_each(async |_| Ok(())));
        Ok(Arc::new(Self { channel, origin, _tasks: [driver, pulse] }))
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.channel.requests.is_closed()
    }

    fn client_within(&self, longest: usize) -> ManagerClient<AuthorizedChannel> {
        ManagerClient::with_origin(self.channel.clone(), self.origin.clone())
            .max_decoding_message_size(longest)
    }

    /// A client for the calls that have one answer.
    pub(crate) fn client(&self) -> ManagerClient<AuthorizedChannel> {
        self.client_within(wire::MAX_LISTING)
    }

    /// The frames that the gRPC method at `path` returns. The method is called when the stream is first polled.
    fn frames(self: &Arc<Self>, path: &'static str, sent: ReceiverStream<Frame>) -> Frames {
        let (connection, request) = (self.clone(), grpc::request(&self.origin, path, sent));
        let response = self.channel.clone().oneshot(request).map(grpc::frames_of_response);
        // The stream holds the connection, to keep it open.
        stream::once(response).try_flatten().inspect(move |_| _ = &connection).boxed()
    }
}

impl Access {
    /// The user's end of a session.
    pub(crate) fn lease(&self) -> Link {
        Link::new(|sent| match self {
            Self::Remote(connection) => connection.frames(grpc::LEASE, sent),
            Self::Local(hub) => hub.lease(sent.map(Ok), RpcCaller::local()).map(Ok).boxed(),
        })
    }

    /// The worker's end of a session.
    pub(crate) fn attend(&self) -> Link {
        Link::new(|sent| match self {
            Self::Remote(connection) => connection.frames(grpc::ATTEND, sent),
            Self::Local(hub) => hub.attend(sent.map(Ok), RpcCaller::local()).map(Ok).boxed(),
        })
    }

    pub(crate) async fn join(
        &self,
        request: JoinRequest,
    ) -> Result<BoxStream<'static, Result<Summons, Status>>> {
        Ok(match self {
            Self::Remote(connection) => connection
                .client_within(wire::MAX_MESSAGE)
                .join(request)
                .await?
                .into_inner()
                .boxed(),
            Self::Local(hub) => hub.join(request, RpcCaller::local()).await?,
        })
    }

    pub(crate) async fn summary(&self) -> Result<Summary> {
        Ok(match self {
            Self::Remote(connection) => {
                connection.client().summarize(Nothing {}).await?.into_inner()
            }
            Self::Local(hub) => hub.summary(),
        })
    }
}
