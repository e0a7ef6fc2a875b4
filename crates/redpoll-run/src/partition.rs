//! Splits a data set among simulated clients.
//!
//! Each function gives every client the indices of its samples, in rising order; every sample goes to
//! exactly one client. The same arguments give the same split on every machine and in every release.

use std::collections::BTreeMap;

use redpoll_worker::seeds;

use crate::{Error, Result};

/// Shares the indices below `samples` out at random. The clients' counts differ by one at most.
pub fn iid(samples: usize, clients: usize, seed: u64) -> Result<Vec<Vec<usize>>> {
    check(samples, clients, 1)?;
    let mut indices = Vec::new();
    indices
        .try_reserve_exact(samples)
        .map_err(|_| Error::Invalid(format!("no memory for {samples} samples")))?;
    indices.extend(0..samples);
    Draws::new(seed, "iid").shuffle(&mut indices);
    Ok(sorted(pieces(&indices, clients).map(<[usize]>::to_vec).collect()))
}

/// Divides each label's samples by shares drawn from a Dirichlet distribution, as in Yurochkin et
/// al. 2019, "Bayesian Nonparametric Federated Learning of Neural Networks".
///
/// The smaller `alpha`, the more the clients differ, in labels and in size. A client with fewer than
/// `min_size` samples gets some from the largest.
pub fn dirichlet<L: Ord>(
    labels: &[L],
    clients: usize,
    alpha: f64,
    min_size: usize,
    seed: u64,
) -> Result<Vec<Vec<usize>>> {
    check(labels.len(), clients, min_size)?;
    if !(1e-100..=1e100).contains(&alpha) {
        return Err(Error::Invalid(format!("alpha must be a finite number above 0, not {alpha}")));
    }
    let mut draws = Draws::new(seed, "dirichlet");
    let mut parts = vec![Vec::new(); clients];
    for indices in by_label(labels, &mut draws) {
        // In logarithms, since the draws for a small alpha are too small for a float.
        let logs: Vec<_> = (0..clients).map(|_| draws.log_gamma(alpha)).collect();
        let greatest = logs.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let shares: Vec<_> = logs.iter().map(|log| libm::exp(log - greatest)).collect();
        let (total, mut so_far, mut start) = (shares.iter().sum::<f64>(), 0.0, 0);
        for (part, share) in parts.iter_mut().zip(shares) {
            so_far += share;
            let end = (so_far / total * indices.len() as f64).round() as usize;
            part.extend(&indices[start..end]);
            start = end;
        }
    }
    let mut by_size: std::collections::BinaryHeap<_> =
        parts.iter().map(Vec::len).zip(0..).collect();
    for client in 0..clients {
        while parts[client].len() < min_size
            && let Some((size, largest)) = by_size.pop()
        {
            let moved = parts[largest].swap_remove(draws.below(size));
            parts[client].push(moved);
            by_size.push((size - 1, largest));
        }
    }
    Ok(sorted(parts))
}

/// Sorts the samples by label, cuts them into equal shards, and gives each client `per_client` of
/// those, as in McMahan et al. 2017.
pub fn shards<L: Ord>(
    labels: &[L],
    clients: usize,
    per_client: usize,
    seed: u64,
) -> Result<Vec<Vec<usize>>> {
    if per_client == 0 {
        return Err(Error::Invalid("each client needs at least 1 shard".into()));
    }
    check(labels.len(), clients, per_client)?;
    let mut draws = Draws::new(seed, "shards");
    let indices: Vec<_> = by_label(labels, &mut draws).concat();
    let mut shards: Vec<_> = pieces(&indices, clients * per_client).collect();
    draws.shuffle(&mut shards);
    Ok(sorted(shards.chunks(per_client).map(<[_]>::concat).collect()))
}

fn check(samples: usize, clients: usize, each: usize) -> Result<()> {
    if clients == 0 {
        return Err(Error::Invalid("there must be at least 1 client".into()));
    }
    if samples / clients < each.max(1) {
        let each = each.max(1);
        return Err(Error::Invalid(format!(
            "{samples} samples are too few to give {clients} clients {each} each"
        )));
    }
    Ok(())
}

/// Each label's indices, shuffled.
fn by_label<L: Ord>(labels: &[L], draws: &mut Draws) -> Vec<Vec<usize>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    labels
        .iter()
        .enumerate()
        .for_each(|(index, label)| groups.entry(label).or_default().push(index));
    let mut groups: Vec<_> = groups.into_values().collect();
    groups.iter_mut().for_each(|indices| draws.shuffle(indices));
    groups
}

/// `count` pieces whose lengths differ by one at most.
fn pieces(indices: &[usize], count: usize) -> impl Iterator<Item = &[usize]> {
    let start =
        move |piece: usize| piece * (indices.len() / count) + piece.min(indices.len() % count);
    (0..count).map(move |piece| &indices[start(piece)..start(piece + 1)])
}

fn sorted(mut parts: Vec<Vec<usize>>) -> Vec<Vec<usize>> {
    parts.iter_mut().for_each(|part| part.sort_unstable());
    parts
}

/// Random draws that never change. Libraries of distributions reserve the right to change theirs.
struct Draws(blake3::OutputReader);

impl Draws {
    fn new(seed: u64, purpose: &str) -> Self {
        Self(seeds::stream(seed, 0, purpose, ""))
    }

    fn below(&mut self, bound: usize) -> usize {
        ((u128::from(seeds::next_word(&mut self.0)) * bound as u128) >> 64) as usize
    }

    fn shuffle<T>(&mut self, items: &mut [T]) {
        (1..items.len()).rev().for_each(|last| items.swap(last, self.below(last + 1)));
    }

    /// Uniform, above 0 and below 1.
    fn uniform(&mut self) -> f64 {
        ((seeds::next_word(&mut self.0) >> 12) as f64 + 0.5) / (1_u64 << 52) as f64
    }

    fn normal(&mut self) -> f64 {
        (-2.0 * libm::log(self.uniform())).sqrt()
            * libm::cos(std::f64::consts::TAU * self.uniform())
    }

    /// The logarithm of a draw from the gamma distribution, by Marsaglia and Tsang's method.
    fn log_gamma(&mut self, shape: f64) -> f64 {
        let d = shape + 2.0 / 3.0;
        loop {
            let normal = self.normal();
            let root = 1.0 + normal / (9.0 * d).sqrt();
            let v = root * root * root;
            if v > 0.0
                && libm::log(self.uniform()) < normal * normal / 2.0 + d * (1.0 - v + libm::log(v))
            {
                // That was a draw for shape + 1, which this brings down to `shape`.
                return libm::log(d * v) + libm::log(self.uniform()) / shape;
            }
        }
    }
}
