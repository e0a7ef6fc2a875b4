//! Exact arithmetic on tensors' integers.

use redpoll_tensor::{DType, Element, with_element};

/// `sum / total`, rounded half to even.
pub fn rounded_quotient(sum: i128, total: i128) -> i128 {
    let (floor, twice_rest) = (sum.div_euclid(total), 2 * sum.rem_euclid(total));
    floor + i128::from(twice_rest > total || (twice_rest == total && floor % 2 != 0))
}

/// The integer or bool in `bytes`.
#[inline(always)]
pub fn integer(dtype: DType, bytes: &[u8]) -> i128 {
    match dtype {
        DType::I64 => i64::read(bytes).into(),
        DType::U64 => u64::read(bytes).into(),
        // An `f64` holds the narrower ones exactly.
        _ => with_element!(dtype, T => (T::read(bytes).widen() as i64).into()),
    }
}
