//! Reduces stored values in their given order, in memory that follows one value's size.
//!
//! Small values are read whole, many at a time. Large ones are read side by side, a chunk of each.

mod large;
mod numbers;
mod shape;

use redpoll_aggregate::fold::{Fold, Op};
use redpoll_tensor::{Data, Value};

use crate::{Entry, Error, Misfit, Result, Space};
use numbers::{Number, Numbers};
pub(crate) use shape::arranged_like;
use shape::{Leaves, Shape};

/// Up to this size, a value's totals take no more than 16 MiB.
const SMALL: usize = 1 << 20;

pub(crate) struct Reduction<'a> {
    pub(crate) op: Op,
    /// It counts as one more value. A bare number stands for an array full of it.
    pub(crate) initial: Option<&'a Value>,
    /// The key that errors give for a key of the space.
    pub(crate) label: fn(&str) -> &str,
}

impl Reduction<'_> {
    /// The result, and the entries that went into it: those of `entries` that are still there.
    pub(crate) fn run(&self, space: &Space, entries: &[Entry]) -> Result<(Value, Vec<Entry>)> {
        if entries.first().is_some_and(|first| first.size > SMALL) {
            let keys: Vec<_> = entries.iter().map(|entry| entry.key.as_str()).collect();
            return space.read(&keys, |reader| {
                Ok((large::reduce(self, reader)?, reader.entries().to_vec()))
            });
        }
        let (mut totals, mut folds, mut used) = (None::<Totals>, Vec::new(), Vec::new());
        space.for_each(entries, |entry, value| {
            let totals = match &mut totals {
                Some(totals) => totals,
                None => {
                    let totals = totals.insert(Totals::new(self, &entry.key, &value)?);
                    for (array, spec) in totals.shape.specs().enumerate() {
                        folds.push(Fold::default());
                        totals.start(&mut folds[array], array, 0..spec.elements())?;
                    }
                    totals
                }
            };
            for (fold, data) in folds.iter_mut().zip(totals.add(self, &entry.key, &value)?) {
                fold.add(0, data.view(0..data.len(), &mut Vec::new())?);
            }
            used.push(entry);
            Ok(())
        })?;
        let Some(totals) = totals else { return Ok((self.of_nothing()?, used)) };
        let arrays =
            totals.shape.specs().zip(&mut folds).enumerate().map(|(array, (spec, fold))| {
                let mut bytes = vec![0; spec.bytes()];
                totals.finish(fold, array, &mut bytes).map(|()| bytes.into())
            });
        let arrays = arrays.collect::<Result<_>>()?;
        Ok((totals.into_value(arrays)?, used))
    }

    fn of_nothing(&self) -> Result<Value> {
        let nothing = || Error::Reduce("there are no values to reduce, and no initial one".into());
        Ok(self.initial.ok_or_else(nothing)?.clone().copied()?)
    }
}

/// All of a reduction but the totals of its arrays, which the caller keeps for as much as it likes.
struct Totals {
    op: Op,
    shape: Shape,
    start: Start,
    numbers: Numbers,
    count: u64,
}

enum Start {
    Nothing,
    Number(Number),
    Arrays(Vec<Data>),
}

impl Totals {
    fn new(reduction: &Reduction<'_>, first_key: &str, first: &Value) -> Result<Self> {
        let (op, bare) = (reduction.op, reduction.initial.and_then(Number::of));
        let whole = reduction.initial.filter(|_| bare.is_none());
        let (shape, leaves) = match whole {
            Some(initial) => Shape::of(None, initial)?,
            None => Shape::of(Some((reduction.label)(first_key)), first)?,
        };
        let mut numbers = Numbers::new(op, leaves.numbers.len());
        let start = if let Some(number) = bare {
            numbers.add(&vec![number; leaves.numbers.len()]);
            Start::Number(number)
        } else if whole.is_some() {
            numbers.add(&leaves.numbers);
            Start::Arrays(leaves.arrays)
        } else {
            Start::Nothing
        };
        Ok(Self { op, shape, start, numbers, count: reduction.initial.is_some().into() })
    }

    /// Counts `value` and takes in its numbers. Its arrays, in the shape's order, are left to the caller.
    fn add(&mut self, reduction: &Reduction<'_>, key: &str, value: &Value) -> Result<Vec<Data>> {
        let Leaves { numbers, arrays } = self.shape.pair((reduction.label)(key), value)?;
        self.numbers.add(&numbers);
        self.count += 1;
        Ok(arrays)
    }

    /// Has `fold` start on some `elements` of an array, from the initial value if there is one.
    fn start(&self, fold: &mut Fold, array: usize, elements: std::ops::Range<usize>) -> Result<()> {
        let dtype = self.shape.spec(array).dtype();
        fold.start(self.op, dtype, elements.len());
        match &self.start {
            Start::Nothing => {}
            Start::Number(number) if dtype.is_float() => fold.fill_float(number.float()),
            Start::Number(number) => fold.fill_integer(number.integer().ok_or_else(|| {
                let cause = format!("{} has dtype {dtype}", self.shape.path(array));
                Misfit {
                    key: "initial".into(),
                    headline: "initial is not a whole number".into(),
                    cause,
                }
            })?),
            Start::Arrays(arrays) => {
                let bytes = elements.start * dtype.size()..elements.end * dtype.size();
                fold.add(0, arrays[array].view(bytes, &mut Vec::new())?);
            }
        }
        Ok(())
    }

    fn finish(&self, fold: &mut Fold, array: usize, out: &mut [u8]) -> Result<()> {
        fold.finish(self.count, out).map_err(|_| {
            let (op, path, dtype) =
                (self.op, self.shape.path(array), self.shape.spec(array).dtype());
            Error::Reduce(format!("the {op} of {path} overflows {dtype}"))
        })
    }

    fn into_value(self, arrays: Vec<Data>) -> Result<Value> {
        let overflow = || Error::Reduce(format!("the {} of an int overflows int64", self.op));
        Ok(self.shape.filled(self.numbers.finish(self.count).ok_or_else(overflow)?, arrays))
    }
}
