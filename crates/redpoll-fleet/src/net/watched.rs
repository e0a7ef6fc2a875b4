//! A socket that reads ahead, and whose reads fail after a silence.
//!
//! HTTP/2's own pings would not do: on a slow line the answer waits behind an upload, and a connection
//! that is hard at work counts as dead. Here any byte is a sign of life.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep};
use tokio_util::io::poll_read_buf;

use crate::wire::SILENCE;

/// rustls asks for 4 KiB at a time, and a system call costs as much as decrypting that.
const READ_AHEAD: usize = 64 << 10;

pub(crate) struct Watched {
    socket: TcpStream,
    /// What has been read and not taken. Its buffer is freed whenever the socket has no more.
    ahead: BytesMut,
    heard: Instant,
    /// It is set anew when it rings, and not with each read.
    alarm: Pin<Box<Sleep>>,
}

impl Watched {
    pub(crate) fn new(socket: TcpStream) -> Self {
        Self {
            socket,
            ahead: BytesMut::new(),
            heard: Instant::now(),
            alarm: Box::pin(tokio::time::sleep(SILENCE)),
        }
    }
}

impl AsyncRead for Watched {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { socket, ahead, heard, .. } = &mut *self;
        let mut is_ready = !ahead.is_empty();
        if !is_ready && socket.poll_read_ready(context)?.is_ready() {
            ahead.reserve(READ_AHEAD);
            is_ready = poll_read_buf(Pin::new(socket), context, ahead)?.is_ready();
            *heard = if is_ready { Instant::now() } else { *heard };
        }
        if is_ready {
            let count = ahead.len().min(into.remaining());
            into.put_slice(&ahead[..count]);
            ahead.advance(count);
            return Poll::Ready(Ok(()));
        }
        *ahead = BytesMut::new();
        loop {
            ready!(self.alarm.as_mut().poll(context));
            let end = self.heard + SILENCE;
            if end <= Instant::now() {
                let why = format!("nothing has come for {} s", SILENCE.as_secs());
                return Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, why)));
            }
            self.alarm.as_mut().reset(end);
        }
    }
}

impl AsyncWrite for Watched {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(context, pieces)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
