//! The normal distribution's tails, and the exact ε of the Gaussian mechanism.
//!
//! Dong, Roth and Su 2019, "Gaussian Differential Privacy": mechanisms with multipliers zᵢ compose to
//! one with μ² = Σ 1/zᵢ², also if each zᵢ is chosen from the results before it.

use std::f64::consts::{FRAC_1_SQRT_2, TAU};

/// The chance that a standard normal is above `x`.
pub(super) fn upper_tail(x: f64) -> f64 {
    0.5 * libm::erfc(x * FRAC_1_SQRT_2)
}

/// The logarithm of [`upper_tail`] or, where that would underflow, a close lower bound.
fn log_upper_tail(x: f64) -> f64 {
    if x < 30.0 {
        return libm::log(upper_tail(x));
    }
    libm::log(x / (x * x + 1.0)) - 0.5 * (x * x + libm::log(TAU))
}

/// The least `x` from 0 to `high` at which `holds`, which stays true above it. It errs upwards.
pub(super) fn least_where(mut high: f64, holds: impl Fn(f64) -> bool) -> f64 {
    let mut low = 0.0;
    if holds(low) {
        return low;
    }
    for _ in 0..80 {
        let middle = 0.5 * (low + high);
        *(if holds(middle) { &mut high } else { &mut low }) = middle;
    }
    high
}

/// The ε at `delta` of a mechanism with this `mu`.
pub(super) fn epsilon(mu: f64, delta: f64) -> f64 {
    if mu == 0.0 {
        return 0.0;
    }
    least_where(mu * (0.5 * mu + 12.0), |epsilon| {
        let (centre, half) = (epsilon / mu, 0.5 * mu);
        upper_tail(centre - half) - libm::exp(epsilon + log_upper_tail(centre + half)) <= delta
    })
}
