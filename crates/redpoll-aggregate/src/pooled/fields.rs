//! The arrays that pooled metrics are made of: checking, adding, writing and reading them.

use redpoll_sys::text;
use redpoll_tensor::{Element, Key, Tensor, Value};
use twofloat::TwoFloat;

use crate::{Error, Result};

/// The most bins or cells of one metric: 128 MiB of counts.
pub(super) const MAX_BINS: usize = 1 << 24;

/// A metric's parts, by name.
pub(super) type Fields = Vec<(&'static str, Value)>;

/// What each kind of pooled metric can do.
pub(super) trait Poolable: Sized {
    /// The one number that stands for the metric.
    fn headline(&self) -> f64;
    /// How the metric differs from `expected`, if the two can't be added.
    fn difference_from(&self, expected: &Self) -> Option<String>;
    /// Adds `other`, for which `difference_from` is `None`.
    fn add(&mut self, other: &Self);
    /// The fields that are sent and stored.
    fn fields(&self) -> Fields;
    /// Reads the dict of `fields`, which may come from anyone.
    fn from_fields(fields: &mut Value) -> Result<Self>;
    /// The results that users read, by name.
    fn summary(&self) -> Fields;
    /// Whether its sums are all finite.
    fn is_finite(&self) -> bool {
        true
    }
}

pub(super) fn invalid<T>(reason: impl Into<String>) -> Result<T> {
    Err(Error::Invalid(reason.into()))
}

pub(super) fn check_lengths(names: &str, first: usize, second: usize) -> Result<()> {
    match first == second {
        true => Ok(()),
        false => invalid(format!("{names} must be equally long, not {first} and {second}")),
    }
}

pub(super) fn check_edges(edges: &[f64], least: usize) -> Result<()> {
    if !(least..=MAX_BINS).contains(&edges.len()) {
        return invalid(format!("give from {least} to {MAX_BINS} edges, not {}", edges.len()));
    }
    match edges.iter().any(|edge| edge.is_nan()) || edges.windows(2).any(|two| two[0] >= two[1]) {
        true => invalid("edges must be numbers, each above the one before"),
        false => Ok(()),
    }
}

pub(super) fn edges_difference(edges: &[f64], expected: &[f64]) -> Option<String> {
    if edges.len() != expected.len() {
        return Some(format!("has {} edges, expected {}", edges.len(), expected.len()));
    }
    let (found, expected) = edges.iter().zip(expected).find(|(a, b)| a != b)?;
    Some(format!("has other edges: {found}, expected {expected}"))
}

pub(super) fn add_counts(counts: &mut [u64], more: &[u64]) {
    counts.iter_mut().zip(more).for_each(|(count, more)| *count = count.saturating_add(*more));
}

pub(super) fn add_sums(sums: &mut [TwoFloat], more: &[TwoFloat]) {
    sums.iter_mut().zip(more).for_each(|(sum, more)| *sum += more);
}

pub(super) fn total(counts: &[u64]) -> f64 {
    counts.iter().fold(0.0, |total, count| total + *count as f64)
}

/// An array of `values`, which fill `shape`.
pub(super) fn array<T: Element>(shape: &[usize], values: Vec<T>) -> Value {
    Tensor::new(shape, values).map_or(Value::None, Value::Tensor)
}

pub(super) fn floats(values: &[f64]) -> Value {
    array(&[values.len()], values.to_vec())
}

pub(super) fn signed(count: u64) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}

pub(super) fn counts(counts: &[u64]) -> Value {
    array(&[counts.len()], counts.iter().copied().map(signed).collect())
}

/// Each sum as its rounded value and the rest, along one more dimension.
pub(super) fn sums(shape: &[usize], sums: &[TwoFloat]) -> Value {
    array(&[shape, &[2]].concat(), sums.iter().flat_map(|sum| [sum.hi(), sum.lo()]).collect())
}

pub(super) fn labels<'a>(labels: impl IntoIterator<Item = &'a Key>) -> Value {
    let value = |label: &Key| match label {
        Key::Str(text) => text.as_str().into(),
        Key::Int(number) => Value::Int(*number),
    };
    Value::List(labels.into_iter().map(value).collect())
}

/// A label as messages show it.
pub(super) fn shown(label: &Key) -> String {
    match label {
        Key::Str(label) => format!("\"{}\"", text::line(label)),
        Key::Int(number) => number.to_string(),
    }
}

pub(super) fn take_floats(fields: &mut Value, name: &str) -> Result<Vec<f64>> {
    Ok(fields.take::<Tensor>(name)?.to_vec()?)
}

/// Takes an array of counts, and gives its length to `fits`.
pub(super) fn take_counts(
    fields: &mut Value,
    name: &str,
    fits: impl FnOnce(usize) -> bool,
) -> Result<Vec<u64>> {
    let counts = fields.take::<Tensor>(name)?.to_vec::<i64>()?.into_iter().map(u64::try_from);
    match counts.collect::<Result<Vec<_>, _>>() {
        Ok(counts) if fits(counts.len()) => Ok(counts),
        _ => invalid(format!("{name} has a wrong length, or a count below 0")),
    }
}

/// Takes what [`sums`] wrote, and gives the shape too.
pub(super) fn take_sums(fields: &mut Value, name: &str) -> Result<(Vec<usize>, Vec<TwoFloat>)> {
    let tensor = fields.take::<Tensor>(name)?;
    let Some((2, shape)) = tensor.spec().shape().split_last() else {
        return invalid(format!("{name} has a wrong shape"));
    };
    let parts = tensor.to_vec::<f64>()?;
    Ok((shape.to_vec(), parts.chunks(2).map(|two| TwoFloat::new_add(two[0], two[1])).collect()))
}
