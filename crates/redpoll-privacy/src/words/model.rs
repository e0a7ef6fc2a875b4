//! Goes through a model block by block: from its update to words, and from their sum to the next model.

use std::collections::BTreeMap;
use std::ops::Range;

use redpoll_aggregate::{elements, threads};
use redpoll_sys::memory::zeroed;
use redpoll_sys::{text, vectors};
use redpoll_tensor::{DType, Data, Model};

use super::sum::{BLOCK, SumScratch, WordSum};
use crate::error::{Result, bad_reply};
use crate::word::Word;

/// The tensors of a model that have a word for each element, in the model's order.
pub(crate) struct ModelWords {
    model: Model,
    /// Each such tensor's index, its name and its dtype.
    tensors: Vec<(usize, String, DType)>,
    /// By its index, each tensor that has no words because it is tied to another, and that one's index.
    ties: BTreeMap<usize, usize>,
}

/// Some elements of one tensor.
pub(crate) struct WordBlock<'a> {
    /// The tensor's index in the model.
    pub(crate) index: usize,
    pub(super) name: &'a str,
    pub(super) dtype: DType,
    old: &'a Data,
    bytes: Range<usize>,
    words: Range<usize>,
}

#[derive(Default)]
pub(crate) struct BlockScratch {
    bytes: Vec<u8>,
    old: Vec<f64>,
    new: Vec<f64>,
    sum: SumScratch,
}

impl WordBlock<'_> {
    fn widen(&self, data: &Data, bytes: &mut Vec<u8>, values: &mut Vec<f64>) -> Result<()> {
        values.resize(self.words.len(), 0.0);
        elements::widen(self.dtype, data.view(self.bytes.clone(), bytes)?, values);
        Ok(())
    }

    fn integers(&self, data: &Data) -> Result<Vec<i128>> {
        let (dtype, mut scratch) = (self.dtype, Vec::new());
        let bytes = data.view(self.bytes.clone(), &mut scratch)?.chunks_exact(dtype.size());
        Ok(bytes.map(|bytes| elements::integer(dtype, bytes)).collect())
    }

    /// New minus old, for floats. An infinity of the model's must be the same in the update, and gives 0.
    pub(crate) fn differences<'a>(
        &self,
        new: &[Data],
        scratch: &'a mut BlockScratch,
    ) -> Result<&'a [f64]> {
        self.widen(self.old, &mut scratch.bytes, &mut scratch.old)?;
        self.widen(&new[self.index], &mut scratch.bytes, &mut scratch.new)?;
        let are_finite = vectors::on_widest(|| {
            scratch.new.iter_mut().zip(&scratch.old).fold(true, |are_finite, (new, old)| {
                *new = if new == old { 0.0 } else { *new - old };
                are_finite & (new.abs() < f64::INFINITY)
            })
        });
        if !are_finite {
            let what = match scratch.new.iter().any(|it| it.is_nan()) {
                true => "holds a NaN",
                false => {
                    "differs infinitely from the model's. Under secure and privacy only changes are summed, so an infinity must stay as it is: start from finite values"
                }
            };
            return bad_reply(format!("tensor {} {what}", text::line(self.name)));
        }
        Ok(&scratch.new)
    }

    /// New minus old, for integers and bools.
    pub(super) fn integer_differences(&self, new: &[Data]) -> Result<Vec<i128>> {
        let pairs = self.integers(&new[self.index])?.into_iter().zip(self.integers(self.old)?);
        Ok(pairs.map(|(new, old)| new - old).collect())
    }

    fn move_floats(
        &self,
        sum: &WordSum,
        divisor: f64,
        out: &mut [u8],
        scratch: &mut BlockScratch,
    ) -> Result<()> {
        self.widen(self.old, &mut scratch.bytes, &mut scratch.old)?;
        // Noise must not make a weight infinite.
        let most = elements::largest(self.dtype);
        let sums = sum.read_floats(self.words.clone(), &mut scratch.sum)?;
        vectors::on_widest(|| {
            for (x, sum) in scratch.old.iter_mut().zip(sums) {
                let moved = (*x + sum / divisor).clamp(-most, most);
                *x = if x.is_finite() && *sum != 0.0 { moved } else { *x };
            }
        });
        elements::round(self.dtype, &scratch.old, out);
        Ok(())
    }

    fn move_integers(&self, sum: &WordSum, samples: u64, out: &mut [u8]) -> Result<()> {
        let (samples, size) = (i128::from(samples), self.dtype.size());
        let pairs = self.integers(self.old)?.into_iter().zip(sum.read_all(self.words.clone())?);
        for (bytes, (old, sum)) in out.chunks_exact_mut(size).zip(pairs) {
            let mean = elements::rounded_quotient(old * samples + sum, samples);
            let mean = if self.dtype == DType::Bool { mean.clamp(0, 1) } else { mean };
            bytes.copy_from_slice(&mean.to_le_bytes()[..size]);
        }
        Ok(())
    }
}

impl ModelWords {
    /// The tensors of `model` whose index `has_words`.
    pub(crate) fn new(model: &Model, has_words: impl Fn(usize) -> bool) -> Self {
        let mut ties = model.ties();
        ties.retain(|later, first| has_words(*later) && has_words(*first));
        let tensors = model.layout().iter().enumerate();
        let tensors = tensors.filter(|(index, _)| has_words(*index) && !ties.contains_key(index));
        let tensors = tensors.map(|(index, (name, spec))| (index, name.into(), spec.dtype()));
        Self { model: model.clone(), tensors: tensors.collect(), ties }
    }

    pub(crate) fn words(&self) -> usize {
        self.tensors
            .iter()
            .map(|(index, _, dtype)| self.model.data()[*index].len() / dtype.size())
            .sum()
    }

    /// The tensors of `update`, in the model's order.
    pub(crate) fn pair(&self, update: &Model) -> Result<Vec<Data>> {
        update.check_tensors().or_else(|why| bad_reply(why.to_string()))?;
        let data =
            update.paired_with(self.model.layout()).or_else(|how| bad_reply(how.to_string()))?;
        let Some((later, first)) =
            self.ties.iter().find(|(later, first)| data[**later] != data[**first])
        else {
            return Ok(data);
        };
        let [later, first] = [*later, *first].map(|at| text::line(self.model.layout().name(at)));
        bad_reply(format!(
            "tensor {later} differs from {first}, and in the first model the two share their memory: secure and privacy keep such tensors tied"
        ))
    }

    fn blocks(&self) -> Vec<WordBlock<'_>> {
        let (mut blocks, mut word) = (Vec::new(), 0);
        for (index, name, dtype) in &self.tensors {
            let (old, step) = (&self.model.data()[*index], BLOCK * dtype.size());
            for start in (0..old.len()).step_by(step) {
                let bytes = start..old.len().min(start + step);
                let words = word..word + bytes.len() / dtype.size();
                word = words.end;
                blocks.push(WordBlock { index: *index, name, dtype: *dtype, old, bytes, words });
            }
        }
        blocks
    }

    /// Has `work` fill each block's part of `words`, and gives its results in order.
    pub(crate) fn encode<T: Default + Send>(
        &self,
        mut words: &mut [Word],
        work: impl Fn(&WordBlock<'_>, &mut [Word], &mut BlockScratch) -> Result<T> + Sync,
    ) -> Result<Vec<T>> {
        let (blocks, threads) = (self.blocks(), threads::count(None, 8 * words.len()));
        let mut results: Vec<_> = blocks.iter().map(|_| T::default()).collect();
        let jobs = blocks.iter().zip(&mut results).filter_map(|(block, result)| {
            Some((block, words.split_off_mut(..block.words.len())?, result))
        });
        threads::run(threads, jobs.collect(), |scratch, (block, words, result)| {
            work(block, words, scratch).map(|it| *result = it)
        })?;
        Ok(results)
    }

    /// The model after `sum`. A float moves by its word over the `divisor` for its tensor's index, and an
    /// integer by its word over `samples`.
    pub(crate) fn moved_by(
        &self,
        sum: &WordSum,
        divisor: impl Fn(usize) -> f64 + Sync,
        samples: u64,
    ) -> Result<Model> {
        let old = self.model.data();
        let buffers = self.tensors.iter().map(|(index, ..)| zeroed(old[*index].len()));
        let mut buffers = buffers.collect::<Result<Vec<_>, _>>()?;
        let parts = buffers.iter_mut().zip(&self.tensors);
        let parts = parts.flat_map(|(bytes, (.., dtype))| bytes.chunks_mut(BLOCK * dtype.size()));
        let (jobs, threads) = (
            self.blocks().into_iter().zip(parts).collect(),
            threads::count(None, 32 * self.words()),
        );
        threads::run(threads, jobs, |scratch, (block, out)| match block.dtype.is_float() {
            true => block.move_floats(sum, divisor(block.index), out, scratch),
            false => block.move_integers(sum, samples, out),
        })?;
        let mut data = old.to_vec();
        self.tensors
            .iter()
            .zip(buffers)
            .for_each(|((index, ..), bytes)| data[*index] = bytes.into());
        self.ties.iter().for_each(|(later, first)| data[*later] = data[*first].clone());
        Ok(self.model.with_data(data))
    }
}
