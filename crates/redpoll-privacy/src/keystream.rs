//! The random words that a key stands for: AES-128 in counter mode, from a counter of zero.

use aes::Aes128;
use ctr::Ctr64BE;
use ctr::cipher::{KeyIvInit, StreamCipher, StreamCipherSeek};

use crate::bytes::ByteArray;

/// The key of a mask, or of one block of noise.
pub type StreamKey = ByteArray<16>;

/// Bytes made at a time. They stay in a core's first cache.
pub(crate) const PIECE: usize = 8 << 10;

pub(crate) struct Keystream(Ctr64BE<Aes128>);

impl Keystream {
    /// The stream of `key`, from its byte number `start`.
    pub(crate) fn new(key: &StreamKey, start: u64) -> Self {
        Self::with_counter(key, [0; 16], start)
    }

    fn with_counter(key: &StreamKey, counter: [u8; 16], start: u64) -> Self {
        let mut cipher = Ctr64BE::new(&key.0.into(), &counter.into());
        cipher.seek(start);
        Self(cipher)
    }

    pub(crate) fn fill(&mut self, bytes: &mut [u8]) {
        self.0.write_keystream(bytes);
    }
}

/// A key's stream, as one little-endian word after another.
pub(crate) struct RandomWords {
    stream: Keystream,
    piece: [[u8; 8]; PIECE / 8],
    used: usize,
}

impl RandomWords {
    pub(crate) fn new(key: &StreamKey) -> Self {
        Self { stream: Keystream::new(key, 0), piece: [[0; 8]; PIECE / 8], used: PIECE / 8 }
    }

    #[inline(always)]
    pub(crate) fn word(&mut self) -> u64 {
        if self.used >= PIECE / 8 {
            self.refill();
        }
        self.used += 1;
        u64::from_le_bytes(self.piece[self.used - 1])
    }

    #[inline(never)]
    fn refill(&mut self) {
        self.stream.fill(self.piece.as_flattened_mut());
        self.used = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stream_is_that_of_sp_800_38a() {
        let bytes = |digits| hex::decode(digits).unwrap();
        let key = ByteArray(bytes("2b7e151628aed2a6abf7158809cf4f3c").try_into().unwrap());
        let counter = bytes("f0f1f2f3f4f5f6f7f8f9fafbfcfdfeff").try_into().unwrap();
        // The output blocks of F.5.1.
        let expected = bytes(
            "ec8cdf7398607cb0f2d21675ea9ea1e4362b7c3c6773516318a077d7fc5073ae\
             6a2cc3787889374fbeb4c81b17ba6c44e89c399ff0f198c6d40a31db156cabfe",
        );
        for start in [0, 8, 24] {
            let mut found = vec![1; 64 - start];
            Keystream::with_counter(&key, counter, start as u64).fill(&mut found);
            assert_eq!(found, expected[start..]);
        }
    }
}
