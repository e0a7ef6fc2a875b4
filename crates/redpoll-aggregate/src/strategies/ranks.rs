//! Means of each element's middle values. Median and trimmed mean: Yin et al. 2018,
//! "Byzantine-Robust Distributed Learning: Towards Optimal Statistical Rates".

use std::ops::{Add, Range};

use redpoll_tensor::{DType, Data, Element, with_element};

use super::mean::{Sums, Weights};
use crate::Result;
use crate::integers::integer;
use crate::kernel::{Network, TILE, TileRow};
use crate::pass::Pass;

/// For each element, the mean of the values whose ranks among the peers are `ranks`.
pub(super) fn mean_of(pass: Pass<'_>, ranks: Range<usize>) -> Result<Vec<Data>> {
    sorted(pass, ranks.clone(), ranks, |_, _| ())
}

/// For each element, the mean of the `count` values nearest to its median. Ties go to the lower.
pub(super) fn around_median(pass: Pass<'_>, count: usize) -> Result<Vec<Data>> {
    sorted(pass, 0..pass.peers.len(), 0..count, |dtype, tile| match dtype.is_float() {
        true => with_element!(dtype, T => {
            move_nearest_first(tile, size_of::<T>(), count, |bytes| T::read(bytes).widen());
        }),
        false => move_nearest_first(tile, dtype.size(), count, |bytes| integer(dtype, bytes)),
    })
}

/// Moves the `count` values nearest to each sorted column's median to the column's top.
#[inline(always)]
fn move_nearest_first<N: Add<Output = N> + PartialOrd>(
    tile: &mut [TileRow],
    size: usize,
    count: usize,
    read: impl Fn(&[u8]) -> N,
) {
    let rows = tile.len();
    for at in (0..TILE).step_by(size) {
        let value = |row: usize| read(&tile[row].0[at..][..size]);
        let twice_median = value((rows - 1) / 2) + value(rows / 2);
        // The window slides on while the value that it gains is nearer than the one it loses.
        let start =
            (0..rows - count).filter(|row| value(*row) + value(row + count) < twice_median).count();
        for row in 0..count {
            let mut bytes = [0; 8];
            bytes[..size].copy_from_slice(&tile[start + row].0[at..][..size]);
            tile[row].0[at..][..size].copy_from_slice(&bytes[..size]);
        }
    }
}

/// Puts `ranks` in order in each column, lets `arrange` move values, and takes the mean of `rows`.
fn sorted(
    pass: Pass<'_>,
    ranks: Range<usize>,
    rows: Range<usize>,
    arrange: impl Fn(DType, &mut [TileRow]) + Sync,
) -> Result<Vec<Data>> {
    let (pass, len) = pass.for_tables(TILE);
    let network = Network::new(pass.peers.len(), ranks);
    let weights = Weights::equal(rows.len());
    pass.fill(len, |(sums, tile): &mut (Sums, Vec<TileRow>), buffers, block, out| {
        let (backend, dtype) = (pass.backend, block.dtype());
        let (table, _) = pass.table(block, buffers)?;
        tile.resize(table.len(), TileRow([0; TILE]));
        for (start, out) in (0..).step_by(TILE).zip(out.chunks_mut(TILE)) {
            for (into, row) in tile.iter_mut().zip(&table) {
                match row[start..].first_chunk() {
                    Some(whole) => into.0 = *whole,
                    None => into.0[..out.len()].copy_from_slice(&row[start..]),
                }
            }
            backend.sort(dtype, &network, tile);
            arrange(dtype, tile);
            let kept: Vec<_> = tile[rows.clone()].iter().map(|row| &row.0[..out.len()]).collect();
            sums.add(backend, dtype, &kept, &weights, 0, Some(out));
        }
        Pass { checked: true, ..pass }.check_inputs_by_result(
            block,
            out,
            backend.all_finite(dtype, out),
            buffers,
        )
    })
}
