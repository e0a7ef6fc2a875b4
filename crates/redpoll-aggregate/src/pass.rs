//! One walk over a round's updates, a block at a time, so that memory grows with the model's size
//! and not with the count of updates.

use std::ops::Range;

use redpoll_sys::text;
use redpoll_tensor::{DType, Data, Spec};

use crate::distances::DistanceTable;
use crate::kernel::Backend;
use crate::output::{ModelOutput, Unwritten};
use crate::reader::BlockReader;
use crate::reference::{Reference, position};
use crate::survey::SEGMENT;
use crate::update::Peer;
use crate::{Error, Label, Result, threads};

/// The memory that all threads together may fill with blocks of every peer.
const TABLE_BUDGET: usize = 64 << 20;
/// The peers that are read at a time, where a block of every peer is not needed at once.
const GROUP: usize = 8;
/// The most peers whose bytes a thread keeps for measuring. More would not stay in any cache.
const MOST_KEPT: usize = 128;

#[derive(Clone, Copy)]
pub(crate) struct Pass<'a> {
    pub(crate) reference: &'a Reference,
    pub(crate) peers: &'a [&'a Peer],
    /// Whether the peers' values are known to be good. If not, the pass finds the bad ones.
    pub(crate) checked: bool,
    pub(crate) backend: &'static dyn Backend,
    pub(crate) threads: usize,
    /// Whether the result's tensors may share one allocation.
    pub(crate) one_allocation: bool,
    /// Where each peer's distance from the result goes, if that is wanted.
    pub(crate) distances: Option<&'a DistanceTable>,
}

/// Consecutive elements of one tensor.
#[derive(Clone)]
pub(crate) struct Block<'a> {
    /// The tensor's index in the reference.
    pub(crate) index: usize,
    pub(crate) name: &'a str,
    pub(crate) spec: &'a Spec,
    pub(crate) elements: Range<usize>,
}

impl<'a> Block<'a> {
    pub(crate) fn dtype(&self) -> DType {
        self.spec.dtype()
    }

    pub(crate) fn bytes(&self) -> Range<usize> {
        self.bytes_as(self.dtype())
    }

    /// Where the block would lie in a tensor of the same shape and of `dtype`.
    pub(crate) fn bytes_as(&self, dtype: DType) -> Range<usize> {
        self.elements.start * dtype.size()..self.elements.end * dtype.size()
    }

    /// The block in pieces of `len` elements.
    pub(crate) fn split(&self, len: usize) -> impl Iterator<Item = Self> + use<'a> {
        let whole = self.clone();
        self.elements.clone().step_by(len).map(move |start| Self {
            elements: start..whole.elements.end.min(start + len),
            ..whole.clone()
        })
    }
}

/// A thread's buffers for bytes that are in files.
#[derive(Default)]
pub(crate) struct Buffers {
    rows: Vec<BlockReader>,
    reference: Vec<u8>,
}

impl<'a> Pass<'a> {
    /// The reference's tensors, each as one block.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = Block<'a>> + use<'a> {
        let specs = self.reference.model.layout().iter().enumerate();
        specs.map(|(index, (name, spec))| Block { index, name, spec, elements: 0..spec.elements() })
    }

    /// The elements of a tensor that a thread takes at once, by the tensor's dtype: a huge page of
    /// output where the model allows, since threads that fault in the same page wait for each other.
    pub(crate) fn span(&self) -> impl Fn(DType) -> usize + use<> {
        let elements: usize = self.tensors().map(|tensor| tensor.elements.len()).sum();
        let share = (elements / self.threads.saturating_mul(8)).next_power_of_two();
        let least_bytes = if self.distances.is_some() { SEGMENT } else { 0 };
        move |dtype| share.clamp(1 << 10, 1 << 19).max(least_bytes / dtype.size())
    }

    /// Room for the result.
    pub(crate) fn outputs(&self) -> Result<ModelOutput> {
        let lengths = self.tensors().map(|tensor| tensor.spec.bytes()).collect();
        Ok(ModelOutput::new(lengths, self.one_allocation)?)
    }

    /// Makes the result by calling `work` on blocks of `len` elements at most.
    pub(crate) fn fill<Scratch: Default>(
        &self,
        len: usize,
        work: impl Fn(&mut Scratch, &mut Buffers, &Block<'_>, &mut [u8]) -> Result<()> + Sync,
    ) -> Result<Vec<Data>> {
        let mut outputs = self.outputs()?;
        let span = self.span();
        let jobs = self.tensors().zip(outputs.unwritten()).flat_map(|(tensor, output)| {
            let span = span(tensor.dtype());
            tensor.split(span).zip(output.chunks(span * tensor.dtype().size()))
        });
        threads::run(self.threads, jobs.collect(), |(scratch, buffers), (span, output)| {
            self.fill_span(&span, len, output, buffers, |buffers, block, out| {
                work(scratch, buffers, block, out)
            })
        })?;
        Ok(outputs.finish())
    }

    /// Has `work` write `span` to `output`, in order and in blocks of `len` elements at most. If
    /// distances are wanted, each segment is measured as soon as it is written.
    pub(crate) fn fill_span(
        &self,
        span: &Block<'_>,
        len: usize,
        output: Unwritten<'_>,
        buffers: &mut Buffers,
        mut work: impl FnMut(&mut Buffers, &Block<'_>, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let (size, distances) = (span.dtype().size(), self.distances_for(span));
        let step = if distances.is_some() { len.next_multiple_of(SEGMENT / size) } else { len };
        for (part, output) in span.split(step).zip(output.populated().chunks(step * size)) {
            let written = output.zero();
            for (block, out) in part.split(len).zip(written.chunks_mut(len * size)) {
                work(buffers, &block, out)?;
            }
            if let Some(distances) = distances {
                self.measure(&part, written, buffers, distances)?;
            }
        }
        Ok(())
    }

    fn distances_for(&self, block: &Block<'_>) -> Option<&'a DistanceTable> {
        self.distances.filter(|distances| distances.counts(block.index))
    }

    /// Records each peer's squared distance from `result`, the bytes of `block`.
    fn measure(
        &self,
        block: &Block<'_>,
        result: &[u8],
        buffers: &mut Buffers,
        distances: &DistanceTable,
    ) -> Result<()> {
        self.for_each_group(block, buffers, |first_peer, rows| {
            for (start, centre) in (0..).step_by(SEGMENT).zip(result.chunks(SEGMENT)) {
                let rows: Vec<_> = rows.iter().map(|row| &row[start..][..centre.len()]).collect();
                let squares = &mut [0.0; GROUP + 1][..rows.len()];
                self.backend.squares_from(block.dtype(), centre, &rows, squares);
                let segment = (block.bytes().start + start) / SEGMENT;
                distances.set(block.index, segment, first_peer, squares);
            }
        })
    }

    /// Whether reading a block takes a system call.
    fn reads_files(&self) -> bool {
        self.peers.iter().flat_map(|peer| &peer.data).any(|data| data.in_memory().is_none())
    }

    /// The pass with few enough threads to hold a block of every peer, and that block's elements:
    /// a multiple of `least`.
    pub(crate) fn for_tables(self, least: usize) -> (Self, usize) {
        let column = self.peers.len() * size_of::<f64>();
        let threads = self.threads.min(TABLE_BUDGET / (2 * column * least)).max(1);
        let wanted = if self.reads_files() { 16 << 10 } else { 2 << 10 };
        let len = wanted.min(TABLE_BUDGET / (threads * column));
        (Self { threads, ..self }, (len / least).max(1) * least)
    }

    /// How many of the first peers have a reader to themselves, so that their bytes are still there
    /// when `block` is measured. The other peers are read again.
    fn kept(&self, block: &Block<'_>) -> usize {
        let most = TABLE_BUDGET / (2 * SEGMENT) / self.threads;
        self.distances_for(block).map_or(0, |_| most.min(MOST_KEPT) / GROUP * GROUP)
    }

    /// Calls `visit` for each group of peers in order, with the first peer's index and the group's
    /// bytes of `block`.
    pub(crate) fn for_each_group(
        &self,
        block: &Block<'_>,
        buffers: &mut Buffers,
        mut visit: impl FnMut(usize, &[&[u8]]),
    ) -> Result<()> {
        let (kept, count, mut first) = (self.kept(block), self.peers.len(), 0);
        while first < count {
            // A last peer alone would be slow to sum, so it joins the group before it.
            let end = if count - first <= GROUP + 1 { count } else { first + GROUP };
            visit(first, &self.rows(first..end, first.min(kept), block, buffers)?);
            first = end;
        }
        Ok(())
    }

    /// The bytes of `block` in each of `peers`, through the readers from `first_reader` on.
    fn rows<'b>(
        &self,
        peers: Range<usize>,
        first_reader: usize,
        block: &Block<'_>,
        buffers: &'b mut Buffers,
    ) -> Result<Vec<&'b [u8]>>
    where
        'a: 'b,
    {
        let needed = buffers.rows.len().max(first_reader + peers.len());
        buffers.rows.resize_with(needed, BlockReader::default);
        let (bytes, kept) = (block.bytes(), self.kept(block));
        let segment_end = bytes.end.next_multiple_of(SEGMENT).min(block.spec.bytes());
        let rows = peers.zip(&mut buffers.rows[first_reader..]).map(|(peer, reader)| {
            let read_to = if peer < kept { segment_end } else { bytes.end };
            let data = &self.peers[peer].data[block.index];
            reader.cached((peer, block.index), data, bytes.clone(), read_to)
        });
        rows.collect()
    }

    /// The bytes of `block` in every peer, checked, and whether they hold infinities.
    pub(crate) fn table<'b>(
        &self,
        block: &Block<'_>,
        buffers: &'b mut Buffers,
    ) -> Result<(Vec<&'b [u8]>, bool)>
    where
        'a: 'b,
    {
        let masked = self.is_masked(block, buffers)?;
        let rows = self.rows(0..self.peers.len(), 0, block, buffers)?;
        let finite = || rows.iter().all(|row| self.backend.all_finite(block.dtype(), row));
        if !self.checked && (masked || !finite()) {
            self.check(block, &mut Buffers::default())?;
        }
        Ok((rows, masked))
    }

    /// The bytes of `block` in the reference.
    pub(crate) fn expected<'b>(
        &self,
        block: &Block<'_>,
        buffers: &'b mut Buffers,
    ) -> Result<&'b [u8]>
    where
        'a: 'b,
    {
        self.reference.view(block.index, block.bytes(), &mut buffers.reference)
    }

    fn is_masked(&self, block: &Block<'_>, buffers: &mut Buffers) -> Result<bool> {
        Ok(block.dtype().is_float()
            && self.reference.may_be_masked(block.index)
            && !self.backend.all_finite(block.dtype(), self.expected(block, buffers)?))
    }

    /// Checks a block of the result that was computed from every value of every peer. A bad value
    /// shows in such a result, so the peers are read again only if the result is not `finite`.
    pub(crate) fn check_inputs_by_result(
        &self,
        block: &Block<'_>,
        result: &[u8],
        finite: bool,
        buffers: &mut Buffers,
    ) -> Result<()> {
        // If the reference is one of the peers, its infinities show in the result. A separate model
        // must be checked for them.
        let apart = !self.checked && matches!(self.reference.label, Label::Model);
        if finite && !(apart && self.is_masked(block, buffers)?) {
            return Ok(());
        }
        if !self.checked {
            self.check(block, buffers)?;
        }
        match self.reference.first_fault(block.dtype(), self.expected(block, buffers)?, result) {
            None => Ok(()),
            Some((index, _, found)) => Err(Error::Round(format!(
                "the result would hold {found}{} in tensor {}: the updates are too large for {}",
                position(block.spec, block.elements.start + index),
                text::line(block.name),
                block.dtype(),
            ))),
        }
    }

    /// Compares each peer's values in `block` with the reference's.
    fn check(&self, block: &Block<'_>, buffers: &mut Buffers) -> Result<()> {
        let expected = self.expected(block, buffers)?;
        let compare = |label, found: &[u8]| {
            let tensor = (block.name, block.spec);
            self.reference.compare(label, tensor, block.bytes().start, expected, found)
        };
        compare(&self.reference.label, expected)?;
        let mut buffer = Vec::new();
        self.peers.iter().try_for_each(|peer| {
            compare(&peer.label, peer.data[block.index].view(block.bytes(), &mut buffer)?)
        })
    }
}
