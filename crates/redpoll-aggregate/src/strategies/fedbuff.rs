//! FedBuff: Nguyen et al. 2022, "Federated Learning with Buffered Asynchronous Aggregation". Each update
//! counts as its difference from the model that it started from.
//!
//! With nᵢ samples, a discount dᵢ and that start sᵢ: x + Σ nᵢ·dᵢ·(xᵢ − sᵢ) / Σ nᵢ.

use redpoll_tensor::{Data, Model};

use super::mean::{self, BLOCK, Sums, Weights};
use crate::Result;
use crate::pass::Pass;

/// The model that an update started from, and the discount for its staleness.
pub struct UpdateStart<'a> {
    /// The model that its client was sent. It has the layout of the current one.
    pub model: &'a Model,
    /// The factor on the update's weight, from 0 to 1.
    pub discount: f64,
}

#[derive(Default)]
struct DifferenceSums {
    means: Sums,
    sums: Vec<f64>,
    wide: [Vec<f64>; 2],
    read: [Vec<u8>; 2],
}

/// Tensors that `is_buffer` marks get the plain mean, since a stale difference could carry a variance
/// below zero. So does an element that is infinite in the current model or in a start.
pub(crate) fn mean(
    pass: Pass<'_>,
    starts: &[UpdateStart<'_>],
    is_buffer: &[bool],
) -> Result<Vec<Data>> {
    let total: f64 = pass.peers.iter().map(|peer| peer.samples as f64).sum();
    let plain = Weights::by_samples(&pass);
    pass.fill(BLOCK, |scratch: &mut DifferenceSums, buffers, block, out| {
        let DifferenceSums { means, sums, wide: [new, old], read: [for_new, for_old] } = scratch;
        if is_buffer[block.index] {
            return mean::of_block(&pass, &plain, means, buffers, block, out);
        }
        let (backend, dtype, len) = (pass.backend, block.dtype(), block.elements.len());
        sums.clear();
        [&mut *sums, new, old].into_iter().for_each(|values| values.resize(len, 0.0));
        let mut has_infinities = false;
        for (peer, start) in pass.peers.iter().zip(starts) {
            let sent = start.model.data()[block.index].view(block.bytes(), for_old)?;
            has_infinities |=
                pass.reference.may_be_masked(block.index) || !backend.all_finite(dtype, sent);
            backend.widen(dtype, sent, old);
            backend.widen(dtype, peer.data[block.index].view(block.bytes(), for_new)?, new);
            let weight = peer.samples as f64 * start.discount;
            for ((sum, new), old) in sums.iter_mut().zip(&*new).zip(&*old) {
                *sum += weight * (new - old);
            }
        }
        backend.widen(dtype, pass.expected(block, buffers)?, old);
        sums.iter_mut().zip(&*old).for_each(|(sum, x)| *sum = x + *sum / total);
        if has_infinities {
            let plain = means.unrounded_mean(&pass, block, &plain, buffers)?;
            // An update may still have an infinity that the current model has lost.
            for ((sum, mean), x) in
                sums.iter_mut().zip(plain).zip(&*old).filter(|((sum, _), _)| !sum.is_finite())
            {
                *sum = if mean.is_finite() { *mean } else { *x };
            }
        }
        backend.round(dtype, sums, out);
        pass.check_inputs_by_result(block, out, backend.all_finite(dtype, out), buffers)
    })
}
