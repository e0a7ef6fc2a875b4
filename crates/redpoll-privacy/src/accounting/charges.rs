//! What releases cost together, and the noise that a budget allows.

use serde::{Deserialize, Serialize};

use super::loss_distribution::SampledGaussian;
use super::{composition, gaussian};
use crate::error::{Result, invalid};

/// The δ wherever none is given.
pub const DEFAULT_DELTA: f64 = 1e-5;
const MIN_DELTA: f64 = 1e-20;
/// The most pairs of noise and rate that one party may use, since each makes its ε slower to compute.
pub const MAX_CHARGES: usize = 1000;
/// The multipliers, as powers of ten, for which the clip's norm has enough integers and fits a word.
const NOISE_DECADES: std::ops::RangeInclusive<i32> = -3..=4;
const MAX_RELEASES: u64 = 1_000_000_000;
/// Below this noise a privacy loss would overflow, so the accounting ignores sampling.
const MIN_SAMPLED_NOISE: f64 = 0.05;
/// A lower rate would get lost beside 1, and counts as this one.
const MIN_RATE: f64 = 1e-9;
/// Covers the rounding of floats.
const MARGIN: f64 = 1.0 + 1e-9;

/// Releases of the Gaussian mechanism.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Charge {
    /// The noise's deviation, divided by the clip.
    pub noise: f64,
    /// The chance of each client's or record's secret lot; 1 for no sampling.
    pub rate: f64,
    /// How many releases there are.
    pub count: u64,
}

impl Charge {
    /// Fails if a field is out of its range.
    pub fn check(&self) -> Result<()> {
        let [least, most] =
            [NOISE_DECADES.start(), NOISE_DECADES.end()].map(|it| three_digits(900 * it));
        if !(least..=most).contains(&self.noise) {
            return invalid(format!("noise must be from {least} to {most}, not {}", self.noise));
        }
        if !(self.rate > 0.0 && self.rate <= 1.0) {
            return invalid(format!("fraction must be above 0 and at most 1, not {}", self.rate));
        }
        if self.count > MAX_RELEASES {
            return invalid(format!("rounds must be at most {MAX_RELEASES}, not {}", self.count));
        }
        Ok(())
    }
}

pub(crate) fn check_delta(delta: f64) -> Result<()> {
    if (MIN_DELTA..1.0).contains(&delta) {
        return Ok(());
    }
    invalid(format!("delta must be at least {MIN_DELTA:e} and below 1, not {delta}"))
}

pub(crate) fn check_epsilon(epsilon: f64) -> Result<()> {
    if epsilon > 0.0 && epsilon.is_finite() {
        return Ok(());
    }
    invalid(format!("epsilon must be a finite number above 0, not {epsilon}"))
}

/// Adds `charge` to `charges`, which have one entry for each noise and rate.
pub fn add_charge(charges: &mut Vec<Charge>, charge: Charge) {
    match charges.iter_mut().find(|it| (it.noise, it.rate) == (charge.noise, charge.rate)) {
        Some(same) => same.count = same.count.saturating_add(charge.count),
        None => charges.push(charge),
    }
}

/// The ε at `delta` of the checked `charges` together.
pub fn epsilon_of(charges: &[Charge], delta: f64) -> f64 {
    let charges: Vec<_> = charges.iter().filter(|it| it.count > 0).collect();
    let precision: f64 = charges.iter().map(|it| it.count as f64 / (it.noise * it.noise)).sum();
    let unsampled = gaussian::epsilon(precision.sqrt(), delta);
    let is_too_large = |it: &&Charge| it.noise < MIN_SAMPLED_NOISE || it.count > MAX_RELEASES;
    if charges.iter().all(|it| it.rate == 1.0) || charges.iter().any(is_too_large) {
        return unsampled * MARGIN;
    }
    let in_order = |has_member| {
        let release = |it: &&Charge| {
            (SampledGaussian { noise: it.noise, rate: it.rate.max(MIN_RATE), has_member }, it.count)
        };
        composition::epsilon(&charges.iter().map(release).collect::<Vec<_>>(), delta)
    };
    let [removed, added] = [true, false].map(in_order);
    // A NaN must never count as a small ε.
    let sampled =
        if removed.is_nan() || added.is_nan() { f64::INFINITY } else { removed.max(added) };
    sampled.min(unsampled) * MARGIN
}

/// The ε at `delta` after this many `rounds` with this `noise` multiplier. In each round, a client or a
/// record takes part with the secret probability `fraction`. The result may be a little too high, and is
/// never too low.
pub fn epsilon(noise: f64, fraction: f64, rounds: u64, delta: f64) -> Result<f64> {
    let charge = Charge { noise, rate: fraction, count: rounds };
    charge.check().and(check_delta(delta)).map(|()| epsilon_of(&[charge], delta))
}

/// The numbers of three digits, in order: 1.00 at index 0, 1.01 at 1, and 10.0 at 900.
fn three_digits(index: i32) -> f64 {
    let (digits, exponent) = (f64::from(100 + index.rem_euclid(900)), index.div_euclid(900) - 2);
    let power = 10_u64.pow(exponent.unsigned_abs()) as f64;
    if exponent < 0 { digits / power } else { digits * power }
}

/// The least noise multiplier, to three significant digits, for which [`epsilon`] gives at most this
/// `epsilon`.
pub fn noise(epsilon: f64, fraction: f64, rounds: u64, delta: f64) -> Result<f64> {
    check_epsilon(epsilon)?;
    if rounds == 0 {
        return invalid("rounds must be at least 1");
    }
    let suffices = |index| {
        Ok::<_, crate::Error>(
            self::epsilon(three_digits(index), fraction, rounds, delta)? <= epsilon,
        )
    };
    let (mut too_low, mut enough) = (900 * NOISE_DECADES.start() - 1, 900 * NOISE_DECADES.end());
    if !suffices(enough)? {
        let most = three_digits(enough);
        return invalid(format!(
            "epsilon {epsilon} can't pay for {rounds} rounds, even at the most noise, {most}"
        ));
    }
    while enough - too_low > 1 {
        let middle = too_low.midpoint(enough);
        *(if suffices(middle)? { &mut enough } else { &mut too_low }) = middle;
    }
    Ok(three_digits(enough))
}
