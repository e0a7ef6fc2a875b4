//! The kernels' conversions of tensors' elements, for the other crates of the workspace.

use half::{bf16, f16};
use redpoll_tensor::{DType, float8};

pub use crate::integers::{integer, rounded_quotient};
use crate::kernel;

/// Sets `values` to the floats in `bytes`.
pub fn widen(dtype: DType, bytes: &[u8], values: &mut [f64]) {
    kernel::fastest().widen(dtype, bytes, values);
}

/// Rounds each of `values` once, to the nearest, with ties to even.
pub fn round(dtype: DType, values: &[f64], bytes: &mut [u8]) {
    kernel::fastest().round(dtype, values, bytes);
}

/// Whether `bytes` has no NaN and no infinity.
pub fn all_finite(dtype: DType, bytes: &[u8]) -> bool {
    kernel::fastest().all_finite(dtype, bytes)
}

/// The largest finite float of `dtype`.
pub fn largest(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => f16::MAX.to_f64(),
        DType::BF16 => bf16::MAX.to_f64(),
        DType::F32 => f32::MAX.into(),
        _ if dtype.is_float8() => float8::largest(dtype),
        _ => f64::MAX,
    }
}
