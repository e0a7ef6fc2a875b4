//! The cumulative table of a half Gaussian, to 128 bits. It is built in integers, never in floats.

use num_bigint::BigUint;

/// The table is cut at so many widths, where a weight has fallen to 2^-122.
const CUT: usize = 13;
/// Binary digits after the point, while the table is built.
const DIGITS: u32 = 320;
const GUIDE_BITS: u32 = 12;

/// Turns 128 uniform bits into a `k` with a chance in proportion to exp(−k² / (2·width²)).
pub(super) struct HalfGaussianTable {
    /// The chance of at most each `k` but the last, times 2^128, as its high and its low word.
    high: Vec<u64>,
    low: Vec<u64>,
    /// For each value of the first bits, the first `k` that they allow.
    guide: Vec<u16>,
}

/// exp(−2^−`power`), by its series.
fn exp_of_minus(power: u32) -> BigUint {
    let mut term = BigUint::from(1_u8) << DIGITS;
    let mut sum = term.clone();
    for index in 1..DIGITS / power {
        term = (term >> power) / index;
        sum = if index % 2 == 1 { sum - &term } else { sum + &term };
    }
    sum
}

impl HalfGaussianTable {
    /// The table for the width 2^`bits`.
    pub(super) fn new(bits: u32) -> Self {
        // With r = exp(−1 / (2·width²)), the weight r^(k²) grows by the factor r^(2k + 1).
        let mut factor = exp_of_minus(2 * bits + 1);
        let square = (&factor * &factor) >> DIGITS;
        let mut weight = BigUint::from(1_u8) << DIGITS;
        let (mut total, mut sums) = (weight.clone(), Vec::new());
        for _ in 0..CUT << bits {
            sums.push(total.clone());
            weight = (weight * &factor) >> DIGITS;
            factor = (factor * &square) >> DIGITS;
            total += &weight;
        }
        let entry = |sum: BigUint| u128::try_from((sum << 128_u8) / &total).expect("it is below 1");
        let (high, low): (Vec<_>, _) =
            sums.into_iter().map(entry).map(|it| ((it >> 64) as u64, it as u64)).unzip();
        let first_k = |top: u64| high.partition_point(|it| *it < top << (64 - GUIDE_BITS)) as u16;
        Self { guide: (0..1 << GUIDE_BITS).map(first_k).collect(), high, low }
    }

    /// How many entries are at most the 128 bits that start with `high`. The `low` word is drawn only if
    /// it can matter.
    #[inline(always)]
    pub(super) fn look_up(&self, high: u64, low: impl FnOnce() -> u64) -> u64 {
        let mut k = usize::from(self.guide[(high >> (64 - GUIDE_BITS)) as usize]);
        while self.high.get(k).is_some_and(|entry| *entry < high) {
            k += 1;
        }
        if self.high.get(k) == Some(&high) {
            let low = low();
            while self.high.get(k) == Some(&high) && self.low[k] <= low {
                k += 1;
            }
        }
        k as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_entry_is_where_its_k_ends() {
        let table = HalfGaussianTable::new(6);
        let look_up = |bits: u128| table.look_up((bits >> 64) as u64, || bits as u64);
        assert_eq!((table.high.len(), look_up(0)), (832, 0));
        let entries: Vec<_> = (table.high.iter().zip(&table.low))
            .map(|(high, low)| u128::from(*high) << 64 | u128::from(*low))
            .collect();
        for bits in entries.iter().flat_map(|entry| [entry - 1, *entry]) {
            assert_eq!(look_up(bits), entries.partition_point(|entry| *entry <= bits) as u64);
        }
    }
}
