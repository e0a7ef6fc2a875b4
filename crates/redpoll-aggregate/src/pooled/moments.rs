//! `Moments`: the count, the mean and the standard deviation of each column.
//!
//! The variance is a difference of two large sums. So that large values such as timestamps keep their
//! spread, the sums have twice the digits of an `f64`.

use redpoll_sys::text;
use redpoll_tensor::{Tensor, Value};
use twofloat::TwoFloat;

use super::fields::{self, Fields, Poolable, invalid};
use crate::Result;

/// The count, the mean and the standard deviation of each column. NaN counts as missing. Its headline
/// is the mean of all values.
#[derive(Clone, Debug, PartialEq)]
pub struct Moments {
    /// Empty for one list of values, and otherwise the count of columns.
    shape: Vec<usize>,
    columns: Option<Vec<String>>,
    count: Vec<u64>,
    missing: Vec<u64>,
    sums: Vec<TwoFloat>,
    squares: Vec<TwoFloat>,
}

impl Moments {
    /// The moments of one list of values.
    pub fn new(values: &[f64]) -> Self {
        Self::of_rows(Vec::new(), values)
    }

    /// The moments of a vector, or of each column of a matrix. Tables whose `columns` have other
    /// names, or another order, are never pooled.
    pub fn of_table(table: &Tensor, columns: Option<Vec<String>>) -> Result<Self> {
        let shape = match table.spec().shape() {
            [] | [_] => Vec::new(),
            [_, width @ 1..=fields::MAX_BINS] => vec![*width],
            other => return invalid(format!("values must be a list or a table, not {other:?}")),
        };
        Self { columns, ..Self::of_rows(shape, &table.to_f64()?) }.with_checked_columns()
    }

    fn of_rows(shape: Vec<usize>, values: &[f64]) -> Self {
        let width = shape.iter().product();
        let (mut count, mut missing) = (vec![0; width], vec![0; width]);
        let mut sums = vec![TwoFloat::from(0.0); width];
        let mut squares = sums.clone();
        for (&x, column) in values.iter().zip((0..width).cycle()) {
            if x.is_nan() {
                missing[column] += 1;
            } else {
                count[column] += 1;
                sums[column] += x;
                squares[column] += TwoFloat::new_mul(x, x);
            }
        }
        Self { shape, columns: None, count, missing, sums, squares }
    }

    fn with_checked_columns(self) -> Result<Self> {
        match &self.columns {
            Some(names) if names.len() != self.count.len() => {
                invalid(format!("{} names don't fit {} columns", names.len(), self.count.len()))
            }
            _ => Ok(self),
        }
    }

    /// How many values each column has, without the missing ones.
    pub fn count(&self) -> &[u64] {
        &self.count
    }

    /// How many values of each column are NaN.
    pub fn missing(&self) -> &[u64] {
        &self.missing
    }

    /// Each column's mean; NaN if it has no values.
    pub fn mean(&self) -> Vec<f64> {
        self.sums.iter().zip(&self.count).map(|(sum, count)| (sum / *count as f64).hi()).collect()
    }

    /// Each column's standard deviation, with the divisor n − 1; NaN if it has under two values.
    pub fn std(&self) -> Vec<f64> {
        let deviation = |column: usize| {
            let (sum, count) = (self.sums[column], self.count[column] as f64);
            let spread = (self.squares[column] - sum * (sum / count)).hi();
            // Rounding may leave the spread of equal values a little below zero.
            let spread = if spread < 0.0 { 0.0 } else { spread };
            if count < 2.0 { f64::NAN } else { (spread / (count - 1.0)).sqrt() }
        };
        (0..self.count.len()).map(deviation).collect()
    }

    fn names(&self) -> Value {
        let list = |names: &Vec<String>| names.iter().map(|name| name.as_str().into()).collect();
        self.columns.as_ref().map(list).map(Value::List).into()
    }
}

impl Poolable for Moments {
    fn headline(&self) -> f64 {
        let sum = self.sums.iter().fold(TwoFloat::from(0.0), |total, sum| total + sum);
        (sum / fields::total(&self.count)).hi()
    }

    fn difference_from(&self, expected: &Self) -> Option<String> {
        let form = |it: &Self| match (it.shape.first(), &it.columns) {
            (None, _) => "one list of values".into(),
            (Some(width), None) => format!("{width} columns without names"),
            (Some(width), Some(_)) => format!("{width} columns"),
        };
        if form(self) != form(expected) {
            return Some(format!("has {}, expected {}", form(self), form(expected)));
        }
        let mut names = self.columns.iter().flatten().zip(expected.columns.iter().flatten());
        let (found, expected) = names.find(|(found, expected)| found != expected)?;
        Some(format!("has the column {}, expected {}", text::line(found), text::line(expected)))
    }

    fn add(&mut self, other: &Self) {
        fields::add_counts(&mut self.count, &other.count);
        fields::add_counts(&mut self.missing, &other.missing);
        fields::add_sums(&mut self.sums, &other.sums);
        fields::add_sums(&mut self.squares, &other.squares);
    }

    fn fields(&self) -> Fields {
        vec![
            ("columns", self.names()),
            ("count", fields::counts(&self.count)),
            ("missing", fields::counts(&self.missing)),
            ("sums", fields::sums(&self.shape, &self.sums)),
            ("squares", fields::sums(&self.shape, &self.squares)),
        ]
    }

    fn from_fields(fields: &mut Value) -> Result<Self> {
        let (shape, sums) = fields::take_sums(fields, "sums")?;
        let (other_shape, squares) = fields::take_sums(fields, "squares")?;
        if shape != other_shape || shape.len() > 1 {
            return invalid("sums or squares has a wrong shape");
        }
        let count = fields::take_counts(fields, "count", |len| len == sums.len())?;
        let missing = fields::take_counts(fields, "missing", |len| len == sums.len())?;
        let columns = fields.take("columns")?;
        Self { shape, columns, count, missing, sums, squares }.with_checked_columns()
    }

    fn summary(&self) -> Fields {
        let is_table = !self.shape.is_empty();
        let floats = |x: Vec<f64>| if is_table { fields::floats(&x) } else { x[0].into() };
        let counts =
            |n: &[u64]| if is_table { fields::counts(n) } else { fields::signed(n[0]).into() };
        vec![
            ("columns", self.names()),
            ("count", counts(&self.count)),
            ("missing", counts(&self.missing)),
            ("mean", floats(self.mean())),
            ("std", floats(self.std())),
        ]
    }

    fn is_finite(&self) -> bool {
        self.sums.iter().chain(&self.squares).all(|sum| sum.hi().is_finite())
    }
}
