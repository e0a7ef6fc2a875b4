//! The one encoding of a [`Value`](crate::Value), described in `docs/formats.md`.
//!
//! The structure comes first and the bytes of tensors follow, so a value in a file can be decoded
//! without reading its tensors.

mod decode;
mod encode;
pub mod sealed;

pub use decode::{decode, decode_at_most, head_len, outline};
pub use encode::Encoded;

/// The deepest nesting of lists, tuples and dicts.
pub const MAX_DEPTH: usize = 64;
/// The most values in one value, itself included.
const MAX_ITEMS: usize = 1 << 24;
/// The longest structure, which holds everything but bytes and tensors' elements.
const MAX_STRUCTURE: usize = 1 << 28;

const MAGIC: &[u8; 3] = b"RPV";
/// Version 2 adds JAX's arrays, complex64 and the 8-bit floats. A value without them is written as version 1.
const VERSION: u8 = 2;
/// The dtype's byte for complex64.
const COMPLEX: u8 = 17;
/// The magic, the version and the structure's length.
const PREFIX: usize = 8;

mod tag {
    pub(super) const NONE: u8 = 0;
    pub(super) const FALSE: u8 = 1;
    pub(super) const TRUE: u8 = 2;
    pub(super) const INT: u8 = 3;
    pub(super) const BIG_INT: u8 = 4;
    pub(super) const FLOAT: u8 = 5;
    pub(super) const STR: u8 = 6;
    pub(super) const BYTES: u8 = 7;
    pub(super) const ARRAY: u8 = 8;
    pub(super) const SCALAR: u8 = 9;
    pub(super) const TORCH: u8 = 10;
    pub(super) const LIST: u8 = 11;
    pub(super) const TUPLE: u8 = 12;
    pub(super) const DICT: u8 = 13;
    pub(super) const JAX: u8 = 14;
}

/// Counts a value against the limits, the same way wherever one is encoded, decoded or built.
pub struct Budget {
    items: usize,
    most_items: usize,
    inline_bytes: usize,
}

impl Default for Budget {
    fn default() -> Self {
        Self { items: 0, most_items: MAX_ITEMS, inline_bytes: 0 }
    }
}

impl Budget {
    /// Counts one item, which lies in `depth` containers.
    pub fn spend(&mut self, depth: usize) -> redpoll_sys::Result<()> {
        if depth > MAX_DEPTH {
            let excess = format!("the value is nested more than {MAX_DEPTH} deep");
            return Err(redpoll_sys::Error::Invalid(excess));
        }
        self.check_room(1).map(|()| self.items += 1)
    }

    /// Fails unless `count` more items are allowed, so that a container is refused before it is read.
    pub fn check_room(&self, count: usize) -> redpoll_sys::Result<()> {
        let most = self.most_items;
        if count > most - self.items {
            let excess = format!("the value has more than {most} items; put long lists in arrays");
            return Err(redpoll_sys::Error::Invalid(excess));
        }
        Ok(())
    }

    /// Counts the `len` bytes of a string or a big integer, before they are copied.
    pub fn spend_bytes(&mut self, len: usize) -> redpoll_sys::Result<()> {
        self.inline_bytes = self.inline_bytes.saturating_add(len);
        check_structure(self.inline_bytes)
    }
}

fn check_structure(len: usize) -> redpoll_sys::Result<()> {
    if len > MAX_STRUCTURE {
        let limit = MAX_STRUCTURE >> 20;
        let reason = format!("the value's strings and numbers take more than {limit} MiB");
        return Err(redpoll_sys::Error::Invalid(reason));
    }
    Ok(())
}
