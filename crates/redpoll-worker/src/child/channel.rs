//! Values over a socket: a length, a tag, and then the value, or the length and path of its file.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use redpoll_sys::{Error, Result};
use redpoll_tensor::codec::{Encoded, decode};
use redpoll_tensor::{Data, Value};

use super::staged::write_parts;

const INLINE: u8 = 0;
const IN_FILE: u8 = 1;
const HEAD: usize = 5;
/// A longer value goes through a file, which its reader need not hold in memory.
pub(super) const MAX_INLINE: usize = 1 << 20;

pub(super) struct Channel {
    pub(super) socket: UnixStream,
    received: Vec<u8>,
    chunk: Box<[u8]>,
}

pub(super) fn garbled() -> Error {
    Error::invalid("the worker's connection is garbled")
}

/// The bytes to send for `value`. If it takes more than `most`, it is written to the `file` first.
pub(super) fn frame<'a>(
    value: &Value,
    most: usize,
    file: impl FnOnce() -> &'a Path,
) -> Result<Vec<u8>> {
    let encoded = Encoded::new(value)?;
    let (mut frame, size) = (vec![0, 0, 0, 0, INLINE], encoded.size());
    if size <= most {
        encoded.append_to(&mut frame)?;
    } else {
        let path = file();
        write_parts(&encoded.into_parts(), path)?;
        frame[4] = IN_FILE;
        frame.extend(size.to_ne_bytes());
        frame.extend(path.as_os_str().as_bytes());
    }
    let len = (frame.len() - HEAD) as u32;
    frame[..4].copy_from_slice(&len.to_le_bytes());
    Ok(frame)
}

impl Channel {
    pub(super) fn new(socket: UnixStream) -> Self {
        Self { socket, received: Vec::new(), chunk: vec![0; 64 << 10].into() }
    }

    /// Reads once, and says whether the other end is still there.
    pub(super) fn read(&mut self) -> bool {
        match self.socket.read(&mut self.chunk) {
            Ok(count) => {
                self.received.extend(&self.chunk[..count]);
                count > 0
            }
            Err(error) => error.kind() == io::ErrorKind::Interrupted,
        }
    }

    /// The next value, if all of it has been read. `open` gives the first so many bytes of a file.
    pub(super) fn take(
        &mut self,
        open: impl FnOnce(&Path, usize) -> Result<Data>,
    ) -> Result<Option<Value>> {
        let Some(&[a, b, c, d, tag]) = self.received.first_chunk::<HEAD>() else { return Ok(None) };
        let len = u32::from_le_bytes([a, b, c, d]) as usize;
        if len > MAX_INLINE {
            return Err(garbled());
        }
        let Some(body) = self.received.get(HEAD..HEAD + len).map(<[u8]>::to_vec) else {
            return Ok(None);
        };
        self.received.drain(..HEAD + len);
        let data = match (tag, body.split_first_chunk()) {
            (INLINE, _) => body.into(),
            (IN_FILE, Some((size, path))) => {
                open(OsStr::from_bytes(path).as_ref(), usize::from_ne_bytes(*size))?
            }
            _ => return Err(garbled()),
        };
        decode(&data).map(Some)
    }
}
