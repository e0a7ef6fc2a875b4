//! A number in five words, for those whose size nobody can foresee: metrics, and single numbers.
//!
//! Each word is a digit of 48 bits, so the digits of a list's sites add up without a carry. The last
//! digit's unit is 2^-96, and a magnitude must stay below 2^144.

use twofloat::TwoFloat;

pub(super) const DIGITS: usize = 5;
const DIGIT_BITS: i32 = 48;
/// The index of the digit whose unit is 1.
const ONES: usize = 2;

fn unit(index: usize) -> f64 {
    libm::ldexp(1.0, DIGIT_BITS * (index as i32 - ONES as i32))
}

/// Whether `number` has digits.
pub(super) fn fits(number: f64) -> bool {
    number.abs() < unit(DIGITS)
}

/// The digits of a `number` that fits, from the lowest.
pub(super) fn of_float(mut number: f64) -> [i64; DIGITS] {
    let mut digits = [0; DIGITS];
    for (index, digit) in digits.iter_mut().enumerate().rev() {
        *digit = (number / unit(index)) as i64;
        number -= *digit as f64 * unit(index);
    }
    digits
}

/// The digits of an integer of at most 64 bits.
pub(super) fn of_integer(number: i128) -> [i64; DIGITS] {
    let mut digits = [0; DIGITS];
    (digits[ONES], digits[ONES + 1]) =
        ((number % (1 << DIGIT_BITS)) as i64, (number / (1 << DIGIT_BITS)) as i64);
    digits
}

/// The number that sums of digits stand for.
pub(super) fn to_float(digits: &[i128]) -> TwoFloat {
    let parts = digits.iter().enumerate().rev();
    parts
        .fold(TwoFloat::from(0.0), |sum, (index, digit)| sum + TwoFloat::from(*digit) * unit(index))
}

/// The same for digits of integers, if the sum fits.
pub(super) fn to_integer(digits: &[i128]) -> Option<i64> {
    digits[ONES + 1].checked_mul(1 << DIGIT_BITS)?.checked_add(digits[ONES])?.try_into().ok()
}
