//! Hashes a sequence of fields with BLAKE3, so that no two sequences give the same input.

use redpoll_tensor::Value;
use redpoll_tensor::codec::Encoded;

use crate::bytes::{ByteArray, Digest};

/// BLAKE3 in its mode for deriving keys. A number is 8 little-endian bytes, and any other field comes
/// after its length.
#[derive(Clone)]
pub struct FieldHasher(blake3::Hasher);

impl FieldHasher {
    /// A hasher whose context is `redpoll 1 PURPOSE`.
    pub fn new(purpose: &str) -> Self {
        Self(blake3::Hasher::new_derive_key(&format!("redpoll 1 {purpose}")))
    }

    /// Adds a number.
    pub fn number(mut self, number: u64) -> Self {
        self.0.update(&number.to_le_bytes());
        self
    }

    /// Adds bytes, or a text in UTF-8.
    pub fn bytes(self, bytes: impl AsRef<[u8]>) -> Self {
        let mut this = self.number(bytes.as_ref().len() as u64);
        this.0.update(bytes.as_ref());
        this
    }

    /// Adds the encoding of `value`.
    pub fn value(self, value: &Value) -> redpoll_sys::Result<Self> {
        let encoded = Encoded::new(value)?;
        let mut this = self.number(encoded.size() as u64);
        encoded.for_each_piece(|piece| {
            this.0.update(piece);
            Ok::<_, redpoll_sys::Error>(())
        })?;
        Ok(this)
    }

    /// The hash.
    pub fn digest(self) -> Digest {
        self.key()
    }

    /// The first `N` bytes of the hash.
    pub fn key<const N: usize>(self) -> ByteArray<N> {
        let mut key = ByteArray::default();
        self.0.finalize_xof().fill(&mut key.0);
        key
    }
}

impl<const N: usize> AsRef<[u8]> for ByteArray<N> {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}
