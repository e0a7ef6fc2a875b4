//! Reads ranges of tensors that may lie in files, into a buffer that is used again and again.

use std::ops::Range;

use redpoll_tensor::Data;

use crate::Result;

/// Reads start at an address that is a multiple of this. On AMD processors the kernel copies at half
/// speed if the target lies 1 to 31 bytes further into its page than the source. `malloc` gives
/// just such an address to a large buffer, when the source starts a page.
const ALIGNMENT: usize = 64;

/// Says which bytes a [`BlockReader`] has: any numbers that tell one `Data` from the others.
pub(crate) type DataId = (usize, usize);

/// A buffer for bytes from a file. Bytes that are in memory are lent as they are.
#[derive(Default)]
pub(crate) struct BlockReader {
    buffer: Vec<u8>,
    /// What [`BlockReader::cached`] last put in the buffer.
    holds: Option<(DataId, Range<usize>)>,
}

impl BlockReader {
    /// The bytes of `range` in `data`.
    pub(crate) fn read<'a>(&'a mut self, data: &'a Data, range: Range<usize>) -> Result<&'a [u8]> {
        if let Some(bytes) = data.in_memory() {
            return Ok(&bytes[range]);
        }
        self.holds = None;
        if self.buffer.len() < range.len() + ALIGNMENT {
            self.buffer = vec![0; range.len() + ALIGNMENT];
        }
        let into = &mut self.aligned()[..range.len()];
        data.read_at(range.start, into)?;
        Ok(into)
    }

    /// As [`BlockReader::read`], but reads nothing if the buffer still has `range` of the data that
    /// `id` names. Otherwise it reads on to `read_to`, for later calls.
    pub(crate) fn cached<'a>(
        &'a mut self,
        id: DataId,
        data: &'a Data,
        range: Range<usize>,
        read_to: usize,
    ) -> Result<&'a [u8]> {
        if let Some(bytes) = data.in_memory() {
            return Ok(&bytes[range]);
        }
        let skip = match &self.holds {
            Some((of, held)) if *of == id && held.start <= range.start && range.end <= held.end => {
                range.start - held.start
            }
            _ => {
                self.read(data, range.start..read_to)?;
                self.holds = Some((id, range.start..read_to));
                0
            }
        };
        Ok(&self.aligned()[skip..][..range.len()])
    }

    fn aligned(&mut self) -> &mut [u8] {
        let padding = self.buffer.as_ptr().addr().wrapping_neg() % ALIGNMENT;
        &mut self.buffer[padding..]
    }
}
