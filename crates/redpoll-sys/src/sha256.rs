//! SHA-256 in hexadecimal digits, as `sha256sum` prints it.

use std::io::{self, Write};

use ring::digest::{Context, SHA256, digest};

/// The hash of `bytes`.
pub fn of(bytes: &[u8]) -> String {
    hex::encode(digest(&SHA256, bytes))
}

/// The hash of all that `fill` writes.
pub fn of_written(fill: impl FnOnce(&mut Sha256Writer) -> io::Result<()>) -> io::Result<String> {
    let mut writer = Sha256Writer(Context::new(&SHA256));
    fill(&mut writer).map(|()| hex::encode(writer.0.finish()))
}

/// Whether `text` has the form of such a hash, and so is safe in a path and in a log.
pub fn is_a_hash(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|c| matches!(c, b'0'..=b'9' | b'a'..=b'f'))
}

/// Hashes what is written to it.
pub struct Sha256Writer(Context);

impl Write for Sha256Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
