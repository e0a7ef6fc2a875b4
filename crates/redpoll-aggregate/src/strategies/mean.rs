//! FedAvg: McMahan et al. 2017, "Communication-Efficient Learning of Deep Networks from
//! Decentralized Data". The other strategies use this file's sums too.

use redpoll_tensor::{DType, Data};

use crate::Result;
use crate::integers::{integer, rounded_quotient};
use crate::kernel::{Backend, Ends};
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

    /// Whether the mean can be computed in `f64`. A sum of integers is then exact, and its quotient
    /// is too far from a half for the division's rounding to matter.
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
    /// Adds `rows`, of which the first is row number `first`; row 0 starts the sums anew. If these
    /// are the last rows, the rounded mean is written to `out`.
    pub(super) fn add(
        &mut self,
        backend: &dyn Backend,
        dtype: DType,
        rows: &[&[u8]],
        weights: &Weights,
        first: usize,
        out: Option<&mut [u8]>,
    ) {
        let (each, len) = (&weights.each[first..], rows[0].len() / dtype.size());
        let out = out.filter(|_| rows.len() == each.len());
        if weights.fit_f64(dtype) {
            let ends =
                Ends { starts: first == 0, mean: out.map(|out| (weights.total as f64, out)) };
            return backend.add_rows(dtype, rows, each, self.floats(len), ends);
        }
        if first == 0 {
            self.integers.clear();
            self.integers.resize(len, 0);
        }
        for (row, weight) in rows.iter().zip(each) {
            for (sum, bytes) in self.integers.iter_mut().zip(row.chunks_exact(dtype.size())) {
                *sum += integer(dtype, bytes) * i128::from(*weight as u64);
            }
        }
        let (total, out) = (i128::from(weights.total), out.unwrap_or_default());
        for (sum, bytes) in self.integers.iter().zip(out.chunks_exact_mut(dtype.size())) {
            bytes.copy_from_slice(&rounded_quotient(*sum, total).to_le_bytes()[..dtype.size()]);
        }
    }

    /// The mean of a `block` of floats over every peer of `pass`, before rounding.
    pub(super) fn unrounded_mean(
        &mut self,
        pass: &Pass<'_>,
        block: &Block<'_>,
        weights: &Weights,
        buffers: &mut Buffers,
    ) -> Result<&[f64]> {
        pass.for_each_group(block, buffers, |first, rows| {
            self.add(pass.backend, block.dtype(), rows, weights, first, None);
        })?;
        let sums = self.floats(block.elements.len());
        pass.backend.divide(sums, weights.total as f64);
        Ok(sums)
    }

    /// The first `len` sums. They start a line of the cache, so that no vector straddles two lines.
    fn floats(&mut self, len: usize) -> &mut [f64] {
        const LINE: usize = 64;
        self.floats.resize(self.floats.len().max(len + LINE / size_of::<f64>()), 0.0);
        let padding = self.floats.as_ptr().addr().wrapping_neg() % LINE / size_of::<f64>();
        &mut self.floats[padding..][..len]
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
    pass.for_each_group(block, buffers, |first, rows| {
        sums.add(pass.backend, block.dtype(), rows, weights, first, Some(out));
    })?;
    pass.check_inputs_by_result(block, out, pass.backend.all_finite(block.dtype(), out), buffers)
}

/// The mean of the peers, weighted by their samples.
pub(super) fn weighted(pass: Pass<'_>) -> Result<Vec<Data>> {
    let weights = Weights::by_samples(&pass);
    pass.fill(BLOCK, |sums, buffers, block, out| {
        of_block(&pass, &weights, sums, buffers, block, out)
    })
}
