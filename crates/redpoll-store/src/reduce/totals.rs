//! What a reduction is asked for, and its running totals, for small and large values alike.

use redpoll_aggregate::fold::{Fold, Op};
use redpoll_tensor::{Data, Value};

use super::numbers::{Number, Numbers};
use super::shape::{Leaves, ValueShape};
use crate::{Error, Misfit, Result};

pub(crate) struct Reduction<'a> {
    pub(crate) op: Op,
    /// The initial value, which counts as one more value. A bare number stands for an array full of
    /// it.
    pub(crate) initial: Option<&'a Value>,
    /// Turns a key of the space into the name that errors show.
    pub(crate) label: fn(&str) -> &str,
}

impl Reduction<'_> {
    pub(super) fn without_values(&self) -> Result<Value> {
        let nothing = || Error::Reduce("there are no values to reduce, and no initial one".into());
        Ok(self.initial.ok_or_else(nothing)?.clone().copied()?)
    }
}

/// A reduction's state, except for the totals of its arrays. The caller keeps those in `Fold`s, for
/// whole arrays or for a window at a time.
pub(super) struct Totals {
    op: Op,
    pub(super) shape: ValueShape,
    start: InitialValue,
    numbers: Numbers,
    count: u64,
}

enum InitialValue {
    Nothing,
    Number(Number),
    Arrays(Vec<Data>),
}

impl Totals {
    pub(super) fn new(reduction: &Reduction<'_>, first_key: &str, first: &Value) -> Result<Self> {
        let (op, bare) = (reduction.op, reduction.initial.and_then(Number::of));
        let whole = reduction.initial.filter(|_| bare.is_none());
        let (shape, leaves) = match whole {
            Some(initial) => ValueShape::of(None, initial)?,
            None => ValueShape::of(Some((reduction.label)(first_key)), first)?,
        };
        let mut numbers = Numbers::new(op, leaves.numbers.len());
        let start = if let Some(number) = bare {
            numbers.add(&vec![number; leaves.numbers.len()]);
            InitialValue::Number(number)
        } else if whole.is_some() {
            numbers.add(&leaves.numbers);
            InitialValue::Arrays(leaves.arrays)
        } else {
            InitialValue::Nothing
        };
        Ok(Self { op, shape, start, numbers, count: reduction.initial.is_some().into() })
    }

    /// Counts `value` and takes in its numbers. Its arrays, in the shape's order, are left to the caller.
    pub(super) fn add(
        &mut self,
        reduction: &Reduction<'_>,
        key: &str,
        value: &Value,
    ) -> Result<Vec<Data>> {
        let Leaves { numbers, arrays } = self.shape.pair((reduction.label)(key), value)?;
        self.numbers.add(&numbers);
        self.count += 1;
        Ok(arrays)
    }

    /// Has `fold` start on some `elements` of an array, from the initial value if there is one.
    pub(super) fn start(
        &self,
        fold: &mut Fold,
        array: usize,
        elements: std::ops::Range<usize>,
    ) -> Result<()> {
        let dtype = self.shape.spec(array).dtype();
        let is_linear = matches!(self.op, Op::Sum | Op::Mean)
            && !matches!(self.start, InitialValue::Number(number) if number.float() != 0.0);
        if self.shape.spec(array).is_complex() && !is_linear {
            return Err(Error::Reduce(format!(
                "{} is complex, so it has only a sum and a mean, and no bare initial number but 0",
                self.shape.path(array)
            )));
        }
        fold.start(self.op, dtype, elements.len());
        match &self.start {
            InitialValue::Nothing => {}
            InitialValue::Number(number) if dtype.is_float() => fold.fill_float(number.float()),
            InitialValue::Number(number) => {
                fold.fill_integer(number.integer().ok_or_else(|| {
                    let cause = format!("{} has dtype {dtype}", self.shape.path(array));
                    Misfit {
                        key: "initial".into(),
                        headline: "initial is not a whole number".into(),
                        cause,
                    }
                })?)
            }
            InitialValue::Arrays(arrays) => {
                let bytes = elements.start * dtype.size()..elements.end * dtype.size();
                fold.add(0, arrays[array].view(bytes, &mut Vec::new())?);
            }
        }
        Ok(())
    }

    pub(super) fn finish(&self, fold: &mut Fold, array: usize, out: &mut [u8]) -> Result<()> {
        fold.finish(self.count, out).map_err(|_| {
            let (op, path, dtype) =
                (self.op, self.shape.path(array), self.shape.spec(array).dtype());
            Error::Reduce(format!("the {op} of {path} overflows {dtype}"))
        })
    }

    pub(super) fn into_value(self, arrays: Vec<Data>) -> Result<Value> {
        let overflow = || Error::Reduce(format!("the {} of an int overflows int64", self.op));
        Ok(self.shape.filled(self.numbers.finish(self.count).ok_or_else(overflow)?, arrays))
    }
}
