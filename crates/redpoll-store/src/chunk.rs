//! Cuts a value's encoding into chunks that can each be verified and used alone.

use redpoll_tensor::codec::Encoded;

use crate::{Entry, Id, Result};

/// How far apart chunks start. With its overlap, its checksum and Redis's own header, a chunk just
/// fits an allocation of 512 KiB, and so also the lowest limit on a string that Redis allows.
pub(crate) const STRIDE: usize = (512 << 10) - 64;
/// A chunk ends with the first bytes of the next, so it has all of each element that starts in it.
const OVERLAP: usize = 7;
const CHECKSUM: usize = 4;
/// The stored length of a full chunk, with its overlap and its checksum.
pub(crate) const STORED: usize = STRIDE + OVERLAP + CHECKSUM;
/// A value of up to this many bytes is read together with its entry.
pub(crate) const SMALL: usize = 16 << 10;
/// The largest value.
pub(crate) const MAX_SIZE: u64 = 1 << 40;

pub(crate) fn count(size: usize) -> usize {
    size.div_ceil(STRIDE)
}

/// The stored length of chunk `index` of a value of `size` bytes.
pub(crate) fn stored_len(size: usize, index: usize) -> usize {
    (size - index * STRIDE).min(STRIDE + OVERLAP) + CHECKSUM
}

/// The checksum covers the id and the index, so a chunk in the wrong place fails too.
fn checksum(id: Id, index: usize, bytes: &[u8]) -> [u8; CHECKSUM] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&id.0.to_le_bytes());
    hasher.update(&(index as u64).to_le_bytes());
    hasher.update(bytes);
    hasher.finalize().to_le_bytes()
}

/// Hands `store` each chunk of `value` with its index, as it is to be stored.
pub(crate) fn cut(
    value: &Encoded<'_>,
    id: Id,
    mut store: impl FnMut(usize, &[u8]) -> Result<()>,
) -> Result<()> {
    let mut buffer = Vec::with_capacity(stored_len(value.size(), 0));
    let mut index = 0;
    let mut emit = |buffer: &mut Vec<u8>| {
        let len = buffer.len();
        buffer.extend(checksum(id, index, buffer));
        let stored = store(index, buffer);
        buffer.truncate(len);
        buffer.drain(..len.min(STRIDE));
        index += 1;
        stored
    };
    value.for_each_piece(|mut piece| -> Result<()> {
        while !piece.is_empty() {
            let (now, later) = piece.split_at(piece.len().min(STRIDE + OVERLAP - buffer.len()));
            buffer.extend_from_slice(now);
            if buffer.len() == STRIDE + OVERLAP {
                emit(&mut buffer)?;
            }
            piece = later;
        }
        Ok(())
    })?;
    while !buffer.is_empty() {
        emit(&mut buffer)?;
    }
    Ok(())
}

/// The bytes of chunk `index` of `entry`, overlap included, if `stored` is that chunk.
pub(crate) fn verify<'a>(entry: &Entry, index: usize, stored: &'a [u8]) -> Option<&'a [u8]> {
    let (bytes, stated) = stored.split_last_chunk()?;
    (stored.len() == stored_len(entry.size, index) && *stated == checksum(entry.id, index, bytes))
        .then_some(bytes)
}

/// A chunk's bytes without its overlap.
pub(crate) fn own(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.len().min(STRIDE)]
}
