//! The arithmetic, on blocks of little-endian elements that need not be aligned.
//!
//! Every back end gives the same bits: none reorders a sum, or fuses a multiply with an add unless
//! the product is exact.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod backend;
mod lanes;
mod mean;
mod network;
#[cfg(test)]
mod scalar;
#[cfg(test)]
mod tests;
mod vector;

pub(crate) use backend::{
    Backend, EMPTY_SUM, Ends, Rule, STRIP, TILE, TileRow, moment_dtype, pair,
};
pub(crate) use network::Network;

/// The best back end that this processor can run.
pub(crate) fn fastest() -> &'static dyn Backend {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = avx2::Avx2::detect() {
        return avx2;
    }
    &vector::Portable
}
