//! Values over a socket: a length, a tag, and then the value, or the name of a file that holds it.

use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use redpoll_sys::{Error, IoContext, Result};
use redpoll_tensor::codec::{Encoded, decode};
use redpoll_tensor::{Data, Value};

use super::parcel::stage;

const INLINE: u8 = 0;
const IN_FILE: u8 = 1;
const HEAD: usize = 5;
/// A longer value goes through a file, which its reader need not hold in memory.
pub(super) const MAX_INLINE: usize = 1 << 20;

pub(super) struct Channel {
    pub(super) socket: UnixStream,
    /// The folder of both ends' files, which ends with the child.
    scratch: PathBuf,
    /// On the parent's side, how many files it has moved out of there, since their values may outlast that.
    moved: Option<u64>,
    received: Vec<u8>,
    chunk: Box<[u8]>,
}

impl Channel {
    pub(super) fn new(socket: UnixStream, scratch: PathBuf) -> Self {
        Self { socket, scratch, moved: None, received: Vec::new(), chunk: vec![0; 64 << 10].into() }
    }

    pub(super) fn of_parent(socket: UnixStream, scratch: PathBuf) -> Self {
        Self { moved: Some(0), ..Self::new(socket, scratch) }
    }

    /// The bytes that carry `value`: itself, if it takes no more than `most`.
    pub(super) fn frame(&self, value: &Value, most: usize) -> Result<Vec<u8>> {
        let encoded = Encoded::new(value)?;
        let mut frame = vec![0, 0, 0, 0, INLINE];
        if encoded.size() <= most {
            encoded.append_to(&mut frame)?;
        } else {
            let path = stage(&encoded, &self.scratch)?.keep().map_err(io::Error::from);
            let path = path.cannot("write a temporary file in", &self.scratch)?;
            frame[4] = IN_FILE;
            frame.extend(path.file_name().unwrap_or_default().as_encoded_bytes());
        }
        let len = (frame.len() - HEAD) as u32;
        frame[..4].copy_from_slice(&len.to_le_bytes());
        Ok(frame)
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

    /// The next value, if all of it has been read.
    pub(super) fn take(&mut self) -> Result<Option<Value>> {
        let garbled = || Error::Invalid("the worker's connection is garbled".into());
        let Some(&[a, b, c, d, tag]) = self.received.first_chunk::<HEAD>() else { return Ok(None) };
        let len = u32::from_le_bytes([a, b, c, d]) as usize;
        if len > MAX_INLINE {
            return Err(garbled());
        }
        let Some(body) = self.received.get(HEAD..HEAD + len).map(<[u8]>::to_vec) else {
            return Ok(None);
        };
        self.received.drain(..HEAD + len);
        let data = match (tag, str::from_utf8(&body)) {
            (INLINE, _) => body.into(),
            (IN_FILE, Ok(name)) if !name.contains('/') => self.adopt(name)?,
            _ => return Err(garbled()),
        };
        decode(&data).map(Some)
    }

    fn adopt(&mut self, name: &str) -> Result<Data> {
        let path = self.scratch.join(name);
        let Some(moved) = &mut self.moved else { return Data::adopt(&path) };
        *moved += 1;
        let kept = self.scratch.with_extension(moved.to_string());
        std::fs::rename(&path, &kept).cannot("move", &path)?;
        Data::adopt(&kept)
    }
}
