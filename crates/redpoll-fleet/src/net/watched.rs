//! A socket that reads ahead, and whose reads fail after a silence.
//!
//! HTTP/2's own pings would not do: on a slow line the answer waits behind an upload, and a connection
//! that is hard at work counts as dead. Here any byte is a sign of life.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BufMut, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::task::JoinHandle;
use tokio::time::{Instant, Sleep};
use tokio_util::io::poll_read_buf;

use super::turns::ReadTurns;
use crate::wire::SILENCE;

/// The first read after a pause. A short message needs no more.
const SHORT_READ: usize = 16 << 10;
/// Each read while more is waiting. rustls asks for 4 KiB at a time, and a system call costs as much
/// as decrypting that.
const LONG_READ: usize = 128 << 10;

pub(crate) struct Watched {
    socket: TcpStream,
    /// What has been read and not taken. Its buffer is freed whenever the reader has to wait.
    ahead: BytesMut,
    /// Whether the last read filled its buffer, so that the next is a long one.
    has_more: bool,
    /// Whom a long read takes turns with, and the turn that is being waited for.
    turns: Option<ReadTurns>,
    turn: Option<JoinHandle<()>>,
    heard: Instant,
    /// The timer for a silence. It is reset when it fires, which is cheaper than with each read.
    alarm: Pin<Box<Sleep>>,
}

impl Watched {
    pub(crate) fn new(socket: TcpStream, turns: Option<ReadTurns>) -> Self {
        let (heard, alarm) = (Instant::now(), Box::pin(tokio::time::sleep(SILENCE)));
        Self { socket, ahead: BytesMut::new(), has_more: false, turns, turn: None, heard, alarm }
    }

    /// Fills `ahead`, which is empty, with what the socket has. It stays empty at the socket's end.
    fn poll_read_ahead(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if let Some(turns) = self.turns.as_ref().filter(|_| self.has_more) {
            // The task fails only when the runtime is ending.
            let _ = ready!(Pin::new(self.turn.get_or_insert_with(|| turns.next())).poll(context));
            self.turn = None;
        }
        let len = if std::mem::take(&mut self.has_more) { LONG_READ } else { SHORT_READ };
        if self.socket.poll_read_ready(context)?.is_ready() {
            self.ahead.reserve(len);
            let room = &mut (&mut self.ahead).limit(len);
            if let Poll::Ready(count) = poll_read_buf(Pin::new(&mut self.socket), context, room)? {
                (self.has_more, self.heard) = (count == len, Instant::now());
                return Poll::Ready(Ok(()));
            }
        }
        self.poll_silence(context).map(Err)
    }

    fn poll_silence(&mut self, context: &mut Context<'_>) -> Poll<io::Error> {
        loop {
            ready!(self.alarm.as_mut().poll(context));
            let end = self.heard + SILENCE;
            if end <= Instant::now() {
                let why = format!("nothing has come for {} s", SILENCE.as_secs());
                return Poll::Ready(io::Error::new(io::ErrorKind::TimedOut, why));
            }
            self.alarm.as_mut().reset(end);
        }
    }
}

impl AsyncRead for Watched {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.ahead.is_empty() && self.poll_read_ahead(context)?.is_pending() {
            self.ahead = BytesMut::new();
            return Poll::Pending;
        }
        let count = self.ahead.len().min(into.remaining());
        into.put_slice(&self.ahead[..count]);
        self.ahead.advance(count);
        Poll::Ready(Ok(()))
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
