//! The calls of `fleet.proto` once `auth.rs` has admitted them.

use std::sync::Arc;

use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use redpoll_sys::process::lock;
use redpoll_sys::text;
use tonic::body::Body;
use tonic::{Request, Response, Status, Streaming};
use tower::ServiceExt;

use super::{Hub, RpcCaller};
use crate::wire::manager_server::{Manager, ManagerServer};
use crate::wire::{self, JoinRequest, Name, Nothing, Secret, Summary, Summons, Token, Tokens};
use crate::{Error, Result, grpc};

struct GrpcService(Arc<Hub>);

/// Serves one call of `caller`.
pub(super) async fn answer(
    hub: Arc<Hub>,
    mut request: http::Request<Body>,
    caller: RpcCaller,
) -> http::Response<Body> {
    let frames = |request: http::Request<_>| grpc::frames_of_request(request.into_body());
    match request.uri().path() {
        grpc::LEASE => grpc::response(hub.lease(frames(request), caller)),
        grpc::ATTEND => grpc::response(hub.attend(frames(request), caller)),
        _ => {
            request.extensions_mut().insert(caller);
            let server = ManagerServer::new(GrpcService(hub));
            let Ok(response) =
                server.max_decoding_message_size(wire::MAX_MESSAGE).oneshot(request).await;
            response
        }
    }
}

type Unary<T> = Result<Response<T>, Status>;
type ResponseStream<T> = BoxStream<'static, Result<T, Status>>;

fn open<T>(request: Request<T>) -> Result<(T, RpcCaller), Status> {
    let (_, mut extensions, message) = request.into_parts();
    Ok((message, extensions.remove().ok_or_else(|| Status::internal("the call has no caller"))?))
}

impl GrpcService {
    /// Runs `work` on a thread that may block on the disk, and logs the `action` if it succeeds.
    async fn manage<T: Send + 'static>(
        &self,
        action: String,
        work: impl FnOnce(&Hub) -> Result<T> + Send + 'static,
    ) -> Unary<T> {
        let hub = self.0.clone();
        let done = tokio::task::spawn_blocking(move || work(&hub)).await;
        let done = done.map_err(|_| Status::unavailable("the manager is stopping"))??;
        (self.0.log)(&text::line(&action));
        Ok(done.into())
    }
}

#[tonic::async_trait]
impl Manager for GrpcService {
    async fn pulse(&self, request: Request<Streaming<Nothing>>) -> Unary<ResponseStream<Nothing>> {
        let (heard, caller) = open(request)?;
        let heard = heard.filter(move |beat| {
            let _ = &caller;
            std::future::ready(beat.is_err())
        });
        Ok(stream::select(wire::beats().map(Ok), heard).boxed().into())
    }

    async fn join(&self, request: Request<JoinRequest>) -> Unary<ResponseStream<Summons>> {
        let (request, caller) = open(request)?;
        Ok(self.0.join(request, caller).await?.into())
    }

    async fn summarize(&self, _: Request<Nothing>) -> Unary<Summary> {
        Ok(self.0.summary().into())
    }

    async fn issue_token(&self, request: Request<Token>) -> Unary<Secret> {
        let token = request.into_inner();
        let action = format!("the {} token {} is issued", token.role, token.name);
        self.manage(action, |hub| Ok(Secret { secret: lock(&hub.tokens).issue(token)? })).await
    }

    async fn list_tokens(&self, _: Request<Nothing>) -> Unary<Tokens> {
        Ok(Tokens { tokens: lock(&self.0.tokens).list() }.into())
    }

    async fn revoke_token(&self, request: Request<Name>) -> Unary<Nothing> {
        let (Name { name }, caller) = open(request)?;
        if caller.credential.is_some_and(|credential| credential.token.name == name) {
            let why = "a token can't revoke itself: issue another admin token, and use that";
            return Err(Error::Invalid(why.into()).into());
        }
        let action = format!("the token {name} is revoked");
        self.manage(action, move |hub| lock(&hub.tokens).revoke(&name).map(|()| Nothing {})).await
    }

    async fn release_name(&self, request: Request<Name>) -> Unary<Nothing> {
        let Name { name } = request.into_inner();
        let action = format!("the name {name} is released");
        self.manage(action, move |hub| hub.release_name(&name).map(|()| Nothing {})).await
    }
}
