//! A checkpoint with its count of samples, and how such a count is written.

use std::path::PathBuf;

use redpoll_aggregate::samples_from_value;
use redpoll_sys::text;
use redpoll_tensor::Value;

#[derive(Debug, PartialEq)]
pub(super) struct Input {
    pub(super) path: PathBuf,
    pub(super) samples: Option<u64>,
}

pub(super) fn samples(count: &str) -> Result<u64, String> {
    let refuse = |advice: &str| {
        let count = text::line(count);
        Err(format!("samples must be a positive integer, at most 2^53, not \"{count}\"{advice}"))
    };
    match count.parse().ok().or_else(|| scientific(count)) {
        Some(0) => refuse(": leave out a file without samples"),
        Some(count) => samples_from_value(&Value::Int(count)),
        None => refuse(""),
    }
}

/// The integer that `text` is in scientific notation, as 1.200E+03 and 1,2e3 are. It goes by the
/// digits, since a float would round a fraction or a large count to some other integer.
fn scientific(text: &str) -> Option<i64> {
    let (mantissa, exponent) = text.split_once(['e', 'E'])?;
    let (whole, decimals) = mantissa.split_once(['.', ',']).unwrap_or((mantissa, ""));
    let decimals = decimals.trim_end_matches('0');
    let zeros = exponent.parse::<u32>().ok()?.checked_sub(decimals.len().try_into().ok()?)?;
    format!("{whole}{decimals}").parse::<i64>().ok()?.checked_mul(10_i64.checked_pow(zeros)?)
}
