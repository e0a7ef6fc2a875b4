//! The ε of many sampled releases: their losses add, so their distributions are convolved, by FFT.
//!
//! An FFT errs by about 1e-16 of its largest value, which would drown a small δ. So each distribution
//! is first tilted by e^(λ·loss), which moves its bulk towards the tail that decides ε.

use realfft::RealFftPlanner;
use realfft::num_complex::Complex;

use super::loss_distribution::{LossDistribution, SampledGaussian};

/// The most points of the composed distribution. Past it, the spacing grows.
const MAX_POINTS: f64 = (1 << 20) as f64;
/// The share of δ that is given away to the tails that are cut off.
const TAIL_SHARE: f64 = 1e-5;

/// Distributions on one grid, each with how often it is used.
struct Composition {
    spacing: f64,
    parts: Vec<(LossDistribution, f64)>,
}

/// The ε at `delta` of `releases`, each of which is made so many times.
pub(super) fn epsilon(releases: &[(SampledGaussian, u64)], delta: f64) -> f64 {
    let count: f64 = releases.iter().map(|(_, count)| *count as f64).sum();
    let variance: f64 = releases.iter().map(|(it, n)| it.spread().powi(2) * *n as f64).sum();
    let tail = delta * TAIL_SHARE / count;
    let widths = releases.iter().map(|(it, _)| it.range(tail)).map(|it| it.end() - it.start());
    // At a twelfth of the deviation, the grid adds about 0.1% to the variance.
    let fine = ((variance / count).sqrt() / 12.0).min(0.01);
    let mut spacing = fine.max(widths.fold(1e-9, f64::max) * 8.0 / MAX_POINTS);
    loop {
        let parts = releases.iter().map(|(it, count)| (it.on_grid(spacing, tail), *count as f64));
        let composition = Composition { spacing, parts: parts.collect() };
        match composition.epsilon(delta, variance.sqrt().max(spacing)) {
            Ok(epsilon) => return epsilon,
            // Only an ε in the millions needs so wide a window.
            Err(_) if spacing > 10.0 => return f64::INFINITY,
            Err(points) => spacing *= 1.5 * points / MAX_POINTS,
        }
    }
}

/// The least of `value` over `start`, twice that, and so on, and where it is. `value` has one valley.
fn valley(start: f64, value: impl Fn(f64) -> f64) -> (f64, f64) {
    let (mut at, mut least) = (start, value(start));
    for _ in 0..30 {
        match value(2.0 * at) {
            next if next < least => (at, least) = (2.0 * at, next),
            _ => break,
        }
    }
    (at, least)
}

impl Composition {
    /// The masses of `part` times e^(tilt·loss), each divided by e^shift, and that shift.
    fn tilted<'a>(
        &self,
        part: &'a LossDistribution,
        tilt: f64,
    ) -> (impl Iterator<Item = f64> + 'a, f64) {
        let mut used = (0..part.masses.len()).filter(|index| part.masses[*index] > 0.0);
        let end = if tilt > 0.0 { used.next_back() } else { used.next() }.unwrap_or(0) as f64;
        let step = tilt * self.spacing;
        let masses = part.masses.iter().enumerate();
        let masses =
            masses.map(move |(at, mass)| mass * libm::exp((step * (at as f64 - end)).min(0.0)));
        (masses, step * (part.first as f64 + end))
    }

    /// The logarithm of the mean of e^(tilt·loss), for the total loss.
    fn log_moment(&self, tilt: f64) -> f64 {
        let of_part = |(part, count): &(LossDistribution, f64)| {
            let (masses, shift) = self.tilted(part, tilt);
            count * (libm::log(masses.sum()) + shift)
        };
        self.parts.iter().map(of_part).sum()
    }

    /// The ε, for a total loss of about this `deviation`; or else how many points that would take.
    fn epsilon(&self, delta: f64, deviation: f64) -> Result<f64, f64> {
        let start = (0.01 / deviation).min(0.01);
        // Half the order at which Rényi accounting is tightest. All of it would overshoot ε.
        let (order, _) = valley(start, |order| {
            (self.log_moment(order) - libm::log(delta * (1.0 + order))) / order
                - libm::log1p(1.0 / order)
        });
        let (tilt, scale) = (0.5 * order, self.log_moment(0.5 * order));
        // By Chernoff's bounds, a tilted mass of at most e^-depth lies on each side of the window.
        let depth = -libm::log(delta.min(1e-5) * TAIL_SHARE);
        let [low, high] = [-1.0, 1.0].map(|side: f64| {
            let bound = |t: f64| (self.log_moment(tilt + side * t) - scale + depth) / t;
            side * valley(start.max(tilt / 8.0), bound).1
        });
        let points = (high - low) / self.spacing + 2.0;
        if points > MAX_POINTS {
            return Err(points);
        }
        let (first, len) =
            ((low / self.spacing).floor() as i64, (points as usize).next_power_of_two());
        let Some(tilted) = self.convolved(tilt, len).filter(|_| (scale + points).is_finite())
        else {
            return Ok(f64::INFINITY);
        };

        let infinite: f64 = self.parts.iter().map(|(part, count)| count * part.infinite).sum();
        let past_the_window = libm::exp(scale - tilt * high - depth);
        let count: f64 = self.parts.iter().map(|(_, count)| count).sum();
        let rounding = (count + 64.0) * f64::EPSILON * tilted.iter().fold(0.0, |a, b| b.max(a));
        // Going down, δ(ε) = above − e^(ε − loss)·weighted, for each ε between `loss` and the next point.
        let (mut above, mut weighted) = (infinite + past_the_window, 0.0);
        let shrink = libm::exp(-self.spacing);
        for index in (first.max(0)..first + len as i64).rev() {
            let loss = index as f64 * self.spacing;
            if above - weighted > delta || !above.is_finite() {
                let found = loss + libm::log((above - delta) / weighted);
                return Ok(if found.is_finite() { found } else { f64::INFINITY });
            }
            let mass = tilted[index.rem_euclid(len as i64) as usize].max(0.0) + rounding;
            let mass = mass * libm::exp(scale - tilt * loss);
            (above, weighted) = (above + mass, (weighted + mass) * shrink);
        }
        Ok(first.max(0) as f64 * self.spacing)
    }

    /// The tilted distribution of the total loss, by the multiples of the spacing modulo `len`. What
    /// wraps around only adds mass. `None` if it has overflowed.
    fn convolved(&self, tilt: f64, len: usize) -> Option<Vec<f64>> {
        let mut planner = RealFftPlanner::new();
        let (forward, inverse) = (planner.plan_fft_forward(len), planner.plan_fft_inverse(len));
        let (mut masses, mut spectrum) = (vec![0.0; len], forward.make_output_vec());
        let mut product = vec![Complex::new(1.0 / len as f64, 0.0); spectrum.len()];
        for (part, count) in &self.parts {
            masses.fill(0.0);
            for (index, mass) in (part.first..).zip(self.tilted(part, tilt).0) {
                masses[index.rem_euclid(len as i64) as usize] += mass;
            }
            forward.process(&mut masses, &mut spectrum).ok()?;
            let total = spectrum[0].re;
            for (product, factor) in product.iter_mut().zip(&spectrum) {
                *product *= (factor / total).powu(*count as u32);
            }
        }
        inverse.process(&mut product, &mut masses).ok()?;
        masses.iter().all(|mass| mass.is_finite()).then_some(masses)
    }
}
