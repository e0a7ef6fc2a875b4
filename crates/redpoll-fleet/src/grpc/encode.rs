//! Writes a frame as a gRPC message: a flag, a length, and the frame's protobuf.

use bytes::{BufMut, Bytes};
use prost::Message;

use crate::wire::Frame;

/// The flag for compression, and the length.
pub(super) const PREFIX: usize = 5;
/// The protobuf keys of a frame's `id` and `data`.
pub(super) const ID_KEY: u8 = 1 << 3;
pub(super) const DATA_KEY: u8 = 3 << 3 | 2;
/// Less data than this is copied, and a shorter message is read whole.
pub(super) const SHORT: usize = 4 << 10;

/// The message of `frame`, in one piece, or in two if the second can be the frame's own data.
pub(super) fn encode(mut frame: Frame) -> impl Iterator<Item = Bytes> {
    let len = frame.encoded_len();
    // Without a head, `data` is the last field.
    let is_lent = frame.head.is_none() && frame.data.len() >= SHORT;
    let lent = is_lent.then(|| std::mem::take(&mut frame.data));
    let mut start = Vec::with_capacity(PREFIX + len - lent.as_ref().map_or(0, Bytes::len));
    start.put_u8(0);
    start.put_u32(len as u32);
    // Only a buffer that can't grow makes these fail.
    let _ = frame.encode(&mut start);
    if let Some(data) = &lent {
        start.put_u8(DATA_KEY);
        let _ = prost::encode_length_delimiter(data.len(), &mut start);
    }
    [start.into()].into_iter().chain(lent)
}
