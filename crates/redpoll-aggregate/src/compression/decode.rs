//! Checks a coded tensor, and then gives the bytes of the new tensor whenever some of them are read.

use redpoll_sys::vectors::on_widest;
use redpoll_sys::{Error, Result};
use redpoll_tensor::{ComputedBytes, DType, Data, Spec};

use super::kernels;
use super::scheme::{SCALE, Scheme, TOP_K_BLOCK};
use crate::elements;
use crate::threads::float_mode::Ieee;

/// The elements that are worked on at a time. They are whole blocks of every scheme.
pub(super) const PIECE: usize = TOP_K_BLOCK;

/// Smaller tensors travel exactly. They are few bytes, and often biases or the scales of a norm.
const LEAST_ELEMENTS: usize = 1024;

/// Whether a tensor of `spec` is coded, unless it is a buffer or holds infinities.
pub(super) fn is_codable(scheme: Scheme, spec: &Spec) -> bool {
    let (dtype, count) = (spec.dtype(), spec.elements());
    dtype.is_float()
        && !dtype.is_float8()
        && count >= LEAST_ELEMENTS
        && scheme.coded_len(count) < spec.bytes()
}

/// The bytes of the tensor of `spec` whose difference from `base` is in `blocks`. The caller puts
/// the tensor's name before an error's text.
pub(super) fn decoded(scheme: Scheme, spec: &Spec, base: &Data, blocks: &Data) -> Result<Data> {
    let (dtype, elements) = (spec.dtype(), spec.elements());
    if !is_codable(scheme, spec) {
        return Err(Error::invalid("is compressed, but must travel exactly"));
    } else if blocks.len() != scheme.coded_len(elements) {
        let (found, expected) = (blocks.len(), scheme.coded_len(elements));
        return Err(Error::invalid(format!(
            "takes {found} bytes when compressed, expected {expected}"
        )));
    }
    let tensor =
        DecodedTensor { scheme, dtype, elements, base: base.clone(), blocks: blocks.clone() };
    tensor.check().map(|()| Data::computed(tensor, base.len()))
}

struct DecodedTensor {
    scheme: Scheme,
    dtype: DType,
    elements: usize,
    base: Data,
    blocks: Data,
}

impl DecodedTensor {
    /// The blocks of the elements from `start`, which starts a block, up to `end` or the tensor's end.
    fn blocks_of<'a>(
        &'a self,
        start: usize,
        end: usize,
        scratch: &'a mut Vec<u8>,
    ) -> Result<&'a [u8]> {
        let end = end.next_multiple_of(self.scheme.block()).min(self.elements);
        self.blocks.view(self.scheme.coded_len(start)..self.scheme.coded_len(end), scratch)
    }

    fn check(&self) -> Result<()> {
        const AT_ONCE: usize = 64 * PIECE;
        let (block, mut scratch) = (self.scheme.block(), Vec::new());
        for start in (0..self.elements).step_by(AT_ONCE) {
            let blocks = self.blocks_of(start, start + AT_ONCE, &mut scratch)?;
            for (first, coded) in
                (start..).step_by(block).zip(blocks.chunks(self.scheme.coded_len(block)))
            {
                let scale =
                    coded.first_chunk().map_or(f32::NAN, |bytes| f32::from_le_bytes(*bytes));
                if !(0.0..=kernels::LARGEST).contains(&scale) {
                    return Err(Error::invalid(format!(
                        "has a compressed block whose scale is {scale:?}"
                    )));
                }
                if let Scheme::TopK { .. } = self.scheme {
                    let indices =
                        kernels::indices_in(&coded[SCALE..][..(coded.len() - SCALE) / 3 * 2]);
                    let with_the_end = indices.chain([block.min(self.elements - first)]);
                    if !with_the_end.is_sorted_by(|a, b| a < b) {
                        let why =
                            "has a compressed block whose indices are out of order or past its end";
                        return Err(Error::invalid(why));
                    }
                }
            }
        }
        Ok(())
    }

    /// Fills `into` with whole elements, from the one at `first`.
    fn read_elements(&self, first: usize, into: &mut [u8]) -> Result<()> {
        let (_mode, size) = (Ieee::enter(), self.dtype.size());
        let (start, end) = (first - first % self.scheme.block(), first + into.len() / size);
        let (mut scratch, mut wide, mut differences) = (Vec::new(), Vec::new(), [0.0; PIECE]);
        self.base.read_at(first * size, into)?;
        let pieces = self.blocks_of(start, end, &mut scratch)?.chunks(self.scheme.coded_len(PIECE));
        for (at, coded) in (start..end).step_by(PIECE).zip(pieces) {
            let (from, to) = (at.max(first), end.min(at + PIECE));
            kernels::decode(self.scheme, coded, &mut differences[..to - at]);
            let bytes = &mut into[(from - first) * size..(to - first) * size];
            add(self.dtype, &differences[from - at..to - at], bytes, &mut wide);
        }
        Ok(())
    }
}

/// Adds `differences` to the floats in `bytes`. A sum stays finite: rounding a level up must not
/// make an infinity of a value that was near the dtype's largest.
fn add(dtype: DType, differences: &[f32], bytes: &mut [u8], wide: &mut Vec<f64>) {
    if dtype == DType::F32 {
        return on_widest(
            #[inline(always)]
            || {
                for (bytes, difference) in bytes.as_chunks_mut().0.iter_mut().zip(differences) {
                    *bytes = (f32::from_le_bytes(*bytes) + difference)
                        .clamp(f32::MIN, f32::MAX)
                        .to_le_bytes();
                }
            },
        );
    }
    let largest = elements::largest(dtype);
    wide.resize(differences.len(), 0.0);
    elements::widen(dtype, bytes, wide);
    for (value, difference) in wide.iter_mut().zip(differences) {
        *value = (*value + f64::from(*difference)).clamp(-largest, largest);
    }
    elements::round(dtype, wide, bytes);
}

impl ComputedBytes for DecodedTensor {
    fn read_at(&self, start: usize, into: &mut [u8]) -> Result<()> {
        let size = self.dtype.size();
        if start.is_multiple_of(size) && into.len().is_multiple_of(size) {
            return self.read_elements(start / size, into);
        }
        let skipped = start % size;
        let mut whole = vec![0; (skipped + into.len()).next_multiple_of(size)];
        self.read_elements(start / size, &mut whole)?;
        into.copy_from_slice(&whole[skipped..][..into.len()]);
        Ok(())
    }
}
