//! FedAvg: McMahan et al. 2017, "Communication-Efficient Learning of Deep Networks from
//! Decentralized Data". The other strategies end in its sums.

use redpoll_tensor::{DType, Data, Element, with_element};

use crate::Result;
use crate::kernel::Backend;
use crate::pass::{Block, Buffers, Pass};

/// Elements summed at a time: their sums stay in a core's cache, and the reads are long.
pub(super) const BLOCK: usize = 16 << 10;

/// The weights of a mean's rows.
pub(super) struct Weights {
    each: Vec<f64>,
    total: u64,
}

impl Weights {
    pub(super) fn equal(count: usize) -> Self {
        Self { each: vec![1.0; count], total: count as u64 }
    }

    pub(super) fn by_samples(pass: &Pass<'_>) -> Self {
        match pass.peers {
            // Multiplying an f64 and dividing it again could change it.
            [_] => Self::equal(1),
            peers => Self {
                each: peers.iter().map(|peer| peer.samples as f64).collect(),
                total: peers.iter().map(|peer| peer.samples).sum(),
            },
        }
    }

    /// Whether `f64` serves. An integer's sum is then exact, and its quotient is too far from a
    /// half for the division's rounding to matter.
    fn fit_f64(&self, dtype: DType) -> bool {
        dtype.is_float() || u128::from(self.total) << (8 * dtype.size()) <= 1 << 51
    }
}

/// The running sums of one block.
#[derive(Default)]
pub(super) struct Sums {
    floats: Vec<f64>,
    integers: Vec<i128>,
}

impl Sums {
    pub(super) fn start(&mut self, dtype: DType, len: usize, weights: &Weights) {
        self.floats.clear();
        self.integers.clear();
        match weights.fit_f64(dtype) {
            // Unlike +0, this changes nothing that is added to it.
            true => self.floats.resize(len, -0.0),
            false => self.integers.resize(len, 0),
        }
    }

    /// Adds `rows`, of which the first is row number `first`.
    pub(super) fn add(
        &mut self,
        backend: &dyn Backend,
        dtype: DType,
        rows: &[&[u8]],
        weights: &Weights,
        first: usize,
    ) {
        let each = &weights.each[first..];
        if weights.fit_f64(dtype) {
            return backend.accumulate(dtype, rows, each, &mut self.floats);
        }
        for (row, weight) in rows.iter().zip(each) {
            for (sum, bytes) in self.integers.iter_mut().zip(row.chunks_exact(dtype.size())) {
                *sum += integer(dtype, bytes) * i128::from(*weight as u64);
            }
        }
    }

    /// The mean of floats, before rounding.
    pub(super) fn mean(&mut self, backend: &dyn Backend, weights: &Weights) -> &[f64] {
        backend.divide(&mut self.floats, weights.total as f64);
        &self.floats
    }

    /// Writes the mean, rounded.
    pub(super) fn finish(
        &mut self,
        backend: &dyn Backend,
        dtype: DType,
        weights: &Weights,
        out: &mut [u8],
    ) {
        if weights.fit_f64(dtype) {
            return backend.round(dtype, self.mean(backend, weights), out);
        }
        let total = i128::from(weights.total);
        for (sum, bytes) in self.integers.iter().zip(out.chunks_exact_mut(dtype.size())) {
            bytes.copy_from_slice(&rounded_quotient(*sum, total).to_le_bytes()[..dtype.size()]);
        }
    }

    /// Sums `block` over every peer of `pass`.
    pub(super) fn add_peers(
        &mut self,
        pass: &Pass<'_>,
        block: &Block<'_>,
        weights: &Weights,
        buffers: &mut Buffers,
    ) -> Result<()> {
        self.start(block.dtype(), block.elements.len(), weights);
        pass.for_each_group(block, buffers, |first, rows| {
            self.add(pass.backend, block.dtype(), rows, weights, first);
        })
    }
}

/// `sum / total`, rounded half to even.
pub(crate) fn rounded_quotient(sum: i128, total: i128) -> i128 {
    let (floor, twice_rest) = (sum.div_euclid(total), 2 * sum.rem_euclid(total));
    floor + i128::from(twice_rest > total || (twice_rest == total && floor % 2 != 0))
}

/// The integer or bool in `bytes`.
#[inline(always)]
pub(crate) fn integer(dtype: DType, bytes: &[u8]) -> i128 {
    match dtype {
        DType::I64 => i64::read(bytes).into(),
        DType::U64 => u64::read(bytes).into(),
        // An `f64` holds the narrower ones exactly.
        _ => with_element!(dtype, T => (T::read(bytes).widen() as i64).into()),
    }
}

/// Writes the weighted mean of `block` to `out`.
pub(super) fn of_block(
    pass: &Pass<'_>,
    weights: &Weights,
    sums: &mut Sums,
    buffers: &mut Buffers,
    block: &Block<'_>,
    out: &mut [u8],
) -> Result<()> {
    sums.add_peers(pass, block, weights, buffers)?;
    sums.finish(pass.backend, block.dtype(), weights, out);
    pass.vouch(block, out, pass.backend.all_finite(block.dtype(), out), buffers)
}

/// The mean of the peers, weighted by their samples.
pub(super) fn weighted(pass: Pass<'_>) -> Result<Vec<Data>> {
    let weights = Weights::by_samples(&pass);
    pass.fill(BLOCK, |sums, buffers, block, out| {
        of_block(&pass, &weights, sums, buffers, block, out)
    })
}
