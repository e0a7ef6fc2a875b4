//! Draws from the discrete Gaussian exactly, but for a tail of 2^-122.
//!
//! A table gives the high part `k` of a magnitude and uniform bits give its low part `u`. The pair is
//! accepted with the chance that corrects the table's steps, by the exact Bernoulli of Canonne, Kamath
//! and Steinke 2020, "The Discrete Gaussian for Differential Privacy".

use std::sync::OnceLock;

use redpoll_aggregate::threads;

use super::table::HalfGaussianTable;
use crate::bytes::Digest;
use crate::error::{Error, Result};
use crate::hashing::FieldHasher;
use crate::keystream::RandomWords;
use crate::word::Word;

const TABLE_BITS: u32 = 6;
const UNIFORM_BITS: u32 = 18;
/// The standard deviation of all noise.
pub(super) const WIDTH: f64 = (1 << (TABLE_BITS + UNIFORM_BITS)) as f64;
/// So many values share a stream, so that threads don't change the result.
const BLOCK: usize = 1 << 16;
/// The bits of a word that are left beside `u` and the sign.
const SPARE_BITS: u32 = 45;

/// The discrete Gaussian of width 2^(`TABLE` + `UNIFORM`).
pub(super) struct DiscreteGaussian<const TABLE: u32, const UNIFORM: u32>(HalfGaussianTable);

impl<const TABLE: u32, const UNIFORM: u32> DiscreteGaussian<TABLE, UNIFORM> {
    pub(super) fn new() -> Self {
        // A narrower table would make the exponent below exceed 1.
        const { assert!(TABLE >= 4 && UNIFORM < 64 - SPARE_BITS) };
        Self(HalfGaussianTable::new(TABLE))
    }

    #[inline(always)]
    pub(super) fn sample(&self, random: &mut RandomWords) -> i64 {
        loop {
            let k = self.0.look_up(random.word(), || random.word());
            let bits = random.word();
            let (u, is_negative) = (bits & ((1 << UNIFORM) - 1), bits >> UNIFORM & 1 == 1);
            // (x² − (k·2^UNIFORM)²) / (2·width²), times 2^64.
            let exponent = (u * (u + (k << (UNIFORM + 1)))) << (63 - 2 * (TABLE + UNIFORM));
            let first_bits = bits >> (64 - SPARE_BITS);
            let is_accepted = first_bits > exponent >> (64 - SPARE_BITS)
                || with_chance_exp_of_minus(exponent, first_bits, random);
            let magnitude = (k << UNIFORM | u) as i64;
            if is_accepted && (magnitude != 0 || !is_negative) {
                return (magnitude ^ -i64::from(is_negative)) + i64::from(is_negative);
            }
        }
    }
}

/// True with the chance exp(−γ), where γ is `exponent` / 2^64: trial number n goes on with the chance
/// γ/n, and the one that stops must be odd. The first trial's uniform word starts with `first_bits`.
#[cold]
fn with_chance_exp_of_minus(exponent: u64, first_bits: u64, random: &mut RandomWords) -> bool {
    let mut uniform = first_bits << (64 - SPARE_BITS) | random.word() >> SPARE_BITS;
    let mut trial = 1;
    while uniform < exponent && is_one_in(trial, random) {
        (uniform, trial) = (random.word(), trial + 1);
    }
    trial % 2 == 1
}

fn is_one_in(count: u64, random: &mut RandomWords) -> bool {
    loop {
        let drawn = random.word() & (count.next_power_of_two() - 1);
        if drawn < count {
            return drawn == 0;
        }
    }
}

/// Adds the noise of `key` to each of `words`.
pub(super) fn add_noise(words: &mut [Word], key: &Digest) -> Result<()> {
    static SAMPLER: OnceLock<DiscreteGaussian<TABLE_BITS, UNIFORM_BITS>> = OnceLock::new();
    let (sampler, threads) =
        (SAMPLER.get_or_init(DiscreteGaussian::new), threads::count(None, 8 * words.len()));
    threads::run(threads, (0..).zip(words.chunks_mut(BLOCK)).collect(), |(), (number, block)| {
        let key = FieldHasher::new("noise block").bytes(key).number(number).key();
        let mut random = RandomWords::new(&key);
        for word in block {
            *word =
                i64::from_le_bytes(*word).wrapping_add(sampler.sample(&mut random)).to_le_bytes();
        }
        Ok::<_, Error>(())
    })
}
