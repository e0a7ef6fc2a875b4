//! The weighted mean of `f32` and of halves, in as few trips through the sums as can be.
//!
//! The first group of rows starts the sums in registers, and the last group divides and rounds them
//! there. That arithmetic then runs while the processor waits for memory.

use half::{bf16, f16};
use redpoll_tensor::DType;

use super::backend::{EMPTY_SUM, Ends};
use super::lanes::{AHEAD, Isa, LANES, Lane, end_step};

/// The elements of each row in one step: for `f32`, one line of the cache.
const STEP: usize = 2 * LANES;

/// Whether [`add_rows`] can take these rows.
///
/// It fuses each multiplication with its addition, which keeps the bits only if the product is exact
/// in `f64`: an `f32` times a count below 2^29, or a half times a count below 2^42.
pub(super) fn applies(dtype: DType, weights: &[f64]) -> bool {
    let limit = match dtype {
        DType::F32 => 1_u64 << 29,
        DType::F16 | DType::BF16 => 1 << 42,
        _ => return false,
    };
    !weights.is_empty() && weights.iter().all(|weight| *weight < limit as f64)
}

/// [`Backend::add_rows`](super::Backend::add_rows), where [`applies`] holds.
#[inline(always)]
pub(super) fn add_rows<I: Isa>(
    dtype: DType,
    rows: &[&[u8]],
    weights: &[f64],
    sums: &mut [f64],
    ends: Ends<'_>,
) {
    match dtype {
        DType::F32 => in_groups::<I, f32>(rows, weights, sums, ends),
        DType::F16 => in_groups::<I, f16>(rows, weights, sums, ends),
        _ => in_groups::<I, bf16>(rows, weights, sums, ends),
    }
}

/// Four rows at a time. Large arrays all start at the same offset in a page, so more rows than that
/// push each other out of the first-level cache. Halves are limited by arithmetic instead, and go
/// eight at a time. One row alone is slow to read, so it joins the group before it.
#[inline(always)]
fn in_groups<I: Isa, T: Lane>(
    mut rows: &[&[u8]],
    mut weights: &[f64],
    sums: &mut [f64],
    mut ends: Ends<'_>,
) {
    while !rows.is_empty() {
        let count = match rows.len() {
            left @ ..=5 => left,
            8 | 10.. if size_of::<T>() == 2 => 8,
            _ => 4,
        };
        let starts = std::mem::take(&mut ends.starts);
        let ends = Ends { starts, mean: ends.mean.take_if(|_| count == rows.len()) };
        match count {
            1 => add_group::<I, T, 1>(rows, weights, sums, ends),
            2 => add_group::<I, T, 2>(rows, weights, sums, ends),
            3 => add_group::<I, T, 3>(rows, weights, sums, ends),
            5 => add_group::<I, T, 5>(rows, weights, sums, ends),
            8 if size_of::<T>() == 2 => add_group::<I, T, 8>(rows, weights, sums, ends),
            _ => add_group::<I, T, 4>(rows, weights, sums, ends),
        }
        (rows, weights) = (&rows[count..], &weights[count..]);
    }
}

/// Adds the first `N` of `rows`.
#[inline(always)]
fn add_group<I: Isa, T: Lane, const N: usize>(
    rows: &[&[u8]],
    weights: &[f64],
    sums: &mut [f64],
    Ends { starts, mut mean }: Ends<'_>,
) {
    let (size, len) = (size_of::<T>(), sums.len());
    let rows: [_; N] = std::array::from_fn(|row| &rows[row][..len * size]);
    let weights: [_; N] = std::array::from_fn(|row| weights[row]);
    let (whole, tail) = sums.as_chunks_mut::<STEP>();
    for (step, sums) in whole.iter_mut().enumerate() {
        for row in rows {
            I::prefetch(row.as_ptr().wrapping_add(step * STEP * size + AHEAD));
        }
        for (half, sums) in sums.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
            let start = (step * STEP + half * LANES) * size;
            let mut lanes = if starts { [EMPTY_SUM; LANES] } else { *sums };
            for row in 0..N {
                // SAFETY: each row was cut to `len` elements, and `whole` has no more than that.
                let values =
                    T::load::<I>(unsafe { rows[row].get_unchecked(start..start + LANES * size) });
                for lane in 0..LANES {
                    lanes[lane] = match I::FUSES {
                        true => values[lane].mul_add(weights[row], lanes[lane]),
                        false => values[lane] * weights[row] + lanes[lane],
                    };
                }
            }
            match &mut mean {
                Some((total, out)) => {
                    for lane in &mut lanes {
                        *lane /= *total;
                    }
                    T::store::<I>(&lanes, &mut out[start..][..LANES * size]);
                }
                None => *sums = lanes,
            }
        }
        end_step();
    }
    for (index, sum) in (len - tail.len()..).zip(tail) {
        let bytes = index * size..(index + 1) * size;
        *sum = if starts { EMPTY_SUM } else { *sum };
        for (row, weight) in rows.iter().zip(weights) {
            *sum += T::read(&row[bytes.clone()]).widen() * weight;
        }
        if let Some((total, out)) = &mut mean {
            out[bytes].copy_from_slice(bytemuck::bytes_of(&T::narrow(*sum / *total)));
        }
    }
}
