//! Random bytes from the system, for secrets and ids. A run's own random choices come from its seed.

use crate::{Error, Result};

/// `N` random bytes.
pub fn bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|error| Error::invalid(format!("the system gives no random numbers: {error}")))?;
    Ok(bytes)
}

/// `count` random hexadecimal digits, up to 32.
pub fn hex_digits(count: usize) -> Result<String> {
    let mut digits = format!("{:032x}", u128::from_le_bytes(bytes()?));
    digits.truncate(count);
    Ok(digits)
}
