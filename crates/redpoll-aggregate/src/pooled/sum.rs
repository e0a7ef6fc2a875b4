//! `Sum`: a number or an array that is added up, with no weights.

use redpoll_tensor::{Tensor, Value};
use twofloat::TwoFloat;

use super::fields::{self, Fields, Poolable, invalid};
use crate::Result;

/// A number or an array that is added up over all clients, in about 32 digits. Its headline is the
/// sum of all its elements.
#[derive(Clone, Debug, PartialEq)]
pub struct Sum {
    shape: Vec<usize>,
    sums: Vec<TwoFloat>,
}

impl Sum {
    /// The sum of one number.
    pub fn new(number: f64) -> Self {
        Self { shape: Vec::new(), sums: vec![number.into()] }
    }

    /// The sum of one array, which is added element by element.
    pub fn of_tensor(tensor: &Tensor) -> Result<Self> {
        const MAX_DIMENSIONS: usize = 32;
        let shape = tensor.spec().shape().to_vec();
        if shape.len() > MAX_DIMENSIONS {
            return invalid(format!("a Sum has at most {MAX_DIMENSIONS} dimensions"));
        }
        Ok(Self { shape, sums: tensor.to_f64()?.into_iter().map(Into::into).collect() })
    }

    /// The elements, row by row.
    pub fn value(&self) -> Vec<f64> {
        self.sums.iter().map(TwoFloat::hi).collect()
    }
}

impl Poolable for Sum {
    fn headline(&self) -> f64 {
        self.sums.iter().fold(TwoFloat::from(0.0), |total, sum| total + sum).hi()
    }

    fn difference_from(&self, expected: &Self) -> Option<String> {
        (self.shape != expected.shape)
            .then(|| format!("has shape {:?}, expected {:?}", self.shape, expected.shape))
    }

    fn add(&mut self, other: &Self) {
        fields::add_sums(&mut self.sums, &other.sums);
    }

    fn fields(&self) -> Fields {
        vec![("sums", fields::sums(&self.shape, &self.sums))]
    }

    fn from_fields(fields: &mut Value) -> Result<Self> {
        fields::take_sums(fields, "sums").map(|(shape, sums)| Self { shape, sums })
    }

    fn summary(&self) -> Fields {
        match self.shape.is_empty() {
            true => vec![("value", self.headline().into())],
            false => vec![("value", fields::array(&self.shape, self.value()))],
        }
    }

    fn is_finite(&self) -> bool {
        self.sums.iter().all(|sum| sum.hi().is_finite())
    }
}
