//! The floats of 8 bits, as PyTorch and `ml_dtypes` define them.

use crate::DType;

/// The bits after the point, the exponent's bias, and the code of the largest finite value.
const fn parameters(dtype: DType) -> (u32, i32, u8) {
    match dtype {
        DType::F8E4M3 => (3, 7, 0x7e),
        DType::F8E5M2 => (2, 15, 0x7b),
        DType::F8E4M3Fnuz => (3, 8, 0x7f),
        _ => (2, 16, 0x7f),
    }
}

/// Whether the code of −0 stands for NaN.
const fn has_one_zero(dtype: DType) -> bool {
    matches!(dtype, DType::F8E4M3Fnuz | DType::F8E5M2Fnuz)
}

const fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((1023 + exponent) as u64) << 52)
}

/// The value of `bits`, which are of the 8-bit `dtype`.
pub const fn value(dtype: DType, bits: u8) -> f64 {
    let ((precision, bias, largest), code) = (parameters(dtype), bits & 0x7f);
    let (exponent, fraction) = ((code >> precision) as i32, code % (1 << precision));
    let magnitude = match code {
        0 if bits != 0 && has_one_zero(dtype) => f64::NAN,
        0x7c if matches!(dtype, DType::F8E5M2) => f64::INFINITY,
        _ if code > largest => f64::NAN,
        _ if exponent == 0 => fraction as f64 * power_of_two(1 - bias - precision as i32),
        _ => {
            (fraction + (1 << precision)) as f64 * power_of_two(exponent - bias - precision as i32)
        }
    };
    if bits == code { magnitude } else { -magnitude }
}

/// The value of each of the 256 codes of `dtype`.
pub(crate) const fn values(dtype: DType) -> [f64; 256] {
    let (mut values, mut bits) = ([0.0; 256], 0);
    while bits < values.len() {
        values[bits] = value(dtype, bits as u8);
        bits += 1;
    }
    values
}

/// The largest finite value of `dtype`.
pub const fn largest(dtype: DType) -> f64 {
    value(dtype, parameters(dtype).2)
}

/// The bits nearest to `x`, with ties to even. Past the largest value they are infinite or NaN.
#[inline(always)]
pub fn nearest(dtype: DType, x: f64) -> u8 {
    let (precision, bias, largest) = parameters(dtype);
    let exponent = ((x.abs().to_bits() >> 52) as i32 - 1023).clamp(1 - bias, 32);
    let units = (x.abs() * power_of_two(precision as i32 - exponent)).round_ties_even();
    let code = f64::from((exponent + bias - 1) << precision) + units;
    let sign = u8::from(x.is_sign_negative()) << 7;
    match dtype {
        _ if code == 0.0 && has_one_zero(dtype) => 0,
        _ if code <= f64::from(largest) => sign | code as u8,
        _ if has_one_zero(dtype) => 0x80,
        DType::F8E5M2 if !x.is_nan() => sign | 0x7c,
        _ => sign | 0x7f,
    }
}

macro_rules! types {
    ($($name:ident),*) => {$(
        /// The bits of an element of the dtype with this name.
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        pub struct $name(pub u8);

        // SAFETY: the type is a transparent `u8`, so it has no padding and no uninitialised bytes.
        unsafe impl bytemuck::NoUninit for $name {}
    )*};
}

types!(F8E4M3, F8E5M2, F8E4M3Fnuz, F8E5M2Fnuz);
