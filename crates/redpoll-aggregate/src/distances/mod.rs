//! Each peer's distance from a round's result, collected while that result is made.
//!
//! A distance is summed in one order, whatever the threads: each tensor's segments from first to
//! last, then the tensors. Threads finish segments in any order, so the table keeps every segment's
//! sum until the end.

use std::sync::atomic::{AtomicU64, Ordering};

use redpoll_tensor::Model;

use crate::survey::{SEGMENT, is_a_weight};
use crate::threads::float_mode::Ieee;

/// The most memory for the table. That is enough for 256 GiB of updates with large tensors.
const BUDGET: usize = 32 << 20;

/// The squared distance of each peer from the result, for each segment of each tensor.
pub(crate) struct DistanceTable {
    peers: usize,
    /// For each tensor that counts, the bits of an `f64` at `segment * peers + peer`.
    tensors: Vec<Option<Vec<AtomicU64>>>,
}

impl DistanceTable {
    /// A table for `peers` updates of `model`, or `None` if it would take too much memory.
    pub(crate) fn new(model: &Model, peers: usize) -> Option<Self> {
        let counts = is_a_weight(model);
        let segments: Vec<_> = (model.layout().iter())
            .map(|(_, spec)| counts(spec).then(|| spec.bytes().div_ceil(SEGMENT)))
            .collect();
        let cells = segments.iter().flatten().sum::<usize>().saturating_mul(peers);
        let zeros = |segments| (0..segments * peers).map(|_| AtomicU64::new(0)).collect();
        (cells <= BUDGET / size_of::<f64>())
            .then(|| Self { peers, tensors: segments.into_iter().map(|n| n.map(zeros)).collect() })
    }

    /// Whether the tensor at `index` is part of the distances.
    pub(crate) fn counts(&self, index: usize) -> bool {
        self.tensors[index].is_some()
    }

    /// Sets one segment's squared distances, for the peers from `first_peer` on.
    pub(crate) fn set(&self, tensor: usize, segment: usize, first_peer: usize, squares: &[f64]) {
        let Some(cells) = &self.tensors[tensor] else { return };
        for (cell, square) in cells[segment * self.peers + first_peer..].iter().zip(squares) {
            cell.store(square.to_bits(), Ordering::Relaxed);
        }
    }

    /// Each peer's Euclidean distance.
    pub(crate) fn finish(self) -> Vec<f64> {
        let _mode = Ieee::enter();
        let mut totals = vec![0.0_f64; self.peers];
        for cells in self.tensors.into_iter().flatten() {
            let mut sums = vec![0.0; self.peers];
            for (cell, peer) in cells.into_iter().zip((0..self.peers).cycle()) {
                sums[peer] += f64::from_bits(cell.into_inner());
            }
            totals.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
        }
        totals.into_iter().map(f64::sqrt).collect()
    }
}

#[cfg(test)]
mod tests;
