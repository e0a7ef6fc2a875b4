//! Kernels written over fixed lanes, and compiled once for each instruction set.

use bytemuck::Zeroable;
use redpoll_tensor::{DType, with_element};

use super::lanes::{Isa, LANES, Lane};
use super::{Backend, Network, Rule, TILE, TileRow, pair};

/// Implements [`Backend`] with the kernels below, compiled for `$features`.
macro_rules! backend {
    ($isa:ident $(, $features:literal)?) => {
        backend!(@methods $isa, [$(#[target_feature(enable = $features)])?]);
    };
    (@methods $isa:ident, $attribute:tt) => {
        impl Backend for $isa {
            backend!(@one $attribute all_finite(dtype: DType, bytes: &[u8]) -> bool {
                with_element!(dtype, T => all_finite::<T>(bytes))
            });
            backend!(@one $attribute accumulate(dtype: DType, rows: &[&[u8]], weights: &[f64], sums: &mut [f64]) -> () {
                with_element!(dtype, T => accumulate::<$isa, T>(rows, weights, sums))
            });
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
            backend!(@one $attribute optimise(rule: Rule, mean: &[f64], x: &mut [f64], m: &mut [f64], v: &mut [f64]) -> () {
                optimise(rule, mean, x, m, v)
            });
            backend!(@one $attribute sort(dtype: DType, network: &Network, tile: &mut [TileRow]) -> () {
                with_element!(dtype, T => sort::<T>(network, tile))
            });
            backend!(@one $attribute distances(strips: &[&[f64]], totals: &mut [f64]) -> () {
                distances(strips, totals)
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

#[cfg(target_arch = "x86_64")]
pub(super) use avx2::Avx2;

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

    use bytemuck::cast;

    use super::*;

    pub(in crate::kernel) struct Avx2(());

    impl Avx2 {
        pub(in crate::kernel) fn detect() -> Option<&'static Self> {
            let able = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c");
            able.then_some(&Self(()))
        }
    }

    impl Isa for Avx2 {
        #[inline(always)]
        fn from_f16(halves: [u16; LANES]) -> [f32; LANES] {
            // SAFETY: only this back end's kernels get here, and it has F16C.
            cast(unsafe { _mm256_cvtph_ps(cast(halves)) })
        }

        #[inline(always)]
        fn to_f16(values: [f32; LANES]) -> [u16; LANES] {
            // SAFETY: only this back end's kernels get here, and it has F16C.
            cast(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(values)) })
        }
    }

    backend!(Avx2, "avx2,f16c");
}

#[inline(always)]
fn all_finite<T: Lane>(bytes: &[u8]) -> bool {
    let mut finite = true;
    for element in bytes.chunks_exact(size_of::<T>()) {
        finite &= T::is_finite(bytemuck::pod_read_unaligned(element));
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
                // SAFETY: each row was cut to `len` elements, and `whole` has no more than that.
                let values = T::load::<I>(unsafe { rows[row].get_unchecked(bytes.clone()) });
                for lane in 0..LANES {
                    lanes[lane] += values[lane] * weights[row];
                }
            }
            *sums = lanes;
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
        *values = T::load::<I>(bytes);
    }
}

#[inline(always)]
fn round<I: Isa, T: Lane>(values: &[f64], bytes: &mut [u8]) {
    let (whole, tail) = values.as_chunks::<LANES>();
    let mut chunks = bytes.chunks_exact_mut(LANES * size_of::<T>());
    for (values, bytes) in whole.iter().zip(&mut chunks) {
        T::store::<I>(values, bytes);
    }
    for (value, bytes) in tail.iter().zip(chunks.into_remainder().chunks_mut(size_of::<T>())) {
        bytes.copy_from_slice(bytemuck::bytes_of(&T::narrow(*value)));
    }
}

#[inline(always)]
fn optimise(rule: Rule, mean: &[f64], x: &mut [f64], m: &mut [f64], v: &mut [f64]) {
    // One loop for each rule, so that none has a branch in it.
    macro_rules! loops {
        ($($variant:ident),*) => {
            match rule {$(
                Rule::$variant { .. } => {
                    for (((mean, x), m), v) in mean.iter().zip(x).zip(m).zip(v) {
                        rule.apply(*mean, x, m, v);
                    }
                }
            )*}
        };
    }
    loops!(Momentum, Adam, Yogi, Adagrad);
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
