//! Adds uploads that may lie on disk, and takes their private masks off, one block at a time.

use std::ops::Range;

use redpoll_aggregate::threads;
use redpoll_sys::memory::zeroed;
use redpoll_sys::vectors;
use redpoll_tensor::Data;

use crate::error::{Error, Result};
use crate::keystream::StreamKey;
use crate::masking::Mask;
use crate::word::{Word, combine};

/// Each vector ends in so many zeros. Their sum is zero only if all masks have cancelled.
pub(crate) const CHECK_WORDS: usize = 2;

/// Words summed at a time: their sums stay in a core's cache, and the reads are long.
pub(super) const BLOCK: usize = 16 << 10;

/// Vectors whose sum can't overflow, and the private masks that are on them.
#[derive(Default)]
pub struct ListSum {
    uploads: Vec<Data>,
    masks: Vec<Mask>,
}

/// A buffer for each of the four uploads that are read together, in case they lie on disk.
type ReadScratch = [Vec<u8>; 4];

#[derive(Default)]
pub(super) struct SumScratch {
    read: ReadScratch,
    list: Vec<Word>,
    total: Vec<i128>,
    floats: Vec<f64>,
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
        self.read(words - CHECK_WORDS, &mut checks, &mut <_>::default())?;
        Ok(checks == [Word::default(); CHECK_WORDS])
    }

    /// Adds the words from number `start` on to `sums`.
    fn read(&self, start: usize, sums: &mut [Word], scratch: &mut ReadScratch) -> Result<()> {
        let len = sums.len();
        let (bytes, [s, t, u, v]) = (|| 8 * start..8 * (start + len), scratch);
        // Memory delivers several vectors at once more quickly than one after another.
        let (fours, rest) = self.uploads.as_chunks();
        for [a, b, c, d] in fours {
            let four = [
                a.view(bytes(), s)?,
                b.view(bytes(), t)?,
                c.view(bytes(), u)?,
                d.view(bytes(), v)?,
            ];
            let [a, b, c, d] = four.map(|bytes| bytes.as_chunks().0);
            vectors::on_widest(|| {
                for ((((sum, a), b), c), d) in sums.iter_mut().zip(a).zip(b).zip(c).zip(d) {
                    let add =
                        |total: u64, word: &Word| total.wrapping_add(u64::from_le_bytes(*word));
                    *sum = add(add(add(add(u64::from_le_bytes(*sum), a), b), c), d).to_le_bytes();
                }
            });
        }
        for upload in rest {
            combine(sums, upload.view(bytes(), s)?.as_chunks().0, u64::wrapping_add);
        }
        Mask::apply_all(&self.masks, start, sums);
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
        let SumScratch { read, list, total, .. } = scratch;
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

    /// As [`WordSum::read`], to the nearest floats.
    pub(super) fn read_floats<'a>(
        &self,
        words: Range<usize>,
        scratch: &'a mut SumScratch,
    ) -> Result<&'a [f64]> {
        let SumScratch { read, list, floats, .. } = scratch;
        floats.clear();
        // One list's sum fits 64 bits, and vector instructions convert those to floats quickly.
        if let [only] = &self.0[..] {
            list.clear();
            list.resize(words.len(), Word::default());
            only.read(words.start, list, read)?;
            floats.resize(words.len(), 0.0);
            vectors::on_widest(|| {
                let pairs = floats.iter_mut().zip(&*list);
                pairs.for_each(|(float, word)| *float = i64::from_le_bytes(*word) as f64);
            });
        } else {
            self.read(words, scratch)?;
            scratch.floats.extend(scratch.total.iter().map(|sum| *sum as f64));
        }
        Ok(&scratch.floats)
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
