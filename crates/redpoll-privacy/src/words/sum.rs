//! Adds uploads that may lie on disk, and takes their private masks off, one block at a time.

use std::ops::Range;

use redpoll_aggregate::threads;
use redpoll_sys::memory::zeroed;
use redpoll_tensor::Data;

use crate::error::{Error, Result};
use crate::keystream::StreamKey;
use crate::masking::Mask;

/// An integer modulo 2^64, in little-endian bytes.
pub type Word = [u8; 8];

/// Each vector ends in so many zeros. Their sum is zero only if all masks have cancelled.
pub const CHECK_WORDS: usize = 2;

/// Words summed at a time: their sums stay in a core's cache, and the reads are long.
pub(super) const BLOCK: usize = 16 << 10;

/// Vectors whose sum can't overflow, and the private masks that are on them.
#[derive(Default)]
pub struct ListSum {
    uploads: Vec<Data>,
    masks: Vec<Mask>,
}

#[derive(Default)]
pub(super) struct SumScratch {
    read: Vec<u8>,
    list: Vec<Word>,
    total: Vec<i128>,
}

impl ListSum {
    /// Adds an `upload`, whose private mask has this `key`.
    pub fn add(&mut self, upload: Data, key: Option<StreamKey>) {
        self.uploads.push(upload);
        self.masks.extend(key.map(|key| Mask { key, adds: false }));
    }

    /// Whether the check words of vectors of so many `words` add up to zero.
    pub fn is_intact(&self, words: usize) -> Result<bool> {
        let mut checks = [Word::default(); CHECK_WORDS];
        self.read(words - CHECK_WORDS, &mut checks, &mut Vec::new())?;
        Ok(checks == [Word::default(); CHECK_WORDS])
    }

    /// Adds the words from number `start` on to `sums`.
    fn read(&self, start: usize, sums: &mut [Word], scratch: &mut Vec<u8>) -> Result<()> {
        for upload in &self.uploads {
            let words = upload.view(8 * start..8 * (start + sums.len()), scratch)?;
            for (sum, word) in sums.iter_mut().zip(words.as_chunks().0) {
                *sum =
                    i64::from_le_bytes(*sum).wrapping_add(i64::from_le_bytes(*word)).to_le_bytes();
            }
        }
        self.masks.iter().for_each(|mask| mask.apply(start, sums));
        Ok(())
    }
}

/// The sum over all lists.
pub struct WordSum(pub Vec<ListSum>);

impl WordSum {
    /// The sum of one vector.
    pub fn of(vector: Vec<u8>) -> Self {
        Self(vec![ListSum { uploads: vec![vector.into()], masks: Vec::new() }])
    }

    pub(super) fn read<'a>(
        &self,
        words: Range<usize>,
        scratch: &'a mut SumScratch,
    ) -> Result<&'a [i128]> {
        let SumScratch { read, list, total } = scratch;
        total.clear();
        total.resize(words.len(), 0);
        for sum in &self.0 {
            list.clear();
            list.resize(words.len(), Word::default());
            sum.read(words.start, list, read)?;
            for (total, word) in total.iter_mut().zip(&*list) {
                *total += i128::from(i64::from_le_bytes(*word));
            }
        }
        Ok(total)
    }

    pub(crate) fn read_all(&self, words: Range<usize>) -> Result<Vec<i128>> {
        Ok(self.read(words, &mut SumScratch::default())?.to_vec())
    }

    /// The first so many `words` of the sum, modulo 2^64.
    pub fn to_vector(&self, words: usize) -> Result<Vec<u8>> {
        let mut vector = zeroed(8 * words)?;
        let blocks = vector.as_chunks_mut().0.chunks_mut(BLOCK).enumerate().collect();
        threads::run(threads::count(None, 8 * words), blocks, |scratch, (number, block)| {
            self.0.iter().try_for_each(|list| list.read(number * BLOCK, block, scratch))?;
            Ok::<_, Error>(())
        })?;
        Ok(vector)
    }
}
