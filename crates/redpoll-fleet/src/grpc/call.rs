//! A stream of frames as the body of an HTTP/2 request or response.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::header::{CONTENT_TYPE, TE};
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body as HttpBody, Frame as HttpFrame, Incoming};
use tonic::body::Body;
use tonic::{Code, Status};

use super::decode::FrameDecoder;
use super::encode::encode;
use crate::wire::Frame;
use crate::{Error, Result};

pub(crate) const LEASE: &str = "/redpoll.fleet.v1.Manager/Lease";
pub(crate) const ATTEND: &str = "/redpoll.fleet.v1.Manager/Attend";

const GRPC: HeaderValue = HeaderValue::from_static("application/grpc");

fn body(frames: impl Stream<Item = Frame> + Send + 'static, trailers: Option<HeaderMap>) -> Body {
    let messages = frames.flat_map(|frame| stream::iter(encode(frame))).map(HttpFrame::data);
    let all = messages.chain(stream::iter(trailers.map(HttpFrame::trailers)));
    Body::new(StreamBody::new(all.map(Ok::<_, Infallible>)))
}

/// The call of the method at `path`, which sends `frames`.
pub(crate) fn request(
    origin: &Uri,
    path: &'static str,
    frames: impl Stream<Item = Frame> + Send + 'static,
) -> Request<Body> {
    let (mut request, mut uri) = (Request::new(body(frames, None)), origin.clone().into_parts());
    uri.path_and_query = Some(http::uri::PathAndQuery::from_static(path));
    (*request.method_mut(), *request.uri_mut()) =
        (Method::POST, uri.try_into().unwrap_or_default());
    request
        .headers_mut()
        .extend([(TE, HeaderValue::from_static("trailers")), (CONTENT_TYPE, GRPC)]);
    request
}

/// The response that sends `frames`, and then the status OK.
pub(crate) fn response(frames: impl Stream<Item = Frame> + Send + 'static) -> Response<Body> {
    let trailers = HeaderMap::from_iter([(Status::GRPC_STATUS, 0.into())]);
    let mut response = Response::new(body(frames, Some(trailers)));
    response.headers_mut().insert(CONTENT_TYPE, GRPC);
    response
}

/// The frames of an answer, unless it is a refusal.
pub(crate) fn frames_of_response(
    response: hyper::Result<Response<Incoming>>,
) -> Result<impl Stream<Item = Result<Frame>>> {
    let response = response.map_err(lost)?;
    check_status(response.headers())?;
    match response.status() {
        StatusCode::OK => Ok(frames_of_request(response.into_body())),
        StatusCode::NOT_FOUND => Err(Status::unimplemented("").into()),
        other => Err(Status::unavailable(format!("the answer has the HTTP status {other}")).into()),
    }
}

/// The frames in `body`. The stream ends after an error.
pub(crate) fn frames_of_request(
    body: impl HttpBody<Data = Bytes, Error: std::error::Error> + Unpin,
) -> impl Stream<Item = Result<Frame>> {
    let start = (body, FrameDecoder::default(), Bytes::new());
    stream::try_unfold(start, async |(mut body, mut decoder, mut input)| {
        loop {
            if let Some(frame) = decoder.decode(&mut input)? {
                return Ok(Some((frame, (body, decoder, input))));
            }
            // An empty piece would keep its whole buffer in memory.
            input = Bytes::new();
            match body.frame().await.transpose().map_err(lost)?.map(HttpFrame::into_data) {
                Some(Ok(data)) => input = data,
                Some(Err(other)) => other.trailers_ref().into_iter().try_for_each(check_status)?,
                None if decoder.is_between_messages() => return Ok(None),
                None => return Err(Error::Unreachable("the connection is closed".into())),
            }
        }
    })
}

fn check_status(headers: &HeaderMap) -> Result<()> {
    let failure = Status::from_header_map(headers).filter(|status| status.code() != Code::Ok);
    failure.map_or(Ok(()), |status| Err(status.into()))
}

fn lost(error: impl std::error::Error) -> Error {
    Error::Unreachable(format!("the connection is lost: {}", crate::error::cause(&error)))
}
