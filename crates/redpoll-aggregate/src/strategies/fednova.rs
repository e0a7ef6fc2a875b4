//! FedNova: Wang et al. 2020, "Tackling the Objective Inconsistency Problem in Heterogeneous Federated
//! Optimization". Each client's change is divided by its count of steps.
//!
//! With shares pᵢ of the samples and τᵢ steps: x + (Σ pᵢτᵢ) · Σ pᵢ(xᵢ − x)/τᵢ.

use redpoll_tensor::Data;

use super::mean::{self, BLOCK, Sums, Weights};
use crate::pass::Pass;
use crate::update::Peer;
use crate::{BadUpdate, Result};

const STEPS: &str = "steps";

pub(super) fn steps_of(peer: &Peer) -> Result<f64, BadUpdate> {
    // Steps outside this range would make the weights overflow.
    let found = match peer.metrics.get(STEPS) {
        Some(steps) if (1e-9..=1e15).contains(steps) => return Ok(*steps),
        Some(steps) => format!("it is {steps}"),
        None => "there is none".into(),
    };
    let cause = format!("fednova needs the metric {STEPS}, a count above 0, and {found}");
    Err(BadUpdate::new(&peer.label, cause))
}

/// Tensors that `is_buffer` marks get the plain mean.
pub(super) fn step(pass: Pass<'_>, is_buffer: &[bool]) -> Result<Vec<Data>> {
    let steps = pass.peers.iter().map(|peer| steps_of(peer)).collect::<Result<Vec<_>, _>>()?;
    let samples = pass.peers.iter().map(|peer| peer.samples).sum::<u64>() as f64;
    let shares = || pass.peers.iter().map(|peer| peer.samples as f64 / samples).zip(&steps);
    let mean_steps: f64 = shares().map(|(share, steps)| share * steps).sum();
    let weights: Vec<_> = shares().map(|(share, steps)| share * (mean_steps / steps)).collect();
    let (total, plain) = (weights.iter().sum::<f64>(), Weights::by_samples(&pass));

    pass.fill(BLOCK, |(means, sums, x): &mut (Sums, Vec<f64>, Vec<f64>), buffers, block, out| {
        if is_buffer[block.index] {
            return mean::of_block(&pass, &plain, means, buffers, block, out);
        }
        let (backend, dtype) = (pass.backend, block.dtype());
        sums.clear();
        sums.resize(block.elements.len(), 0.0);
        x.resize(sums.len(), 0.0);
        pass.for_each_group(block, buffers, |first, rows| {
            backend.accumulate(dtype, rows, &weights[first..][..rows.len()], sums);
        })?;
        backend.widen(dtype, pass.expected(block, buffers)?, x);
        for (sum, x) in sums.iter_mut().zip(x.iter()) {
            *sum = if x.is_finite() { x + (*sum - total * x) } else { *sum / total };
        }
        backend.round(dtype, sums, out);
        pass.check_inputs_by_result(block, out, backend.all_finite(dtype, out), buffers)
    })
}
