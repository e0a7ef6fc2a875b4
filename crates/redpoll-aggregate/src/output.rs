//! The buffer for a tensor of the result.
//!
//! It is zeroed a block at a time, by the thread that is about to fill that block. Zeroing all of
//! it first would be one more trip through memory, on one thread.

use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicUsize, Ordering};

use redpoll_sys::{Result, memory};
use redpoll_tensor::Data;

/// Room for bytes, each of which is written through an [`Unwritten`].
pub struct Output {
    bytes: Vec<u8>,
    len: usize,
    zeroed: AtomicUsize,
}

/// An exclusive part of an [`Output`] that has not been written yet.
pub struct Unwritten<'a> {
    bytes: &'a mut [MaybeUninit<u8>],
    zeroed: &'a AtomicUsize,
}

impl Output {
    /// Fails if there is not enough memory.
    pub fn new(len: usize) -> Result<Self> {
        Ok(Self { bytes: memory::reserved(len)?, len, zeroed: AtomicUsize::new(0) })
    }

    /// An output in the memory of `spare`, if that is large enough. Its pages need no faulting in.
    pub(crate) fn reusing(spare: Option<Vec<u8>>, len: usize) -> Result<Self> {
        let Some(mut bytes) = spare.filter(|spare| spare.capacity() >= len) else {
            return Self::new(len);
        };
        bytes.clear();
        Ok(Self { bytes, len, zeroed: AtomicUsize::new(0) })
    }

    /// All of the buffer.
    pub fn unwritten(&mut self) -> Unwritten<'_> {
        *self.zeroed.get_mut() = 0;
        Unwritten { bytes: &mut self.bytes.spare_capacity_mut()[..self.len], zeroed: &self.zeroed }
    }

    /// The bytes, once all are written.
    pub fn finish(mut self) -> Data {
        assert_eq!(self.zeroed.into_inner(), self.len, "a part of the result was left out");
        // SAFETY: the `Unwritten` parts don't overlap and each is counted once, so every byte has been written.
        unsafe { self.bytes.set_len(self.len) };
        self.bytes.into()
    }
}

impl<'a> Unwritten<'a> {
    pub(crate) fn chunks(self, len: usize) -> impl Iterator<Item = Unwritten<'a>> {
        self.bytes.chunks_mut(len).map(move |bytes| Unwritten { bytes, zeroed: self.zeroed })
    }

    /// Takes the first `len` bytes.
    pub fn split_off(&mut self, len: usize) -> Self {
        let (bytes, rest) = std::mem::take(&mut self.bytes).split_at_mut(len);
        self.bytes = rest;
        Self { bytes, zeroed: self.zeroed }
    }

    /// Has the system provide the pages now, all in one call.
    pub fn populated(self) -> Self {
        memory::populate(self.bytes);
        self
    }

    /// The bytes, as zeros.
    pub fn zero(self) -> &'a mut [u8] {
        self.bytes.fill(MaybeUninit::new(0));
        self.zeroed.fetch_add(self.bytes.len(), Ordering::Relaxed);
        // SAFETY: the bytes were initialised just above, and `MaybeUninit<u8>` is laid out as `u8`.
        unsafe { std::slice::from_raw_parts_mut(self.bytes.as_mut_ptr().cast(), self.bytes.len()) }
    }
}

/// Room for all tensors of a result.
pub(crate) struct ModelOutput {
    lengths: Vec<usize>,
    /// One for each tensor, or one for all.
    outputs: Vec<Output>,
}

impl ModelOutput {
    /// Tensors that share an allocation start at multiples of this, so any dtype is aligned.
    const ALIGNMENT: usize = 64;

    /// Room for tensors of `lengths` bytes. `one_allocation` lets tensors of a few megabytes or less
    /// have huge pages too, which the system provides several times as quickly.
    pub(crate) fn new(lengths: Vec<usize>, one_allocation: bool) -> Result<Self> {
        let outputs = match one_allocation && lengths.len() > 1 {
            true => vec![Output::new(lengths.iter().map(|len| Self::padded(*len)).sum())?],
            false => lengths.iter().map(|len| Output::new(*len)).collect::<Result<_>>()?,
        };
        Ok(Self { lengths, outputs })
    }

    fn padded(len: usize) -> usize {
        len.next_multiple_of(Self::ALIGNMENT)
    }

    /// The room for each tensor.
    pub(crate) fn unwritten(&mut self) -> Vec<Unwritten<'_>> {
        if self.outputs.len() == self.lengths.len() {
            return self.outputs.iter_mut().map(Output::unwritten).collect();
        }
        let mut rest = self.outputs[0].unwritten();
        let tensors = self.lengths.iter().map(|&len| {
            let tensor = rest.split_off(len);
            rest.split_off(Self::padded(len) - len).zero();
            tensor
        });
        tensors.collect()
    }

    /// The tensors, once all are written.
    pub(crate) fn finish(self) -> Vec<Data> {
        let finished: Vec<_> = self.outputs.into_iter().map(Output::finish).collect();
        if finished.len() == self.lengths.len() {
            return finished;
        }
        let tensors = self.lengths.iter().scan(0, |next, &len| {
            let start = std::mem::replace(next, *next + Self::padded(len));
            finished[0].slice(start, len)
        });
        tensors.collect()
    }
}
