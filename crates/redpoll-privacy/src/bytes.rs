//! Keys, hashes and signatures: bytes of a fixed length.

use std::fmt;

use redpoll_sys::random;
use redpoll_tensor::{Data, record};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use zeroize::Zeroize;

/// `N` bytes, which may be a secret. They are wiped when they are dropped, `Debug` hides them, and
/// they travel as bytes, of which an audit shows only the length.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ByteArray<const N: usize>(pub [u8; N]);

/// A BLAKE3 hash.
pub type Digest = ByteArray<32>;

impl<const N: usize> ByteArray<N> {
    /// New bytes from the system's generator.
    pub fn random() -> redpoll_sys::Result<Self> {
        random::bytes().map(Self)
    }

    /// The bytes in hexadecimal digits.
    pub fn to_hex(&self) -> String {
        hex::encode(self.0)
    }
}

impl<const N: usize> Default for ByteArray<N> {
    fn default() -> Self {
        Self([0; N])
    }
}

impl<const N: usize> Drop for ByteArray<N> {
    fn drop(&mut self) {
        self.0.zeroize();
    }
}

impl<const N: usize> fmt::Debug for ByteArray<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{N} bytes>")
    }
}

impl<const N: usize> Serialize for ByteArray<N> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de, const N: usize> Deserialize<'de> for ByteArray<N> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (data, mut bytes): (Data, _) =
            (record::raw::deserialize(deserializer)?, Self::default());
        if data.len() != N {
            return Err(de::Error::custom(format!("it has {} bytes, not {N}", data.len())));
        }
        data.read_at(0, &mut bytes.0).map(|()| bytes).map_err(de::Error::custom)
    }
}
