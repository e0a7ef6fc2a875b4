//! `Confusion`: a classifier's confusion matrix, and the scores that it gives.

use redpoll_tensor::{Key, Value};

use super::counts::{distinct, take_labels};
use super::fields::{self, Fields, Poolable, invalid};
use crate::Result;

/// How often each true class was given each predicted one. Its headline is the accuracy.
#[derive(Clone, Debug, PartialEq)]
pub struct Confusion {
    classes: Vec<Key>,
    matrix: Vec<u64>,
}

impl Confusion {
    /// The most classes.
    pub const MAX_CLASSES: usize = fields::MAX_BINS.isqrt();

    /// Fails if a label is not among the `classes`.
    pub fn new(actual: &[Key], predicted: &[Key], classes: &[Key]) -> Result<Self> {
        fields::check_lengths("true and predicted", actual.len(), predicted.len())?;
        let (count, most) = (classes.len(), Self::MAX_CLASSES);
        if !(1..=most).contains(&count) {
            return invalid(format!("give from 1 to {most} classes, not {count}"));
        }
        let indices = distinct("classes", classes, |index| index)?;
        let index = |label: &Key| match indices.get(label) {
            Some(index) => Ok(*index),
            None => invalid(format!("{} is not in the classes", fields::shown(label))),
        };
        let mut matrix = vec![0; count * count];
        for (actual, predicted) in actual.iter().zip(predicted) {
            matrix[index(actual)? * count + index(predicted)?] += 1;
        }
        Ok(Self { classes: classes.to_vec(), matrix })
    }

    /// The counts: a row for each true class, and in it a column for each predicted one.
    pub fn matrix(&self) -> &[u64] {
        &self.matrix
    }

    /// The share of all predictions that are right; NaN if there are none.
    pub fn accuracy(&self) -> f64 {
        let right: Vec<_> = self.matrix.iter().copied().step_by(self.classes.len() + 1).collect();
        fields::total(&right) / fields::total(&self.matrix)
    }

    /// For each class, the share of its predictions that are right; 0 if there are none.
    pub fn precision(&self) -> Vec<f64> {
        self.right_of(|_, predicted| predicted)
    }

    /// For each class, the share of its samples that are found; 0 if there are none.
    pub fn recall(&self) -> Vec<f64> {
        self.right_of(|actual, _| actual)
    }

    /// For each class, the harmonic mean of its precision and its recall.
    pub fn f1(&self) -> Vec<f64> {
        self.right_of(|actual, predicted| (actual + predicted) / 2.0)
    }

    /// Each class's right predictions, divided by what `divisor` makes of its row's and column's totals.
    fn right_of(&self, divisor: fn(f64, f64) -> f64) -> Vec<f64> {
        let count = self.classes.len();
        let share = |class: usize| {
            let column: Vec<_> = self.matrix[class..].iter().copied().step_by(count).collect();
            let row = &self.matrix[class * count..][..count];
            match divisor(fields::total(row), fields::total(&column)) {
                0.0 => 0.0,
                total => row[class] as f64 / total,
            }
        };
        (0..count).map(share).collect()
    }

    fn square(&self) -> Value {
        let counts = self.matrix.iter().copied().map(fields::signed).collect();
        fields::array(&[self.classes.len(); 2], counts)
    }
}

impl Poolable for Confusion {
    fn headline(&self) -> f64 {
        self.accuracy()
    }

    fn difference_from(&self, expected: &Self) -> Option<String> {
        let (count, wanted) = (self.classes.len(), expected.classes.len());
        if count != wanted {
            return Some(format!("has {count} classes, expected {wanted}"));
        }
        let (found, wanted) = self.classes.iter().zip(&expected.classes).find(|(a, b)| a != b)?;
        Some(format!("has the class {}, expected {}", fields::shown(found), fields::shown(wanted)))
    }

    fn add(&mut self, other: &Self) {
        fields::add_counts(&mut self.matrix, &other.matrix);
    }

    fn fields(&self) -> Fields {
        vec![("classes", fields::labels(&self.classes)), ("matrix", self.square())]
    }

    fn from_fields(fields: &mut Value) -> Result<Self> {
        let classes = take_labels(fields, "classes")?;
        let is_square = |len| len > 0 && Some(len) == classes.len().checked_pow(2);
        Ok(Self { matrix: fields::take_counts(fields, "matrix", is_square)?, classes })
    }

    fn summary(&self) -> Fields {
        vec![
            ("accuracy", self.accuracy().into()),
            ("classes", fields::labels(&self.classes)),
            ("precision", fields::floats(&self.precision())),
            ("recall", fields::floats(&self.recall())),
            ("f1", fields::floats(&self.f1())),
            ("matrix", self.square()),
        ]
    }
}
