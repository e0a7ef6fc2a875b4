//! One end of a session: frames out, frames in, and messages made of them.

use std::io::Write;
use std::path::Path;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, Stream, StreamExt};
use redpoll_sys::IoContext;
use redpoll_tensor::Data;

use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::body::Body;
use crate::partial::{PartialBody, WRITING};
use crate::wire::Frame;
use crate::wire::frame::Head;
use crate::{Error, Result};

/// The frames that may wait for the socket.
const QUEUE: usize = 4;
/// A longer body goes to a file, so that a size which its sender claims allocates no memory.
const IN_MEMORY: u64 = 1 << 20;

pub(crate) type Frames = BoxStream<'static, Result<Frame>>;

/// One end of a session. Dropping it ends the session.
pub(crate) struct Link {
    pub(crate) out: mpsc::Sender<Frame>,
    pub(crate) inbox: Inbox,
}

pub(crate) struct Inbox {
    /// `None` once the stream has ended.
    frames: Option<Frames>,
    /// What has been looked at and not taken.
    next: Option<Result<Frame>>,
}

impl From<Head> for Frame {
    fn from(head: Head) -> Self {
        Self { head: Some(head), ..Self::default() }
    }
}

impl Link {
    /// A link for which `carry` takes what is sent, and gives what comes.
    pub(crate) fn new(carry: impl FnOnce(ReceiverStream<Frame>) -> Frames) -> Self {
        let (out, sent) = mpsc::channel(QUEUE);
        Self { out, inbox: Inbox { frames: Some(carry(sent.into())), next: None } }
    }

    /// A link that receives `frames`, and the stream of the frames that are sent on it.
    pub(crate) fn receiving(
        frames: impl Stream<Item = Result<Frame>> + Send + 'static,
    ) -> (Self, ReceiverStream<Frame>) {
        let (out, sent) = mpsc::channel(QUEUE);
        (Self { out, inbox: Inbox { frames: Some(frames.boxed()), next: None } }, sent.into())
    }

    /// Sends a message. Stops early if the link ends, or if a frame with a head arrives for which `is_an_end`
    /// is true; `receive` then gives that end or frame next. Other frames that arrive are dropped.
    pub(crate) async fn send(
        &mut self,
        id: u64,
        head: Head,
        body: Body,
        is_an_end: impl Fn(&Frame) -> bool,
    ) -> Result<()> {
        let ends = |frame: &Frame| frame.head.is_some() && is_an_end(frame);
        for frame in body.frames(id, head) {
            let frame = frame?;
            tokio::select! {
                biased;
                () = self.inbox.skip_to(&ends) => break,
                room = self.out.reserve() => match room {
                    Ok(room) => room.send(frame),
                    Err(_) => break,
                }
            }
        }
        Ok(())
    }
}

impl Inbox {
    /// The next frame, or why none will come.
    pub(crate) async fn receive(&mut self) -> Result<Frame> {
        if let Some(next) = self.next.take() {
            return next;
        }
        let frame = match &mut self.frames {
            Some(frames) => frames.next().await,
            None => None,
        };
        self.frames.take_if(|_| !matches!(frame, Some(Ok(_))));
        frame.unwrap_or_else(|| Err(Error::Unreachable("the connection is closed".into())))
    }

    /// Drops frames until the next is `wanted`, or the link has ended.
    pub(crate) async fn skip_to(&mut self, wanted: impl Fn(&Frame) -> bool) {
        loop {
            let next = self.receive().await;
            if next.as_ref().map_or(true, &wanted) {
                self.next = Some(next);
                return;
            }
        }
    }

    /// Whether the link is open, and no new message has come.
    pub(crate) fn is_quiet(&mut self) -> bool {
        self.skip_to(|frame| frame.head.is_some()).now_or_never().is_none()
    }

    /// The message that [`Inbox::is_quiet`] has found, which stays the next to be received. `None` if it has
    /// found the link's end.
    pub(crate) fn peek(&self) -> Option<&Frame> {
        self.next.as_ref()?.as_ref().ok()
    }

    /// Drops the message that `peek` gives. The rest of its body is dropped as it arrives.
    pub(crate) fn skip(&mut self) {
        self.next.take_if(|next| next.is_ok());
    }

    /// Hands `keep` each piece of the body that `first` begins. Gives false if a new message cuts the body off;
    /// that message is then the next to be received.
    pub(crate) async fn body(
        &mut self,
        first: &Frame,
        mut keep: impl FnMut(&Bytes) -> Result<()>,
    ) -> Result<bool> {
        let (mut left, mut piece) = (first.size, first.data.clone());
        loop {
            left = left
                .checked_sub(piece.len() as u64)
                .ok_or_else(|| Error::garbled("a body is longer than its head says"))?;
            keep(&piece)?;
            if left == 0 {
                return Ok(true);
            }
            let frame = self.receive().await?;
            if frame.head.is_some() {
                self.next = Some(Ok(frame));
                return Ok(false);
            }
            piece = frame.data;
        }
    }

    /// The body that `first` begins, unless it is cut off. A long one lies in a file in `folder`.
    pub(crate) async fn data(&mut self, first: &Frame, folder: &Path) -> Result<Option<Data>> {
        if first.size <= IN_MEMORY {
            let mut bytes = Vec::with_capacity(first.size as usize);
            let keep = |piece: &Bytes| {
                bytes.extend_from_slice(piece);
                Ok(())
            };
            return Ok(self.body(first, keep).await?.then(|| bytes.into()));
        }
        let mut file = tempfile::tempfile_in(folder).cannot(WRITING, folder)?;
        let keep = |piece: &Bytes| Ok(file.write_all(piece).cannot(WRITING, folder)?);
        let is_whole = self.body(first, keep).await?;
        Ok(is_whole.then(|| Data::of_temporary(file, folder)).transpose()?)
    }

    /// Gives the first `len` bytes of the body that `first` begins, and adds the others to `rest`.
    /// `None` if the body is cut off.
    pub(crate) async fn split(
        &mut self,
        first: &Frame,
        len: usize,
        rest: &mut PartialBody,
    ) -> Result<Option<Vec<u8>>> {
        let mut start = Vec::new();
        let keep = |piece: &Bytes| {
            let (own, more) = piece.split_at(piece.len().min(len - start.len()));
            start.extend_from_slice(own);
            rest.append(more)
        };
        let is_whole = self.body(first, keep).await;
        rest.close();
        Ok(is_whole?.then_some(start))
    }
}
