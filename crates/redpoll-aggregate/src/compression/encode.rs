//! Codes a whole model's difference from its base, on all cores, with error feedback.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use redpoll_sys::vectors::on_widest;
use redpoll_sys::{Result, memory};
use redpoll_tensor::{DType, Data, Model, Tensor, Value};

use super::decode::{PIECE, is_codable};
use super::difference::{CodedDifference, CodedTensor};
use super::kernels;
use super::scheme::{Compression, Scheme};
use crate::{elements, threads};

/// The elements that a thread takes at once.
const SPAN: usize = 64 * PIECE;

/// The elements that are read at once. With their base and their feedback they stay in a core's cache.
const READ: usize = 4 * PIECE;

/// What coding has lost so far, by the tensors' names: an `f32` for each element.
pub type Feedback = BTreeMap<String, Data>;

/// The form in which `feedback` is stored.
pub fn feedback_to_value(feedback: &Feedback) -> Value {
    Value::dict(feedback.iter().map(|(name, lost)| (name.as_str(), lost.clone().into())))
}

/// Reads what [`feedback_to_value`] gave. None stands for no feedback.
pub fn feedback_from_value(value: Value) -> Result<Feedback> {
    Ok(Value::dict([("feedback", value)]).take::<Option<_>>("feedback")?.unwrap_or_default())
}

/// A tensor that is being coded.
struct OpenTensor<'a> {
    index: usize,
    dtype: DType,
    elements: usize,
    base: &'a Data,
    new: &'a Data,
    feedback: Option<&'a Data>,
    /// Set if the tensor turns out to hold a value that can't be coded, so that it travels exactly.
    is_exact: AtomicBool,
}

/// Codes the difference of the tensors `new` from those of `base`, whose layout they have, plus the
/// `feedback` of earlier calls. Gives the new feedback too. Tensors that `is_buffer` marks stay exact.
pub fn encode(
    compression: Compression,
    base: &Model,
    new: &[Data],
    is_buffer: &[bool],
    feedback: &Feedback,
) -> Result<(CodedDifference, Feedback)> {
    let (scheme, has_feedback) = (compression.0, compression.has_feedback());
    let ties = base.with_data(new.to_vec()).ties();
    let (mut tensors, mut open) = (Vec::new(), Vec::new());
    for (index, (name, spec)) in base.layout().iter().enumerate() {
        if let Some(first) = ties.get(&index).filter(|first| **first < index) {
            tensors.push(CodedTensor::Tied(*first));
            continue;
        }
        tensors.push(CodedTensor::Exact(Tensor::from_data(spec.clone(), new[index].clone())?));
        if is_codable(scheme, spec) && !is_buffer[index] {
            let (dtype, elements) = (spec.dtype(), spec.elements());
            let feedback = feedback.get(name).filter(|it| has_feedback && it.len() == 4 * elements);
            let (base, new, is_exact) = (&base.data()[index], &new[index], false.into());
            open.push(OpenTensor { index, dtype, elements, base, new, feedback, is_exact });
        }
    }

    let coded_len = |elements| scheme.coded_len(elements);
    let lost_len = |elements| if has_feedback { 4 * elements } else { 0 };
    // One allocation for all tensors gets huge pages, which the system provides much more quickly.
    let mut coded = memory::zeroed(open.iter().map(|it| coded_len(it.elements)).sum())?;
    let mut lost = memory::zeroed(open.iter().map(|it| lost_len(it.elements)).sum())?;
    let (mut jobs, mut coded_left, mut lost_left) = (Vec::new(), &mut coded[..], &mut lost[..]);
    for tensor in &open {
        for start in (0..tensor.elements).step_by(SPAN) {
            let len = SPAN.min(tensor.elements - start);
            let coded = coded_left.split_off_mut(..coded_len(len)).unwrap_or_default();
            let lost = lost_left.split_off_mut(..lost_len(len)).unwrap_or_default();
            jobs.push((tensor, start..start + len, coded, lost));
        }
    }
    let threads = threads::count(None, base.layout().bytes());
    threads::run(threads, jobs, |scratch: &mut EncodingScratch, (tensor, span, coded, lost)| {
        scratch.encode_span(scheme, tensor, span, coded, lost)
    })?;

    let (coded, lost) = (Data::from(coded), Data::from(lost));
    let (mut new_feedback, mut coded_start, mut lost_start) = (Feedback::new(), 0, 0);
    for tensor in open {
        let blocks = coded.slice(coded_start, coded_len(tensor.elements));
        let mut own = lost.slice(lost_start, lost_len(tensor.elements)).filter(|_| has_feedback);
        coded_start += coded_len(tensor.elements);
        lost_start += lost_len(tensor.elements);
        match blocks.filter(|_| !tensor.is_exact.into_inner()) {
            Some(blocks) => tensors[tensor.index] = CodedTensor::Blocks(blocks),
            None => own = tensor.feedback.map(Data::to_vec).transpose()?.map(Data::from),
        }
        new_feedback.extend(own.map(|own| (base.layout().name(tensor.index).to_owned(), own)));
    }
    Ok((CodedDifference { compression, tensors }, new_feedback))
}

/// A thread's buffers.
#[derive(Default)]
struct EncodingScratch {
    /// For bytes that are in files.
    read: [Vec<u8>; 3],
    wide: [Vec<f64>; 2],
    differences: Vec<f32>,
}

impl EncodingScratch {
    /// Writes the blocks of `span` to `coded`, and its feedback to `lost`, which is empty for a
    /// scheme without feedback.
    fn encode_span(
        &mut self,
        scheme: Scheme,
        tensor: &OpenTensor<'_>,
        span: Range<usize>,
        coded: &mut [u8],
        lost: &mut [u8],
    ) -> Result<()> {
        let mut lost = lost.chunks_mut(4 * READ);
        for (start, coded) in
            span.clone().step_by(READ).zip(coded.chunks_mut(scheme.coded_len(READ)))
        {
            self.subtract(tensor, start..span.end.min(start + READ))?;
            if !kernels::encode(scheme, &mut self.differences, coded) {
                tensor.is_exact.store(true, Ordering::Relaxed);
                break;
            }
            if let Some(lost) = lost.next() {
                lost.copy_from_slice(bytemuck::cast_slice(&self.differences));
            }
        }
        Ok(())
    }

    /// Sets `differences` to new − base + feedback, for the elements in `range`.
    fn subtract(&mut self, tensor: &OpenTensor<'_>, range: Range<usize>) -> Result<()> {
        let Self { read: [for_base, for_new, for_feedback], wide, differences } = self;
        let bytes = |size: usize| range.start * size..range.end * size;
        let base = tensor.base.view(bytes(tensor.dtype.size()), for_base)?;
        let new = tensor.new.view(bytes(tensor.dtype.size()), for_new)?;
        let feedback = tensor.feedback.map(|it| it.view(bytes(4), for_feedback)).transpose()?;
        differences.resize(range.len(), 0.0);
        on_widest(
            #[inline(always)]
            || {
                if tensor.dtype == DType::F32 {
                    for ((difference, new), base) in
                        differences.iter_mut().zip(floats(new)).zip(floats(base))
                    {
                        *difference = new - base;
                    }
                } else {
                    for (values, bytes) in wide.iter_mut().zip([new, base]) {
                        values.resize(range.len(), 0.0);
                        elements::widen(tensor.dtype, bytes, values);
                    }
                    for ((difference, new), base) in
                        differences.iter_mut().zip(&wide[0]).zip(&wide[1])
                    {
                        *difference = (new - base) as f32;
                    }
                }
                for (difference, lost) in
                    differences.iter_mut().zip(floats(feedback.unwrap_or_default()))
                {
                    *difference += lost;
                }
            },
        );
        Ok(())
    }
}

#[inline(always)]
fn floats(bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes))
}
