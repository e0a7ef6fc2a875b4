//! Adds values of one form: numbers, arrays and pooled metrics, in any dicts, lists and tuples.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use redpoll_tensor::{Home, Key, Tensor, Typed, Value};

use super::arrays::sum_arrays;
use super::majority::{Majority, Summand};
use crate::integers::integer;
use crate::pooled::Pooled;
use crate::{Error, Result, survey};

/// The result of [`sum_values`].
pub struct ValueSum {
    /// `None` if no value can be added.
    pub total: Option<Value>,
    /// The number of each value that is left out, and why, as in `["age"] has 11 edges, expected 12`.
    pub left_out: Vec<(usize, String)>,
}

/// Adds the `count` values that `read` gives, in their order. Values are read one at a time, and
/// their arrays stay where they are until the end. A value is left out if its form differs from the
/// commonest, if it has a NaN or an infinity, or if it is an outlier that makes the sum overflow.
pub fn sum_values(count: usize, read: impl Fn(usize) -> Result<Value>) -> Result<ValueSum> {
    let sum = |scans_arrays, outliers: &BTreeMap<usize, String>| {
        let mut majority = Majority::default();
        for number in 0..count {
            redpoll_sys::interrupt::check()?;
            let total = match outliers.get(&number) {
                Some(why) => Err(Error::Invalid(why.clone())),
                None => Total::of(read(number)?, scans_arrays),
            };
            match total {
                Err(Error::Invalid(why)) => majority.add(number, Err(why)),
                other => majority.add(number, Ok(other?)),
            }
        }
        let (total, left_out) = majority.finish();
        Ok(ValueSum { total: total.map(Total::finish).transpose()?, left_out })
    };
    // A bad element shows in the sum, so the arrays are read again only if there is one.
    let mut result = sum(false, &BTreeMap::new());
    if let Err(Error::Round(_)) = result {
        result = sum(true, &BTreeMap::new());
    }
    if let Err(Error::Round(what)) = &result {
        let sizes = (0..count).map(|number| largest_in(&read(number)?));
        let outliers = survey::outliers(&sizes.collect::<Result<Vec<_>>>()?).into_iter();
        let why = format!(" is far larger than the rest, and with it the sum{what}");
        result = sum(true, &outliers.map(|number| (number, why.clone())).collect());
    }
    result.map_err(|error| match error {
        Error::Round(what) => Error::Round(format!("the sum{what}")),
        other => other,
    })
}

/// The largest magnitude among the finite numbers in `value`.
fn largest_in(value: &Value) -> Result<f64> {
    let numbers = match value {
        Value::Tensor(tensor) => tensor.to_f64()?,
        Value::List(items) | Value::Tuple(items) => {
            items.iter().map(largest_in).collect::<Result<_>>()?
        }
        Value::Dict(entries) => entries.values().map(largest_in).collect::<Result<_>>()?,
        other => other.as_f64().into_iter().collect(),
    };
    Ok(numbers.into_iter().filter(|x| x.is_finite()).map(f64::abs).fold(0.0, f64::max))
}

/// One value, or the sum of several. A reason starts with the path to the item at fault, or a space.
enum Total {
    None,
    Int(i128),
    Float(f64),
    /// One or more arrays, which are added at the end.
    Arrays(Vec<Tensor>),
    Pooled(Box<Pooled>),
    List(Vec<Total>),
    /// The items and, for a named tuple, the key that names its class.
    Tuple(Vec<Total>, Option<Key>),
    Dict(IndexMap<Key, Total>),
}

fn step(key: Key) -> String {
    Key::path(&[key])
}

/// Puts `key` before the path in a reason.
fn within(key: impl Into<Key>) -> impl FnOnce(Error) -> Error {
    move |error| match error {
        Error::Invalid(why) => Error::Invalid(step(key.into()) + &why),
        Error::Round(why) => Error::Round(step(key.into()) + &why),
        other => other,
    }
}

fn each<A, B>(items: Vec<A>, convert: impl Fn(A) -> Result<B>) -> Result<Vec<B>> {
    (0_i64..).zip(items).map(|(index, item)| convert(item).map_err(within(index))).collect()
}

fn each_entry<A, B>(
    entries: IndexMap<Key, A>,
    convert: impl Fn(A) -> Result<B>,
) -> Result<IndexMap<Key, B>> {
    let entry = |(key, item): (Key, A)| match convert(item) {
        Ok(item) => Ok((key, item)),
        Err(error) => Err(within(key)(error)),
    };
    entries.into_iter().map(entry).collect()
}

impl Total {
    /// An [`Error::Invalid`] says why `value` can't be added to anything.
    fn of(value: Value, scans_arrays: bool) -> Result<Self> {
        let inner = |item| Self::of(item, scans_arrays);
        let is_named_tuple = matches!(Typed::of(&value), Some(Typed::NamedTuple { .. }));
        let total = match value {
            Value::None => Self::None,
            Value::Bool(flag) => Self::Int(flag.into()),
            Value::Int(number) => Self::Int(number.into()),
            Value::Float(number) => Self::Float(number),
            // One client's `np.int64(3)` and another's `0` are both numbers.
            Value::Tensor(tensor)
                if *tensor.spec().home() == Home::NumPyScalar
                    && tensor.spec().shape().is_empty() =>
            {
                match tensor.spec().dtype() {
                    dtype if dtype.is_float() => Self::Float(tensor.to_f64()?.into_iter().sum()),
                    dtype => Self::Int(integer(dtype, &tensor.data().to_vec()?)),
                }
            }
            Value::Tensor(tensor) => Self::Arrays(vec![tensor]),
            Value::List(items) => Self::List(each(items, inner)?),
            Value::Tuple(items) => Self::Tuple(each(items, inner)?, None),
            Value::Dict(mut entries) if is_named_tuple => match entries.pop() {
                Some((class, Value::Tuple(items))) => Self::Tuple(each(items, inner)?, Some(class)),
                _ => Self::None,
            },
            Value::Dict(entries) if Pooled::is_marked(&entries) => {
                Self::Pooled(Box::new(Pooled::from_value(entries.into()).map_err(|error| {
                    match error {
                        Error::Invalid(why) => Error::Invalid(format!(" is {why}")),
                        other => other,
                    }
                })?))
            }
            Value::Dict(entries) => Self::Dict(each_entry(entries, inner)?),
            Value::BigInt(_) => return Err(Error::Invalid(" is an int of over 64 bits".into())),
            other => {
                let why = format!(" is {}, not a number, an array or a metric", other.kind());
                return Err(Error::Invalid(why));
            }
        };
        let is_finite = match &total {
            Self::Float(number) => number.is_finite(),
            Self::Pooled(metric) => metric.is_finite(),
            Self::Arrays(arrays) if scans_arrays => {
                survey::non_finite(arrays[0].spec(), arrays[0].data())? == (0, 0)
            }
            _ => true,
        };
        if is_finite {
            Ok(total)
        } else {
            Err(Error::Invalid(" holds a NaN or an infinity".into()))
        }
    }

    fn kind(&self) -> &'static str {
        match self {
            Self::None => "None",
            Self::Int(_) | Self::Float(_) => "a number",
            Self::Arrays(..) => "an array",
            Self::Pooled(_) => "a pooled metric",
            Self::List(_) | Self::Tuple(..) => "a list",
            Self::Dict(_) => "a dict",
        }
    }

    /// An [`Error::Round`] says what has overflowed.
    fn finish(self) -> Result<Value> {
        let overflow = |what: &str| Error::Round(format!(" overflows {what}"));
        Ok(match self {
            Self::None => Value::None,
            Self::Int(sum) => Value::Int(sum.try_into().map_err(|_| overflow("int64"))?),
            Self::Float(sum) if sum.is_finite() => sum.into(),
            Self::Pooled(metric) if metric.is_finite() => metric.to_value(),
            Self::Float(_) | Self::Pooled(_) => return Err(overflow("float64")),
            Self::Arrays(arrays) => sum_arrays(arrays[0].spec(), &arrays)?.into(),
            Self::List(items) => Value::List(each(items, Self::finish)?),
            Self::Tuple(items, None) => Value::Tuple(each(items, Self::finish)?),
            Self::Tuple(items, Some(class)) => {
                Value::dict([(class, Value::Tuple(each(items, Self::finish)?))])
            }
            Self::Dict(entries) => each_entry(entries, Self::finish)?.into(),
        })
    }
}

impl Summand for Total {
    fn difference_from(&self, expected: &Self) -> Option<String> {
        let spaced = |why: String| format!(" {why}");
        match (self, expected) {
            (Self::Arrays(arrays), Self::Arrays(expected)) => {
                // A site's sum is `int64`, whatever integers its clients send.
                let (spec, expected) = (arrays[0].spec(), expected[0].spec());
                let are_integers = !spec.dtype().is_float() && !expected.dtype().is_float();
                let fits = are_integers && spec.shape() == expected.shape();
                spec.difference_from(expected).filter(|_| !fits).map(spaced)
            }
            (Self::Pooled(metric), Self::Pooled(expected)) => {
                metric.difference_from(expected).map(spaced)
            }
            (
                Self::List(items) | Self::Tuple(items, _),
                Self::List(others) | Self::Tuple(others, _),
            ) => {
                if items.len() != others.len() {
                    return Some(format!(" has length {}, expected {}", items.len(), others.len()));
                }
                (0..).zip(items.iter().zip(others)).find_map(|(index, (item, other))| {
                    item.difference_from(other).map(|why| step(Key::Int(index)) + &why)
                })
            }
            (Self::Dict(entries), Self::Dict(others)) => {
                let differing = others.iter().find_map(|(key, other)| {
                    let found = entries.get(key).map(|item| item.difference_from(other));
                    Some((key, found.unwrap_or_else(|| Some(" is missing".into()))?))
                });
                let unexpected = || entries.keys().find(|key| !others.contains_key(*key));
                let (key, why) = differing
                    .or_else(|| unexpected().map(|key| (key, " is not expected".into())))?;
                Some(step(key.clone()) + &why)
            }
            _ => (self.kind() != expected.kind())
                .then(|| format!(" is {}, expected {}", self.kind(), expected.kind())),
        }
    }

    fn add(&mut self, other: Self) {
        match (&mut *self, other) {
            (Self::Int(sum), Self::Int(number)) => *sum += number,
            (Self::Int(sum), Self::Float(number)) => *self = Self::Float(*sum as f64 + number),
            (Self::Float(sum), Self::Int(number)) => *sum += number as f64,
            (Self::Float(sum), Self::Float(number)) => *sum += number,
            (Self::Arrays(arrays), Self::Arrays(more)) => arrays.extend(more),
            (Self::Pooled(sum), Self::Pooled(metric)) => sum.add_alike(&metric),
            (
                Self::List(sums) | Self::Tuple(sums, _),
                Self::List(items) | Self::Tuple(items, _),
            ) => {
                sums.iter_mut().zip(items).for_each(|(sum, item)| sum.add(item));
            }
            (Self::Dict(sums), Self::Dict(entries)) => {
                entries.into_iter().for_each(|(key, item)| sums[&key].add(item));
            }
            _ => {}
        }
    }
}
