//! The kernels as plainly as they can be written: the reference that tests compare the vector code
//! with.

use half::{bf16, f16};
use redpoll_tensor::{DType, Element, float8, with_element};

use super::{Backend, Ends, Network, Rule, TILE, TileRow, moment_dtype, pair};

pub(super) struct Scalar;

fn value(dtype: DType, bytes: &[u8], index: usize) -> f64 {
    with_element!(dtype, T => T::read(&bytes[index * dtype.size()..][..dtype.size()]).widen())
}

/// The nearest number with `precision` bits after the point and an exponent of at least `least`.
fn nearest(value: f64, precision: i32, least: i32) -> f64 {
    let exponent = ((value.to_bits() >> 52) & 0x7ff) as i32 - 1023;
    let unit = 2_f64.powi(exponent.clamp(least, 1023) - precision);
    (value / unit).round_ties_even() * unit
}

impl Backend for Scalar {
    fn all_finite(&self, dtype: DType, bytes: &[u8]) -> bool {
        (0..bytes.len() / dtype.size()).all(|index| value(dtype, bytes, index).is_finite())
    }

    fn accumulate(&self, dtype: DType, rows: &[&[u8]], weights: &[f64], sums: &mut [f64]) {
        for (index, sum) in sums.iter_mut().enumerate() {
            for (row, weight) in rows.iter().zip(weights) {
                *sum += value(dtype, row, index) * weight;
            }
        }
    }

    fn add_rows(
        &self,
        dtype: DType,
        rows: &[&[u8]],
        weights: &[f64],
        sums: &mut [f64],
        ends: Ends<'_>,
    ) {
        ends.add_in_steps(self, dtype, rows, weights, sums);
    }

    fn divide(&self, values: &mut [f64], divisor: f64) {
        values.iter_mut().for_each(|value| *value /= divisor);
    }

    fn widen(&self, dtype: DType, bytes: &[u8], values: &mut [f64]) {
        values.iter_mut().enumerate().for_each(|(index, x)| *x = value(dtype, bytes, index));
    }

    fn round(&self, dtype: DType, values: &[f64], bytes: &mut [u8]) {
        for (&x, bytes) in values.iter().zip(bytes.chunks_mut(dtype.size())) {
            match dtype {
                DType::F64 => bytes.copy_from_slice(&x.to_le_bytes()),
                DType::F32 => bytes.copy_from_slice(&(x as f32).to_le_bytes()),
                DType::F16 => {
                    bytes.copy_from_slice(&f16::from_f64(nearest(x, 10, -14)).to_le_bytes())
                }
                DType::BF16 => {
                    bytes
                        .copy_from_slice(&bf16::from_f32(nearest(x, 7, -126) as f32).to_le_bytes());
                }
                _ if dtype.is_float8() => bytes[0] = float8::nearest(dtype, x),
                _ => bytes
                    .copy_from_slice(&(x.round_ties_even() as i128).to_le_bytes()[..dtype.size()]),
            }
        }
    }

    fn optimise(
        &self,
        rule: Rule,
        dtype: DType,
        mean: &[f64],
        old: [&[u8]; 3],
        new: [&mut [u8]; 3],
    ) {
        let dtypes = [dtype, moment_dtype(dtype), moment_dtype(dtype)];
        for (index, mean) in mean.iter().enumerate() {
            let read =
                |k: usize| if old[k].is_empty() { 0.0 } else { value(dtypes[k], old[k], index) };
            let [mut x, mut m, mut v] = [0, 1, 2].map(read);
            rule.apply(*mean, &mut x, &mut m, &mut v);
            for (k, value) in [x, m, v].into_iter().enumerate() {
                if !new[k].is_empty() {
                    self.round(dtypes[k], &[value], &mut new[k][index * dtypes[k].size()..]);
                }
            }
        }
    }

    fn sort(&self, dtype: DType, _: &Network, tile: &mut [TileRow]) {
        let size = dtype.size();
        // Wide integers that are one f64 differ in their low bytes.
        let low = |bytes: &[u8]| bytes.iter().rev().copied().collect::<Vec<_>>();
        for at in (0..TILE).step_by(size) {
            let mut column: Vec<_> = tile.iter().map(|row| row.0[at..][..size].to_vec()).collect();
            column.sort_by(|a, b| {
                value(dtype, a, 0).total_cmp(&value(dtype, b, 0)).then_with(|| low(a).cmp(&low(b)))
            });
            for (row, bytes) in tile.iter_mut().zip(column) {
                row.0[at..][..size].copy_from_slice(&bytes);
            }
        }
    }

    fn distances(&self, strips: &[&[f64]], totals: &mut [f64]) {
        for a in 0..strips.len() {
            for b in 0..a {
                let mut sums = [0.0; 4];
                for (index, (x, y)) in strips[a].iter().zip(strips[b]).enumerate() {
                    sums[index % 4] += (x - y) * (x - y);
                }
                totals[pair(a, b)] += (sums[0] + sums[1]) + (sums[2] + sums[3]);
            }
        }
    }

    fn squares_from(&self, dtype: DType, centre: &[u8], rows: &[&[u8]], squares: &mut [f64]) {
        for (row, square) in rows.iter().zip(squares) {
            let (mut narrow, mut wide) = ([0.0_f32; 16], [0.0; 4]);
            for index in 0..centre.len() / dtype.size() {
                let pair = [centre, row].map(|bytes| value(dtype, bytes, index));
                let gap = pair[0] as f32 - pair[1] as f32;
                narrow[index % 16] += gap * gap;
                let [x, y] = pair.map(|x| if x.is_infinite() { 0.0 } else { x });
                wide[index % 4] += (x - y) * (x - y);
            }
            *square = match narrow.iter().sum::<f32>() {
                sum if dtype == DType::F32 && sum.is_finite() => sum.into(),
                _ => (wide[0] + wide[1]) + (wide[2] + wide[3]),
            };
        }
    }
}
