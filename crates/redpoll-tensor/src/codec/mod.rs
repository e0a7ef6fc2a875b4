//! The one encoding of a [`Value`](crate::Value), described in `docs/formats.md`.
//!
//! The structure comes first and the bytes of tensors follow, so a value in a file can be decoded
//! without reading its tensors.

mod decode;
mod encode;
pub mod sealed;

pub use decode::{decode, head_len, outline};
pub use encode::Encoded;

/// The deepest nesting of lists, tuples and dicts.
pub const MAX_DEPTH: usize = 64;
/// The most values in one value, itself included.
const MAX_ITEMS: usize = 1 << 24;
/// The longest structure, which holds everything but bytes and tensors' elements.
const MAX_STRUCTURE: usize = 1 << 28;

const MAGIC: &[u8; 3] = b"RPV";
const VERSION: u8 = 1;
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
}

/// Counts a value's items against the limits, the same way in both directions.
#[derive(Default)]
struct Budget {
    items: usize,
}

impl Budget {
    fn spend(&mut self, depth: usize) -> crate::Result<()> {
        self.items += 1;
        let excess = if depth > MAX_DEPTH {
            format!("the value is nested more than {MAX_DEPTH} deep")
        } else if self.items > MAX_ITEMS {
            format!("the value has more than {MAX_ITEMS} items; put long lists in arrays")
        } else {
            return Ok(());
        };
        Err(crate::Error::Invalid(excess))
    }
}

fn check_structure(len: usize) -> crate::Result<()> {
    if len > MAX_STRUCTURE {
        let limit = MAX_STRUCTURE >> 20;
        let reason = format!("the value's strings and numbers take more than {limit} MiB");
        return Err(crate::Error::Invalid(reason));
    }
    Ok(())
}
