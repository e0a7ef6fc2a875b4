//! Reads frames from gRPC messages that arrive in pieces of any length.
//!
//! A long frame that holds only an `id` and `data` is given as several, one for each piece. That is the
//! same body to its reader, and no buffer is needed.

use bytes::Bytes;
use prost::Message;
use prost::encoding::decode_varint;

use super::encode::{DATA_KEY, ID_KEY, PREFIX, SHORT};
use crate::wire::{Frame, MAX_MESSAGE};
use crate::{Error, Result};

/// Two keys and two varints.
const LONGEST_DATA_HEADER: usize = 22;

#[derive(Default)]
pub(super) struct FrameDecoder {
    /// The start of the message that is being read.
    partial: Vec<u8>,
    /// The id of the frame whose data is being handed on, and how much of that is still to come.
    streaming: (u64, usize),
}

impl FrameDecoder {
    /// Whether no message has been begun and not ended.
    pub(super) fn is_between_messages(&self) -> bool {
        self.partial.is_empty() && self.streaming.1 == 0
    }

    /// The next frame. `None` once all of `input` has been taken without making one.
    pub(super) fn decode(&mut self, input: &mut Bytes) -> Result<Option<Frame>> {
        while !input.is_empty() {
            if let (id, left @ 1..) = &mut self.streaming {
                let data = input.split_to(input.len().min(*left));
                *left -= data.len();
                return Ok(Some(Frame { id: *id, data, ..Frame::default() }));
            }
            let have = self.partial.len();
            let wanted = match self.message_len()? {
                None => PREFIX - have,
                // A long message's header is read byte by byte, so that none of its data is copied.
                Some(len) if len > SHORT && have < PREFIX + LONGEST_DATA_HEADER => 1,
                Some(len) => PREFIX + len - have,
            };
            self.partial.extend_from_slice(&input.split_to(wanted.min(input.len())));
            let Some(len) = self.message_len()? else { continue };
            if self.partial.len() == PREFIX + len {
                let message = Bytes::from(std::mem::take(&mut self.partial)).split_off(PREFIX);
                let frame = Frame::decode(message);
                return frame.map(Some).map_err(|_| Error::garbled("a frame can't be read"));
            }
            if let Some(streaming) = data_header(&self.partial[PREFIX..], len) {
                self.streaming = streaming;
                self.partial.clear();
            }
        }
        Ok(None)
    }

    /// The length of the message that is being read, once its prefix is there.
    fn message_len(&self) -> Result<Option<usize>> {
        let Some(&[flag, a, b, c, d]) = self.partial.first_chunk() else { return Ok(None) };
        match (flag, u32::from_be_bytes([a, b, c, d]) as usize) {
            (0, len @ ..=MAX_MESSAGE) => Ok(Some(len)),
            (0, _) => Err(Error::garbled("a message takes more than 1 MiB")),
            _ => Err(Error::garbled("a message is compressed")),
        }
    }
}

/// The id and the data's length, if `start` is all of a message of `len` bytes but for its data.
fn data_header(start: &[u8], len: usize) -> Option<(u64, usize)> {
    let mut rest = start.strip_prefix(&[ID_KEY])?;
    let id = decode_varint(&mut rest).ok()?;
    rest = rest.strip_prefix(&[DATA_KEY])?;
    let left = len - start.len();
    (decode_varint(&mut rest).ok()? == left as u64 && rest.is_empty()).then_some((id, left))
}
