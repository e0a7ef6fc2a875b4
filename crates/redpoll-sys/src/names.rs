//! Checks the names that users give to clients, workers, keys and tokens, and makes file names of
//! them.

/// The longest name or key, in bytes.
const MAX_NAME: usize = 1024;

/// Fails unless `text`, which the error calls `what`, can be a name or a key.
pub fn check_name(what: &str, text: &str) -> Result<(), String> {
    match text.len() {
        1..=MAX_NAME => Ok(()),
        len => Err(format!("{what} takes from 1 to {MAX_NAME} bytes, not {len}")),
    }
}

/// A name for `text` that is safe, and unique, on any file system: a readable part and a hash.
pub fn file_name(text: &str) -> String {
    let plain = |c: char| if c.is_ascii_alphanumeric() { c } else { '_' };
    let readable: String = text.chars().map(plain).take(40).collect();
    format!("{readable}-{}", &blake3::hash(text.as_bytes()).to_hex()[..24])
}
