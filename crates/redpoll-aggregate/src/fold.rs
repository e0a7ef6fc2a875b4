//! Elementwise reductions that take their values one at a time, and round once at the end.

use std::fmt;
use std::str::FromStr;

use redpoll_sys::text;
use redpoll_tensor::DType;

use crate::integers::{integer, rounded_quotient};
use crate::threads::float_mode::Ieee;
use crate::{Error, kernel};

/// How values are reduced, element by element.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op {
    /// The sum. For bools, whether any is true.
    #[default]
    Sum,
    /// The product.
    Mul,
    /// The largest, or NaN if there is one.
    Max,
    /// The smallest, or NaN if there is one.
    Min,
    /// The mean. For integers it is rounded half to even.
    Mean,
}

const NAMES: [(&str, Op); 5] =
    [("sum", Op::Sum), ("mul", Op::Mul), ("max", Op::Max), ("min", Op::Min), ("mean", Op::Mean)];

impl FromStr for Op {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let found = NAMES.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        found.map(|(_, op)| *op).ok_or_else(|| {
            let (name, known) = (text::line(name), NAMES.map(|(name, _)| name).join(", "));
            Error::Invalid(format!("no reduction is called {name}; there are {known}"))
        })
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(NAMES[*self as usize].0)
    }
}

/// An integer result does not fit its dtype.
pub struct Overflow;

/// The running totals of some elements: `f64` for floats, and exact for integers.
pub struct Fold {
    op: Op,
    dtype: DType,
    floats: Vec<f64>,
    integers: Vec<i128>,
}

impl Default for Fold {
    fn default() -> Self {
        Self { op: Op::Sum, dtype: DType::F64, floats: Vec::new(), integers: Vec::new() }
    }
}

impl Fold {
    /// Starts anew, on `len` elements.
    pub fn start(&mut self, op: Op, dtype: DType, len: usize) {
        let (float, integer) = match op {
            Op::Sum | Op::Mean => (kernel::EMPTY_SUM, 0),
            Op::Mul => (1.0, 1),
            Op::Max => (f64::NEG_INFINITY, i128::MIN),
            Op::Min => (f64::INFINITY, i128::MAX),
        };
        (self.op, self.dtype) = (op, dtype);
        self.floats.clear();
        self.integers.clear();
        match dtype.is_float() {
            true => self.floats.resize(len, float),
            false => self.integers.resize(len, integer),
        }
    }

    /// Starts every total of floats at `value`.
    pub fn fill_float(&mut self, value: f64) {
        self.floats.fill(value);
    }

    /// Starts every total of integers at `value`.
    pub fn fill_integer(&mut self, value: i128) {
        self.integers.fill(value);
    }

    /// Folds the elements in `bytes` into the totals from index `first` on.
    pub fn add(&mut self, first: usize, bytes: &[u8]) {
        self.add_as(self.dtype, first, bytes);
    }

    /// As [`Fold::add`], for elements of `dtype`. It and the fold's own dtype must both be floats,
    /// or neither.
    pub(crate) fn add_as(&mut self, dtype: DType, first: usize, bytes: &[u8]) {
        let (op, _mode) = (self.op, Ieee::enter());
        let indexes = first..first + bytes.len() / dtype.size();
        if !dtype.is_float() {
            let values = bytes.chunks_exact(dtype.size()).map(|bytes| integer(dtype, bytes));
            // A total that saturates is past every dtype and stays there, until a factor is 0.
            return combine(&mut self.integers[indexes], values, |total, x| match op {
                Op::Sum | Op::Mean => total.saturating_add(x),
                Op::Mul => total.saturating_mul(x),
                Op::Max => total.max(x),
                Op::Min => total.min(x),
            });
        }
        let (backend, totals) = (kernel::fastest(), &mut self.floats[indexes]);
        if matches!(op, Op::Sum | Op::Mean) {
            return backend.accumulate(dtype, &[bytes], &[1.0], totals);
        }
        let mut wide = [0.0; 256];
        for (totals, bytes) in
            totals.chunks_mut(wide.len()).zip(bytes.chunks(wide.len() * dtype.size()))
        {
            backend.widen(dtype, bytes, &mut wide[..totals.len()]);
            let values = wide.iter().copied();
            match op {
                Op::Max => combine(totals, values, maximum),
                Op::Min => combine(totals, values, |total, x| -maximum(-total, -x)),
                _ => combine(totals, values, |total, x| total * x),
            }
        }
    }

    /// The totals of integers so far.
    pub fn integers(&self) -> &[i128] {
        &self.integers
    }

    /// Writes the result of `count` values.
    pub fn finish(&mut self, count: u64, out: &mut [u8]) -> Result<(), Overflow> {
        let (backend, dtype, _mode) = (kernel::fastest(), self.dtype, Ieee::enter());
        if dtype.is_float() {
            if self.op == Op::Mean {
                backend.divide(&mut self.floats, count as f64);
            }
            backend.round(dtype, &self.floats, out);
            return Ok(());
        }
        for (&total, bytes) in self.integers.iter().zip(out.chunks_exact_mut(dtype.size())) {
            let result = match self.op {
                Op::Mean => rounded_quotient(total, count.into()),
                _ if dtype == DType::Bool => (total > 0).into(),
                _ => total,
            };
            bytes.copy_from_slice(&result.to_le_bytes()[..dtype.size()]);
            if integer(dtype, bytes) != result {
                return Err(Overflow);
            }
        }
        Ok(())
    }
}

#[inline(always)]
fn combine<T: Copy>(totals: &mut [T], values: impl Iterator<Item = T>, step: impl Fn(T, T) -> T) {
    totals.iter_mut().zip(values).for_each(|(total, x)| *total = step(*total, x));
}

/// IEEE 754's `maximum`: a NaN wins, and +0 is above −0.
#[inline(always)]
fn maximum(total: f64, x: f64) -> f64 {
    let wins = (x > total) | x.is_nan() | ((x == total) & total.is_sign_negative());
    if wins { x } else { total }
}
