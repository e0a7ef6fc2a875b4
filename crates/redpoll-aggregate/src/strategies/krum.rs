//! Strategies that choose among whole updates by their distances.
//!
//! Krum: Blanchard et al. 2017, "Machine Learning with Adversaries: Byzantine Tolerant Gradient
//! Descent". Bulyan: El Mhamdi et al. 2018, "The Hidden Vulnerability of Distributed Learning in
//! Byzantium".

use redpoll_sys::interrupt;
use redpoll_tensor::Data;

use super::{mean, ranks};
use crate::kernel::{STRIP, pair};
use crate::pass::{Block, Buffers, Pass};
use crate::{Result, threads};

/// The memory for the partial sums of distances.
const PARTS_BUDGET: usize = 32 << 20;
/// The elements in one piece of a tensor. A part, which one thread sums, is a run of pieces.
const PIECE: usize = 8 * STRIP;
/// Strips lie this far apart, so that they don't compete for the same lines of the cache.
const STRIDE: usize = STRIP + 8;
/// Stands for an infinity. Two updates that both keep the infinity don't differ there, and an
/// update that has made it finite is far from both.
const FAR: f64 = 1e100;

/// The squared distance of each two peers, at [`pair`].
///
/// They are sums of squared differences: expanding the square would be quicker, but cancels small
/// distances away. The model is cut into parts by the count of peers alone, and the parts' sums are
/// added in order, so threads don't change the bits.
fn distances(pass: Pass<'_>) -> Result<Vec<f64>> {
    let (pass, len) = pass.for_tables(STRIP);
    let pairs = pair(pass.peers.len(), 0);
    let pieces: Vec<_> = pass.tensors().flat_map(|tensor| tensor.split(PIECE)).collect();
    let parts = (PARTS_BUDGET / (pairs * size_of::<f64>()).max(1)).clamp(1, 128);
    let parts = pieces.chunks(pieces.len().div_ceil(parts).max(1));
    let mut sums: Vec<_> = (0..parts.len().max(1)).map(|_| vec![0.0; pairs]).collect();

    let jobs = parts.zip(&mut sums).collect();
    threads::run(
        pass.threads,
        jobs,
        |(buffers, wide): &mut (Buffers, Vec<f64>), (pieces, sums)| {
            for tensor in pieces.chunk_by(|a, b| a.index == b.index) {
                let elements = tensor[0].elements.start..tensor[tensor.len() - 1].elements.end;
                for block in (Block { elements, ..tensor[0].clone() }).split(len) {
                    interrupt::check()?;
                    add_block(&pass, &block, buffers, wide, sums)?;
                }
            }
            Ok::<_, crate::Error>(())
        },
    )?;
    let add = |mut total: Vec<f64>, part: Vec<f64>| {
        total.iter_mut().zip(part).for_each(|(total, part)| *total += part);
        total
    };
    Ok(sums.into_iter().reduce(add).unwrap_or_default())
}

fn add_block(
    pass: &Pass<'_>,
    block: &Block<'_>,
    buffers: &mut Buffers,
    wide: &mut Vec<f64>,
    sums: &mut [f64],
) -> Result<()> {
    let (rows, masked) = pass.table(block, buffers)?;
    let size = block.dtype().size();
    wide.resize(rows.len() * STRIDE + 8, 0.0);
    let aligned = wide.as_ptr().align_offset(64).min(8);
    let wide = &mut wide[aligned..][..rows.len() * STRIDE];
    for start in (0..block.elements.len()).step_by(STRIP) {
        let len = STRIP.min(block.elements.len() - start);
        let padded = len.next_multiple_of(4);
        for (row, strip) in rows.iter().zip(wide.chunks_mut(STRIDE)) {
            pass.backend.widen(
                block.dtype(),
                &row[start * size..][..len * size],
                &mut strip[..len],
            );
            strip[len..padded].fill(0.0);
            if masked {
                let infinities = strip.iter_mut().filter(|value| value.is_infinite());
                infinities.for_each(|value| *value = FAR.copysign(*value));
            }
        }
        let strips: Vec<_> = wide.chunks(STRIDE).map(|strip| &strip[..padded]).collect();
        pass.backend.distances(&strips, sums);
    }
    Ok(())
}

/// The other peers, nearest to `peer` first.
fn neighbours(distances: &[f64], count: usize, peer: usize) -> Vec<u16> {
    let others = (0..count).filter(|other| *other != peer);
    let mut others: Vec<_> =
        others.map(|other| (distances[pair(peer, other)], other as u16)).collect();
    others.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
    others.into_iter().map(|(_, other)| other).collect()
}

fn score(distances: &[f64], peer: usize, nearest: impl Iterator<Item = u16>) -> f64 {
    nearest.map(|other| distances[pair(peer, other.into())]).sum()
}

/// Calls `combine` with a pass over the `chosen` peers, in their original order.
fn among(
    pass: Pass<'_>,
    mut chosen: Vec<usize>,
    combine: impl FnOnce(Pass<'_>) -> Result<Vec<Data>>,
) -> Result<Vec<Data>> {
    chosen.sort_unstable();
    let peers: Vec<_> = chosen.into_iter().map(|peer| pass.peers[peer]).collect();
    combine(Pass { peers: &peers, checked: true, ..pass })
}

pub(super) fn krum(pass: Pass<'_>, faulty: usize, keep: usize) -> Result<Vec<Data>> {
    let (distances, count) = (distances(pass)?, pass.peers.len());
    let mut scores = Vec::new();
    for peer in 0..count {
        interrupt::check()?;
        let nearest = neighbours(&distances, count, peer).into_iter().take(count - faulty - 2);
        scores.push(score(&distances, peer, nearest));
    }
    let mut best: Vec<_> = (0..count).collect();
    best.sort_by(|a, b| scores[*a].total_cmp(&scores[*b]));
    best.truncate(keep);
    among(pass, best, mean::weighted)
}

/// Lets Krum choose n − 2·faulty updates one by one, then trims 2·faulty more values per element.
pub(super) fn bulyan(pass: Pass<'_>, faulty: usize) -> Result<Vec<Data>> {
    let count = pass.peers.len();
    if faulty == 0 {
        return ranks::mean_of(pass, 0..count);
    }
    let distances = distances(pass)?;
    let mut left: Vec<_> =
        (0..count).map(|peer| (peer, neighbours(&distances, count, peer))).collect();
    let mut chosen = Vec::new();
    while chosen.len() < count - 2 * faulty {
        interrupt::check()?;
        let nearest = left.len().saturating_sub(faulty + 2).max(1);
        let scores = left
            .iter()
            .map(|(peer, others)| score(&distances, *peer, others[..nearest].iter().copied()));
        let best =
            scores.enumerate().min_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(index, _)| index);
        let (best, _) = left.remove(best);
        left.iter_mut().for_each(|(_, others)| others.retain(|other| usize::from(*other) != best));
        chosen.push(best);
    }
    among(pass, chosen, |pass| ranks::around_median(pass, count - 4 * faulty))
}
