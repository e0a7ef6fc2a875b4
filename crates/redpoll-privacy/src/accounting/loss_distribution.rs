//! The privacy loss of one Gaussian release with Poisson sampling, on a grid.
//!
//! Doroshenko et al. 2022, "Connect the Dots: Tighter Discrete Approximations of Privacy Loss
//! Distributions": the mass between two points goes to both, in the shares that keep the mass of both
//! neighbouring distributions. That never lowers a δ, and its error is of second order in the spacing.

use std::ops::RangeInclusive;

use super::gaussian::{least_where, upper_tail};

/// One release, with its neighbours in one order.
#[derive(Clone, Copy)]
pub(super) struct SampledGaussian {
    pub(super) noise: f64,
    pub(super) rate: f64,
    /// Whether the output comes from the data that has the extra member.
    pub(super) has_member: bool,
}

/// The chance of each multiple of a spacing.
pub(super) struct LossDistribution {
    /// The multiple that `masses` starts at.
    pub(super) first: i64,
    pub(super) masses: Vec<f64>,
    /// The chance of a loss above the last, which counts as infinite.
    pub(super) infinite: f64,
}

/// The chance that a standard normal lies between `low` and `high`, accurate in both tails.
fn between(low: f64, high: f64) -> f64 {
    let (near, far) = if low > 0.0 { (low, high) } else { (-high, -low) };
    (upper_tail(near) - upper_tail(far)).max(0.0)
}

impl SampledGaussian {
    /// A rough standard deviation of the loss, for choosing a spacing.
    pub(super) fn spread(self) -> f64 {
        let Self { noise, rate, .. } = self;
        let for_much_noise = rate * libm::expm1(1.0 / (noise * noise)).sqrt();
        for_much_noise.min(rate.sqrt() * (1.0 / noise + 0.5 / (noise * noise)))
    }

    fn sign(self) -> f64 {
        if self.has_member { 1.0 } else { -1.0 }
    }

    /// The loss at the output `x`, where the member adds 1 if it is sampled.
    fn loss_at(self, x: f64) -> f64 {
        let exponent = (x - 0.5) / (self.noise * self.noise);
        self.sign() * libm::log(1.0 - self.rate + self.rate * libm::exp(exponent))
    }

    /// The inverse of `loss_at`; minus infinity past the bound of the losses.
    fn output_at(self, loss: f64) -> f64 {
        let ratio = (libm::exp(self.sign() * loss) - (1.0 - self.rate)) / self.rate;
        self.noise * self.noise * libm::log(ratio.max(0.0)) + 0.5
    }

    /// The losses outside which lies a chance of at most `tail` on each side.
    pub(super) fn range(self, tail: f64) -> RangeInclusive<f64> {
        let reach = self.noise * least_where(40.0, |x| upper_tail(x) <= tail);
        let [a, b] = [-reach, 1.0 + reach].map(|x| self.loss_at(x));
        a.min(b)..=a.max(b)
    }

    /// The chance of an output between `a` and `b`, for this order's first data set and for its second.
    fn masses_between(self, a: f64, b: f64) -> (f64, f64) {
        let normal =
            |mean: f64| between((a.min(b) - mean) / self.noise, (a.max(b) - mean) / self.noise);
        let without = normal(0.0);
        let with = (1.0 - self.rate) * without + self.rate * normal(1.0);
        if self.has_member { (with, without) } else { (without, with) }
    }

    pub(super) fn on_grid(self, spacing: f64, tail: f64) -> LossDistribution {
        let (low, high) = self.range(tail).into_inner();
        let (first, last) = ((low / spacing).floor() as i64, (high / spacing).ceil() as i64);
        let loss = |index: usize| (first + index as i64) as f64 * spacing;
        let mut masses = vec![0.0; (last - first + 1) as usize];
        let mut output = self.output_at(loss(0));
        masses[0] = self.masses_between(-self.sign() * f64::INFINITY, output).0;
        for index in 1..masses.len() {
            let next = self.output_at(loss(index));
            let (own, other) = self.masses_between(std::mem::replace(&mut output, next), next);
            let upper = (own - other * libm::exp(loss(index - 1))) / -libm::expm1(-spacing);
            masses[index] = upper.clamp(0.0, own);
            masses[index - 1] += own - masses[index];
        }
        let infinite = self.masses_between(output, self.sign() * f64::INFINITY).0;
        LossDistribution { first, masses, infinite }
    }
}
