//! The integers that replies become, and that masks and noise are added to.

use redpoll_sys::vectors;

/// An integer modulo 2^64, in little-endian bytes.
pub(crate) type Word = [u8; 8];

/// Sets each of `words` to `operation` of itself and the word at the same index of `others`.
pub(crate) fn combine(words: &mut [Word], others: &[Word], operation: impl Fn(u64, u64) -> u64) {
    vectors::on_widest(|| {
        for (word, other) in words.iter_mut().zip(others) {
            *word = operation(u64::from_le_bytes(*word), u64::from_le_bytes(*other)).to_le_bytes();
        }
    });
}
