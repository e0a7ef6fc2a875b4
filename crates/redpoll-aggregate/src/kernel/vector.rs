//! Kernels written over fixed lanes, and compiled once for each instruction set.

use bytemuck::Zeroable;
use half::{bf16, f16};
use redpoll_tensor::float8::{F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz};
use redpoll_tensor::{DType, with_element};

#[cfg(target_arch = "x86_64")]
use super::avx2::Avx2;
use super::backend::{Backend, Ends, Rule, TILE, TileRow, pair};
use super::lanes::{AHEAD, Isa, LANES, Lane, end_step};
use super::mean;
use super::network::Network;

/// Implements [`Backend`] with the kernels below, compiled for `$features`.
macro_rules! backend {
    ($isa:ident $(, $features:literal)?) => {
        backend!(@methods $isa, [$(#[target_feature(enable = $features)])?]);
    };
    (@methods $isa:ident, $attribute:tt) => {
        impl Backend for $isa {
            backend!(@one $attribute all_finite(dtype: DType, bytes: &[u8]) -> bool {
                with_element!(dtype, T => all_finite::<$isa, T>(bytes))
            });
            backend!(@one $attribute accumulate(dtype: DType, rows: &[&[u8]], weights: &[f64], sums: &mut [f64]) -> () {
                with_element!(dtype, T => accumulate::<$isa, T>(rows, weights, sums))
            });
            fn add_rows(&self, dtype: DType, rows: &[&[u8]], weights: &[f64], sums: &mut [f64], ends: Ends<'_>) {
                match mean::applies(dtype, &weights[..rows.len()]) {
                    true => self.add_exact_rows(dtype, rows, weights, sums, ends),
                    false => ends.add_in_steps(self, dtype, rows, weights, sums),
                }
            }
            backend!(@one $attribute divide(values: &mut [f64], divisor: f64) -> () {
                for value in values {
                    *value /= divisor;
                }
            });
            backend!(@one $attribute widen(dtype: DType, bytes: &[u8], values: &mut [f64]) -> () {
                with_element!(dtype, T => widen::<$isa, T>(bytes, values))
            });
            backend!(@one $attribute round(dtype: DType, values: &[f64], bytes: &mut [u8]) -> () {
                with_element!(dtype, T => round::<$isa, T>(values, bytes))
            });
            backend!(@one $attribute optimise(rule: Rule, dtype: DType, mean: &[f64], old: [&[u8]; 3], new: [&mut [u8]; 3]) -> () {
                match dtype {
                    DType::F64 => optimise::<$isa, f64, f64>(rule, mean, old, new),
                    DType::F32 => optimise::<$isa, f32, f32>(rule, mean, old, new),
                    DType::F16 => optimise::<$isa, f16, f32>(rule, mean, old, new),
                    DType::BF16 => optimise::<$isa, bf16, f32>(rule, mean, old, new),
                    DType::F8E4M3 => optimise::<$isa, F8E4M3, f32>(rule, mean, old, new),
                    DType::F8E5M2 => optimise::<$isa, F8E5M2, f32>(rule, mean, old, new),
                    DType::F8E4M3Fnuz => optimise::<$isa, F8E4M3Fnuz, f32>(rule, mean, old, new),
                    _ => optimise::<$isa, F8E5M2Fnuz, f32>(rule, mean, old, new),
                }
            });
            backend!(@one $attribute sort(dtype: DType, network: &Network, tile: &mut [TileRow]) -> () {
                with_element!(dtype, T => sort::<T>(network, tile))
            });
            backend!(@one $attribute distances(strips: &[&[f64]], totals: &mut [f64]) -> () {
                distances(strips, totals)
            });
            backend!(@one $attribute squares_from(dtype: DType, centre: &[u8], rows: &[&[u8]], squares: &mut [f64]) -> () {
                with_element!(dtype, T => squares_from::<$isa, T>(centre, rows, squares))
            });
        }
    };
    (@one [$($attribute:tt)*] $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block) => {
        fn $name(&self, $($argument: $type),*) -> $result {
            $($attribute)*
            unsafe fn compiled($($argument: $type),*) -> $result $body
            // SAFETY: a back end is only made on a processor that has its instructions.
            unsafe { compiled($($argument),*) }
        }
    };
}

/// What every processor of the target has: SSE2 or NEON.
pub(super) struct Portable;
impl Isa for Portable {}
backend!(Portable);

impl Portable {
    fn add_exact_rows(
        &self,
        dtype: DType,
        rows: &[&[u8]],
        weights: &[f64],
        sums: &mut [f64],
        ends: Ends<'_>,
    ) {
        mean::add_rows::<Self>(dtype, rows, weights, sums, ends);
    }
}

#[cfg(target_arch = "x86_64")]
backend!(Avx2, "avx2,f16c,fma");

#[inline(always)]
fn all_finite<I: Isa, T: Lane>(bytes: &[u8]) -> bool {
    let all = |bytes: &[u8]| {
        let elements = bytes.chunks_exact(size_of::<T>());
        elements.fold(true, |finite, x| finite & T::is_finite(bytemuck::pod_read_unaligned(x)))
    };
    let (pieces, tail) = bytes.as_chunks::<AHEAD>();
    let mut finite = all(tail);
    for piece in pieces {
        for line in (0..AHEAD).step_by(64) {
            I::prefetch(piece.as_ptr().wrapping_add(2 * AHEAD + line));
        }
        finite &= all(piece);
    }
    finite
}

/// Several rows at a time: the sums are loaded less often, and more reads are under way at once.
#[inline(always)]
fn accumulate<I: Isa, T: Lane>(rows: &[&[u8]], weights: &[f64], sums: &mut [f64]) {
    let (rows, weights) = add_groups::<I, T, 4>(rows, &weights[..rows.len()], sums);
    add_groups::<I, T, 1>(rows, weights, sums);
}

/// Adds rows in groups of `N`, and gives those that are left.
#[inline(always)]
fn add_groups<'a, I: Isa, T: Lane, const N: usize>(
    rows: &'a [&'a [u8]],
    weights: &'a [f64],
    sums: &mut [f64],
) -> (&'a [&'a [u8]], &'a [f64]) {
    let (groups, other_rows) = rows.as_chunks::<N>();
    let (group_weights, other_weights) = weights.as_chunks::<N>();
    let (size, len) = (size_of::<T>(), sums.len());
    let (whole, tail) = sums.as_chunks_mut::<LANES>();
    for (rows, &weights) in groups.iter().zip(group_weights) {
        let rows = rows.map(|row| &row[..len * size]);
        for (step, sums) in whole.iter_mut().enumerate() {
            let bytes = step * LANES * size..(step + 1) * LANES * size;
            let mut lanes = *sums;
            for row in 0..N {
                I::prefetch(rows[row].as_ptr().wrapping_add(bytes.start + AHEAD));
                // SAFETY: each row was cut to `len` elements, and `whole` has no more than that.
                let values = T::load::<I>(unsafe { rows[row].get_unchecked(bytes.clone()) });
                for lane in 0..LANES {
                    lanes[lane] += values[lane] * weights[row];
                }
            }
            *sums = lanes;
            end_step();
        }
        for (row, weight) in rows.iter().zip(weights) {
            for (sum, bytes) in tail.iter_mut().zip(row[whole.len() * LANES * size..].chunks(size))
            {
                *sum += T::read(bytes).widen() * weight;
            }
        }
    }
    (other_rows, other_weights)
}

#[inline(always)]
fn widen<I: Isa, T: Lane>(bytes: &[u8], values: &mut [f64]) {
    let (whole, tail) = values.as_chunks_mut::<LANES>();
    let chunks = bytes.chunks_exact(LANES * size_of::<T>());
    for (value, bytes) in tail.iter_mut().zip(chunks.remainder().chunks(size_of::<T>())) {
        *value = T::read(bytes).widen();
    }
    for (values, bytes) in whole.iter_mut().zip(chunks) {
        I::prefetch(bytes.as_ptr().wrapping_add(4 * AHEAD));
        *values = T::load::<I>(bytes);
        end_step();
    }
}

#[inline(always)]
fn round<I: Isa, T: Lane>(values: &[f64], bytes: &mut [u8]) {
    let (whole, tail) = values.as_chunks::<LANES>();
    let mut chunks = bytes.chunks_exact_mut(LANES * size_of::<T>());
    for (values, bytes) in whole.iter().zip(&mut chunks) {
        T::store::<I>(values, bytes);
        end_step();
    }
    for (value, bytes) in tail.iter().zip(chunks.into_remainder().chunks_mut(size_of::<T>())) {
        bytes.copy_from_slice(bytemuck::bytes_of(&T::narrow(*value)));
    }
}

#[inline(always)]
fn optimise<I: Isa, T: Lane, M: Lane>(
    rule: Rule,
    mean: &[f64],
    old: [&[u8]; 3],
    new: [&mut [u8]; 3],
) {
    // One loop for each rule, so that none has a branch on it.
    match rule {
        Rule::Momentum { .. } => optimise_by::<I, T, M>(rule, mean, old, new),
        Rule::Nesterov { .. } => optimise_by::<I, T, M>(rule, mean, old, new),
        Rule::Adam { .. } => optimise_by::<I, T, M>(rule, mean, old, new),
        Rule::Yogi { .. } => optimise_by::<I, T, M>(rule, mean, old, new),
        Rule::Adagrad { .. } => optimise_by::<I, T, M>(rule, mean, old, new),
    }
}

#[inline(always)]
fn optimise_by<I: Isa, T: Lane, M: Lane>(
    rule: Rule,
    mean: &[f64],
    old: [&[u8]; 3],
    new: [&mut [u8]; 3],
) {
    let ([old_x, old_m, old_v], [new_x, new_m, new_v]) = (old, new);
    let (whole, tail) = mean.as_chunks::<LANES>();
    for (step, mean) in whole.iter().enumerate() {
        let (mut x, mut m, mut v) =
            (load::<I, T>(old_x, step), load::<I, M>(old_m, step), load::<I, M>(old_v, step));
        for lane in 0..LANES {
            rule.apply(mean[lane], &mut x[lane], &mut m[lane], &mut v[lane]);
        }
        store::<I, T>(&x, new_x, step);
        store::<I, M>(&m, new_m, step);
        store::<I, M>(&v, new_v, step);
        end_step();
    }
    for (index, mean) in (whole.len() * LANES..).zip(tail) {
        let (mut x, mut m, mut v) =
            (read::<T>(old_x, index), read::<M>(old_m, index), read::<M>(old_v, index));
        rule.apply(*mean, &mut x, &mut m, &mut v);
        write::<T>(x, new_x, index);
        write::<M>(m, new_m, index);
        write::<M>(v, new_v, index);
    }
}

/// The elements of `step`, or zeros if `bytes` has none.
#[inline(always)]
fn load<I: Isa, T: Lane>(bytes: &[u8], step: usize) -> [f64; LANES] {
    let len = LANES * size_of::<T>();
    let Some(bytes) = bytes.get(step * len..step * len + len) else { return [0.0; LANES] };
    I::prefetch(bytes.as_ptr().wrapping_add(2 * AHEAD));
    T::load::<I>(bytes)
}

#[inline(always)]
fn store<I: Isa, T: Lane>(values: &[f64; LANES], bytes: &mut [u8], step: usize) {
    let (len, next_block) = (LANES * size_of::<T>(), bytes.len());
    if let Some(bytes) = bytes.get_mut(step * len..step * len + len) {
        // The next block's memory arrives while this block's square roots are taken.
        I::prefetch(bytes.as_ptr().wrapping_add(next_block));
        T::store::<I>(values, bytes);
    }
}

#[inline(always)]
fn read<T: Lane>(bytes: &[u8], index: usize) -> f64 {
    bytes.chunks_exact(size_of::<T>()).nth(index).map_or(0.0, |bytes| T::read(bytes).widen())
}

#[inline(always)]
fn write<T: Lane>(value: f64, bytes: &mut [u8], index: usize) {
    if let Some(bytes) = bytes.chunks_exact_mut(size_of::<T>()).nth(index) {
        bytes.copy_from_slice(bytemuck::bytes_of(&T::narrow(value)));
    }
}

#[inline(always)]
fn keys<T: Lane>(row: &mut TileRow) -> &mut [T::Key] {
    &mut bytemuck::cast_slice_mut(&mut row.0)[..TILE / size_of::<T>()]
}

#[inline(always)]
fn flip<T: Lane>(rows: &mut [TileRow]) {
    for row in rows {
        for key in keys::<T>(row) {
            *key = T::flip(*key);
        }
    }
}

#[inline(always)]
fn sort<T: Lane>(network: &Network, tile: &mut [TileRow]) {
    flip::<T>(tile);
    if let Some(pairs) = &network.pairs {
        for &(low, high) in pairs {
            let (below, above) = tile.split_at_mut(usize::from(high));
            exchange(keys::<T>(&mut below[usize::from(low)]), keys::<T>(&mut above[0]));
        }
    } else {
        let mut column = vec![T::Key::zeroed(); tile.len()];
        for lane in 0..TILE / size_of::<T>() {
            column.iter_mut().zip(&mut *tile).for_each(|(key, row)| *key = keys::<T>(row)[lane]);
            column.sort_unstable();
            column.iter().zip(&mut *tile).for_each(|(key, row)| keys::<T>(row)[lane] = *key);
        }
    }
    flip::<T>(&mut tile[network.wanted.clone()]);
}

#[inline(always)]
fn exchange<K: Ord + Copy>(lows: &mut [K], highs: &mut [K]) {
    for (low, high) in lows.iter_mut().zip(highs) {
        (*low, *high) = ((*low).min(*high), (*low).max(*high));
    }
}

/// Four rows at a time, since each addition to a row's sums has to wait for the one before it.
#[inline(always)]
fn squares_from<I: Isa, T: Lane>(centre: &[u8], rows: &[&[u8]], squares: &mut [f64]) {
    let (groups, other_rows) = rows.as_chunks::<4>();
    let (group_squares, other_squares) = squares[..rows.len()].as_chunks_mut::<4>();
    for (rows, squares) in groups.iter().zip(group_squares) {
        *squares = match T::DTYPE {
            DType::F32 => squares_in_f32::<I, 4>(centre, rows),
            _ => squares_in_f64::<I, T, 4, false>(centre, rows),
        };
    }
    for (row, square) in other_rows.iter().zip(other_squares) {
        [*square] = match T::DTYPE {
            DType::F32 => squares_in_f32::<I, 1>(centre, &[row]),
            _ => squares_in_f64::<I, T, 1, false>(centre, &[row]),
        };
    }
    // An infinity in either row always shows in the sum, so the loops above need not look for any.
    for (row, square) in rows.iter().zip(squares) {
        if !square.is_finite() {
            [*square] = squares_in_f64::<I, T, 1, true>(centre, &[row]);
        }
    }
}

#[inline(always)]
fn squares_in_f32<I: Isa, const N: usize>(centre: &[u8], rows: &[&[u8]; N]) -> [f64; N] {
    #[inline(always)]
    fn add(sums: &mut [f32; 16], ours: &[u8], theirs: &[u8]) {
        for ((sum, a), b) in sums.iter_mut().zip(ours.as_chunks().0).zip(theirs.as_chunks().0) {
            let gap = f32::from_le_bytes(*a) - f32::from_le_bytes(*b);
            *sum += gap * gap;
        }
    }
    let (steps, tail) = centre.as_chunks::<64>();
    let row_steps = rows.map(|row| &row.as_chunks::<64>().0[..steps.len()]);
    let mut sums = [[0.0; 16]; N];
    for (step, ours) in steps.iter().enumerate() {
        for row in 0..N {
            I::prefetch(row_steps[row][step].as_ptr().wrapping_add(AHEAD));
            add(&mut sums[row], ours, &row_steps[row][step]);
        }
    }
    // Hidden from the compiler, which would otherwise lay the lanes out to suit the last additions.
    let mut sums = std::hint::black_box(sums);
    std::array::from_fn(|row| {
        add(&mut sums[row], tail, &rows[row][64 * steps.len()..]);
        sums[row].iter().sum::<f32>().into()
    })
}

#[inline(always)]
fn squares_in_f64<I: Isa, T: Lane, const N: usize, const SKIP_INFINITIES: bool>(
    centre: &[u8],
    rows: &[&[u8]; N],
) -> [f64; N] {
    let kept = |x: f64| if SKIP_INFINITIES && x.is_infinite() { 0.0 } else { x };
    let (len, rows) = (LANES * size_of::<T>(), rows.map(|row| &row[..centre.len()]));
    let mut sums = [[0.0; 4]; N];
    for (step, ours) in centre.chunks_exact(len).enumerate() {
        let ours = T::load::<I>(ours);
        for row in 0..N {
            let theirs = T::load::<I>(&rows[row][step * len..][..len]);
            for lane in 0..LANES {
                let gap = kept(ours[lane]) - kept(theirs[lane]);
                sums[row][lane % 4] += gap * gap;
            }
        }
    }
    let mut sums = std::hint::black_box(sums);
    std::array::from_fn(|row| {
        for index in centre.len() / len * LANES..centre.len() / size_of::<T>() {
            let gap = kept(read::<T>(centre, index)) - kept(read::<T>(rows[row], index));
            sums[row][index % 4] += gap * gap;
        }
        let [p, q, r, s] = sums[row];
        (p + q) + (r + s)
    })
}

/// Four rows against two: eight sums stay in registers, and each load serves several of them.
#[inline(always)]
fn distances(strips: &[&[f64]], totals: &mut [f64]) {
    let last = strips.len() - 1;
    let steps = strips[0].len() / 4;
    let strip = |row: usize| &strips[row.min(last)].as_chunks::<4>().0[..steps];
    for a in (1..=last).step_by(4) {
        let xs = [strip(a), strip(a + 1), strip(a + 2), strip(a + 3)];
        for b in (0..last.min(a + 3)).step_by(2) {
            let ys = [strip(b), strip(b + 1)];
            let mut sums = [[[0.0; 4]; 2]; 4];
            for step in 0..steps {
                for (sums, x) in sums.iter_mut().zip(xs) {
                    for (sums, y) in sums.iter_mut().zip(ys) {
                        for lane in 0..4 {
                            let difference = x[step][lane] - y[step][lane];
                            sums[lane] += difference * difference;
                        }
                    }
                }
            }
            for (a, sums) in (a..=last).zip(std::hint::black_box(sums)) {
                for (b, [p, q, r, s]) in (b..a).zip(sums) {
                    totals[pair(a, b)] += (p + q) + (r + s);
                }
            }
        }
    }
}
