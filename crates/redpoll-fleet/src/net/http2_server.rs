//! Serves the HTTP/2 requests of one connection, with a window that is fitted to its line.
//!
//! This uses h2 itself, since hyper can't change a window once a connection has begun.

use std::future::poll_fn;
use std::pin::pin;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use h2::server::{Builder, SendResponse};
use h2::{Ping, PingPong, RecvStream, SendStream};
use http::{Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body as _, Frame};
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::body::Body;

use super::flow;

/// The calls that a connection may have open.
const MAX_CALLS: u32 = 1 << 17;
const MAX_HEADERS: u32 = 16 << 10;
/// The most round trips that are timed after the handshake's.
const PINGS: usize = 4;

/// Has `answer` serve each request on `socket`, until the connection ends. `handshake` is how long
/// its TLS handshake took.
pub(crate) async fn serve_http2<F: Future<Output = Response<Body>> + Send + 'static>(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    handshake: Duration,
    answer: impl Fn(Request<Body>) -> F,
) -> Result<(), h2::Error> {
    let mut connection = Builder::new()
        .initial_window_size(flow::LEAST_WINDOW)
        .initial_connection_window_size(flow::CONNECTION_WINDOW)
        .max_frame_size(flow::MAX_FRAME)
        .max_header_list_size(MAX_HEADERS)
        .max_concurrent_streams(MAX_CALLS)
        // A run calls all of its requests off at once, and does so for weeks.
        .max_pending_accept_reset_streams(MAX_CALLS as usize)
        .max_local_error_reset_streams(None)
        .handshake::<_, Bytes>(socket)
        .await?;
    let mut window = pin!(larger_window(connection.ping_pong(), handshake).fuse());
    loop {
        tokio::select! {
            accepted = connection.accept() => {
                let Some((request, to)) = accepted.transpose()? else { return Ok(()) };
                tokio::spawn(respond(answer(request.map(body_of)), to));
            }
            Some(size) = &mut window => {
                // This fails only if the peer has not acknowledged the first window, which then stays.
                let _ = connection.set_initial_window_size(size);
            }
        }
    }
}

/// The window for the line, if it needs more than the least. A busy processor at either end makes a
/// round trip look longer than it is, so the shortest of a few counts.
async fn larger_window(pings: Option<PingPong>, handshake: Duration) -> Option<u32> {
    let (mut pings, mut window) = (pings?, flow::stream_window(handshake));
    for _ in 0..PINGS {
        if window == flow::LEAST_WINDOW {
            return None;
        }
        let start = Instant::now();
        pings.ping(Ping::opaque()).await.ok()?;
        window = window.min(flow::stream_window(start.elapsed()));
    }
    Some(window)
}

/// A request's data. The sender may send more as soon as a piece has been taken.
fn body_of(received: RecvStream) -> Body {
    let pieces = stream::try_unfold(received, async |mut received| {
        let Some(data) = received.data().await.transpose()? else { return Ok(None) };
        let _ = received.flow_control().release_capacity(data.len());
        Ok::<_, h2::Error>(Some((Frame::data(data), received)))
    });
    Body::new(StreamBody::new(pieces))
}

/// Sends the `response`, and drops it as soon as the peer calls the request off.
async fn respond(
    response: impl Future<Output = Response<Body>>,
    mut to: SendResponse<Bytes>,
) -> Option<()> {
    let (head, mut body) = tokio::select! {
        biased;
        response = response => response.into_parts(),
        _ = poll_fn(|context| to.poll_reset(context)) => return None,
    };
    let mut sent = to.send_response(Response::from_parts(head, ()), body.is_end_stream()).ok()?;
    if body.is_end_stream() {
        return Some(());
    }
    loop {
        let frame = tokio::select! {
            biased;
            _ = poll_fn(|context| sent.poll_reset(context)) => return None,
            frame = body.frame() => frame.transpose().ok()?,
        };
        match frame.map(Frame::into_data) {
            Some(Ok(data)) => send_when_there_is_room(&mut sent, data).await?,
            Some(Err(trailers)) => return sent.send_trailers(trailers.into_trailers().ok()?).ok(),
            None => return sent.send_data(Bytes::new(), true).ok(),
        }
    }
}

/// h2 would queue any amount, so this waits until the peer's window has some room.
async fn send_when_there_is_room(sent: &mut SendStream<Bytes>, data: Bytes) -> Option<()> {
    sent.reserve_capacity(1);
    while sent.capacity() == 0 {
        poll_fn(|context| sent.poll_capacity(context)).await?.ok()?;
    }
    sent.send_data(data, false).ok()
}
