//! The totals of plain numbers. As in Python, one float among them makes the result a float.

use redpoll_aggregate::fold::{Fold, Op};
use redpoll_tensor::{DType, Element, Value};

#[derive(Clone, Copy)]
pub(super) enum Number {
    Int(i64),
    Float(f64),
}

impl Number {
    pub(super) fn of(value: &Value) -> Option<Self> {
        match *value {
            Value::Bool(value) => Some(Self::Int(value.into())),
            Value::Int(value) => Some(Self::Int(value)),
            Value::Float(value) => Some(Self::Float(value)),
            _ => None,
        }
    }

    pub(super) fn float(self) -> f64 {
        match self {
            Self::Int(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    /// An infinity becomes an integer beyond all dtypes, which serves as a start for max and min.
    pub(super) fn integer(self) -> Option<i128> {
        match self {
            Self::Int(value) => Some(value.into()),
            Self::Float(value) => (value == value.trunc()).then_some(value as i128),
        }
    }
}

/// Each number is totalled both as a float and as an integer, since a float may come last.
pub(super) struct Numbers {
    floats: Fold,
    integers: Fold,
    is_float: Vec<bool>,
}

impl Numbers {
    pub(super) fn new(op: Op, len: usize) -> Self {
        let (mut floats, mut integers) = <(Fold, Fold)>::default();
        floats.start(op, DType::F64, len);
        integers.start(op, DType::I64, len);
        Self { floats, integers, is_float: vec![op == Op::Mean; len] }
    }

    pub(super) fn add(&mut self, numbers: &[Number]) {
        for (index, number) in numbers.iter().enumerate() {
            self.floats.add(index, &number.float().to_le_bytes());
            match number {
                Number::Int(value) => self.integers.add(index, &value.to_le_bytes()),
                Number::Float(_) => self.is_float[index] = true,
            }
        }
    }

    /// `None` if an integer overflows.
    pub(super) fn finish(mut self, count: u64) -> Option<Vec<Value>> {
        let mut floats = vec![0; 8 * self.is_float.len()];
        self.floats.finish(count, &mut floats).ok()?;
        let slots = self.is_float.iter().zip(floats.chunks(8)).zip(self.integers.integers());
        let total = |((is_float, float), integer): ((&bool, &[u8]), &i128)| match is_float {
            true => Some(Value::Float(f64::read(float))),
            false => (*integer).try_into().ok().map(Value::Int),
        };
        slots.map(total).collect()
    }
}
