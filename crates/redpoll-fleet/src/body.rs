//! The bytes of a message that is to be sent, and how they are cut into frames.

use std::collections::VecDeque;

use bytes::Bytes;
use redpoll_tensor::codec::Encoded;
use redpoll_tensor::{Data, Value};

use crate::Result;
use crate::net::flow::MAX_FRAME;
use crate::wire::Frame;
use crate::wire::frame::Head;

/// The most bytes of a body in one frame: enough for few hand-overs, and still within a core's cache.
const CHUNK: usize = 4 * MAX_FRAME as usize;
/// A part in memory that is at least this long is sent as it is, and a shorter one is copied.
const LENT: usize = 16 << 10;

/// Bytes to send, in parts. Clones share them, so many workers' frames share one model.
#[derive(Clone, Default)]
pub(crate) struct Body(pub(crate) Vec<Data>);

impl Body {
    /// The encoding of `value`, whose structure is the first part.
    pub(crate) fn of(value: &Value) -> Result<Self> {
        Ok(Self(Encoded::new(value)?.into_parts()))
    }

    /// As [`Body::of`], for many receivers: short tensors are joined now, and not for each of them.
    pub(crate) fn shared(value: &Value) -> Result<Self> {
        let Self(mut parts) = Self::of(value)?;
        for run in parts.split_off(1).chunk_by(|a, b| a.len().max(b.len()) < LENT) {
            parts.push(match run {
                [alone] => alone.clone(),
                _ => run.iter().map(Data::to_vec).collect::<Result<Vec<_>, _>>()?.concat().into(),
            });
        }
        Ok(Self(parts))
    }

    pub(crate) fn size(&self) -> usize {
        self.0.iter().map(Data::len).sum()
    }

    /// The body without its first `count` bytes.
    pub(crate) fn after(&self, count: u64) -> Self {
        let mut left = usize::try_from(count).unwrap_or(usize::MAX);
        let rest = |part: &Data| {
            let skipped = left.min(part.len());
            left -= skipped;
            part.slice(skipped, part.len() - skipped)
        };
        Self(self.0.iter().filter_map(rest).collect())
    }

    /// The frames of a message with this body.
    pub(crate) fn frames(self, id: u64, head: Head) -> impl Iterator<Item = Result<Frame>> {
        let (size, mut head) = (self.size() as u64, Some(head));
        let parts = self.0.into_iter().filter(|part| !part.is_empty()).collect();
        let mut splitter = BodySplitter { parts, at: 0, copies: VecDeque::new() };
        std::iter::from_fn(move || {
            let (size, data) = match head {
                // A frame with a head is copied on both ends, so it carries little data.
                Some(_) => (size, splitter.copy(2 * LENT)),
                None if splitter.parts.is_empty() => return None,
                None => (0, splitter.lend().map_or_else(|| splitter.copy(CHUNK), Ok)),
            };
            Some(data.map(|data| Frame { id, size, data, head: head.take() }))
        })
    }
}

/// Takes pieces off the front of a body.
struct BodySplitter {
    parts: VecDeque<Data>,
    /// How much of the first part has been taken.
    at: usize,
    /// The pieces that were copied. Once a piece has been sent, its buffer is reused for the next.
    copies: VecDeque<Bytes>,
}

impl BodySplitter {
    fn is_at_a_lent_part(&self) -> bool {
        self.parts.front().is_some_and(|part| part.len() >= LENT && part.in_memory().is_some())
    }

    fn advance(&mut self, count: usize) {
        self.at += count;
        if self.parts.front().is_some_and(|part| part.len() == self.at) {
            (_, self.at) = (self.parts.pop_front(), 0);
        }
    }

    /// The next piece without a copy, if it is of a long part in memory.
    fn lend(&mut self) -> Option<Bytes> {
        let part = self.parts.front().filter(|_| self.is_at_a_lent_part())?;
        part.lend(self.at, CHUNK.min(part.len() - self.at)).inspect(|lent| self.advance(lent.len()))
    }

    /// A copy of up to `most` bytes, which ends before the next part that can be lent.
    fn copy(&mut self, most: usize) -> Result<Bytes> {
        let is_sent = self.copies.front().is_some_and(Bytes::is_unique);
        let mut piece =
            is_sent.then(|| self.copies.pop_front()).flatten().map_or(Vec::new(), Vec::from);
        piece.clear();
        while let Some(part) = self.parts.front()
            && piece.len() < most
            && !self.is_at_a_lent_part()
        {
            let count = (part.len() - self.at).min(most - piece.len());
            part.append_range(self.at..self.at + count, &mut piece)?;
            self.advance(count);
        }
        let piece = Bytes::from(piece);
        if piece.len() == CHUNK {
            self.copies.push_back(piece.clone());
        }
        Ok(piece)
    }
}
