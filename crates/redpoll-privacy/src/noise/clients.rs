//! Protects whole clients: an update becomes one clipped vector of integers, and a noised sum of those
//! becomes the model.
//!
//! The vector has a word for each weight, one for each declared metric and, for `clip=auto`, one that
//! says whether the update was within the clip.

use redpoll_aggregate::{Metrics, Update};
use redpoll_sys::memory::zeroed;
use redpoll_tensor::Model;

use super::sampler::WIDTH;
use crate::error::{Result, bad_reply};
use crate::terms::{CLIPS, NoiseTerms, check_clip};
use crate::word::Word;
use crate::words::{BlockScratch, CHECK_WORDS, ModelWords, WordSum};

/// Where `clip=auto` starts. Andrew et al. 2021, "Differentially Private Learning with Adaptive Clipping".
pub const FIRST_AUTO_CLIP: f64 = 0.1;
const AUTO_CLIP_RATE: f64 = 0.2;
/// The metrics together, and `clip=auto`, each take one part in so many of the squared norm.
const SIDE_SHARE: u128 = 20;

/// The mechanism for one call of `train`.
pub struct ClientMechanism {
    terms: NoiseTerms,
    clip: f64,
    weights: ModelWords,
    /// The integers that stand for the clip, for half of a metric's range, and for "within the clip".
    norm_limit: u128,
    metric_limit: u128,
    flag_limit: u128,
}

/// What a noised sum says.
pub struct ClientRelease {
    /// The mean of the clipped updates, with the declared metrics.
    pub update: Update,
    /// The clip for the next call.
    pub clip: f64,
}

impl ClientMechanism {
    /// For updates of the model that was `sent`, whose `buffers` stay as they are. The noise of so many
    /// `shares` makes up the whole variance.
    pub fn new(
        terms: &NoiseTerms,
        shares: usize,
        clip: f64,
        sent: &Model,
        buffers: &[bool],
    ) -> Result<Self> {
        check_clip(clip)?;
        let limit = (WIDTH * (shares as f64).sqrt() / terms.noise) as u128;
        let (side, metrics) = (limit * limit / SIDE_SHARE, terms.metrics.len() as u128);
        let metric_limit = side.checked_div(metrics).unwrap_or(0).isqrt();
        let flag_limit = if terms.clip.is_none() { side.isqrt() } else { 0 };
        let norm_limit =
            (limit * limit - metrics * metric_limit.pow(2) - flag_limit.pow(2)).isqrt();
        let weights = ModelWords::new(sent, |index| !buffers[index]);
        Ok(Self { terms: terms.clone(), clip, weights, norm_limit, metric_limit, flag_limit })
    }

    /// How many words a vector has, with its check words.
    pub fn words(&self) -> usize {
        self.weights.words()
            + self.terms.metrics.len()
            + usize::from(self.flag_limit > 0)
            + CHECK_WORDS
    }

    /// The declared metrics that are not among a client's `metrics`.
    pub fn lacking<'a>(&'a self, metrics: &Metrics) -> Vec<&'a String> {
        self.terms.metrics.keys().filter(|name| !metrics.contains_key(*name)).collect()
    }

    /// The vector of a client that has no update.
    pub fn zero(&self) -> Result<Vec<u8>> {
        Ok(zeroed(8 * self.words())?)
    }

    /// The vector of `update`, whose norm is within the limit exactly.
    pub fn clipped(&self, update: &Update) -> Result<Vec<u8>> {
        let (new, mut vector) = (self.weights.pair(&update.model)?, self.zero()?);
        let (words, rest) = vector.as_chunks_mut().0.split_at_mut(self.weights.words());
        let squares = self.weights.encode(words, |block, _, scratch: &mut BlockScratch| {
            Ok(sum_of_squares(block.differences(&new, scratch)?))
        })?;
        let norm = squares.iter().sum::<f64>().sqrt();
        if !norm.is_finite() {
            return bad_reply("its norm overflows float64");
        }
        let mut scale = self.norm_limit as f64 / norm.max(self.clip);
        // The scale is itself rounded, so the integers decide.
        while self.write_scaled(&new, scale, words)? > self.norm_limit.pow(2) {
            scale *= 1.0 - 1e-6;
        }
        let metrics = self.terms.metrics.iter().map(|(name, (low, high))| {
            let value = update.metrics.get(name).map_or(f64::NAN, |it| (it - low) / (high - low));
            // NaN becomes 0, the middle of the range.
            ((2.0 * value - 1.0).clamp(-1.0, 1.0) * self.metric_limit as f64) as i64
        });
        let flag = if norm <= self.clip { 1 } else { -1 } * self.flag_limit as i64;
        rest.iter_mut().zip(metrics.chain([flag])).for_each(|(word, it)| *word = it.to_le_bytes());
        Ok(vector)
    }

    /// Writes the differences times `scale`, rounded towards zero, and gives the sum of their squares.
    fn write_scaled(
        &self,
        new: &[redpoll_tensor::Data],
        scale: f64,
        words: &mut [Word],
    ) -> Result<u128> {
        let squares = self.weights.encode(words, |block, words, scratch| {
            let mut squares = 0;
            for (word, difference) in words.iter_mut().zip(block.differences(new, scratch)?) {
                let integer = (difference * scale) as i64;
                *word = integer.to_le_bytes();
                squares += u128::from(integer.unsigned_abs()).pow(2);
            }
            Ok(squares)
        })?;
        Ok(squares.into_iter().sum())
    }

    /// What the noised `sum` of clients' vectors says, given the public count that it is divided by.
    pub fn release(&self, sum: &WordSum, divisor: f64) -> Result<ClientRelease> {
        let per_unit = self.norm_limit as f64 * divisor / self.clip;
        let mut update = Update::new(self.weights.moved_by(sum, |_| per_unit, 1)?, 1);
        let rest = sum.read_all(self.weights.words()..self.words())?;
        let share = |sum: i128, limit: u128| {
            (0.5 + 0.5 * sum as f64 / (limit as f64 * divisor)).clamp(0.0, 1.0)
        };
        let metrics = self.terms.metrics.iter().zip(&rest);
        update.metrics = metrics
            .map(|((name, (low, high)), sum)| {
                (name.clone(), low + (high - low) * share(*sum, self.metric_limit))
            })
            .collect::<Metrics>();
        let mut clip = self.clip;
        if self.flag_limit > 0 {
            let within = share(rest[self.terms.metrics.len()], self.flag_limit);
            clip = (clip * libm::exp(-AUTO_CLIP_RATE * (within - 0.5)))
                .clamp(*CLIPS.start(), *CLIPS.end());
        }
        Ok(ClientRelease { update, clip })
    }
}

/// Sums in eight lanes, so that the loop is vectorised and gives the same bits on every processor.
fn sum_of_squares(values: &[f64]) -> f64 {
    let (rows, rest) = values.as_chunks::<8>();
    let mut lanes = [0.0; 8];
    for row in rows {
        lanes.iter_mut().zip(row).for_each(|(lane, value)| *lane += value * value);
    }
    lanes.into_iter().chain(rest.iter().map(|value| value * value)).sum()
}
