//! Values as words and back: numbers, arrays and pooled metrics, in any dicts, lists and tuples.

use std::slice;

use redpoll_aggregate::pooled::Pooled;
use redpoll_aggregate::{elements, threads};
use redpoll_sys::memory::zeroed;
use redpoll_tensor::codec::MAX_DEPTH;
use redpoll_tensor::{DType, Dict, Home, Key, Spec, Tensor, Value};

use super::layout::{LayoutItem, ReplyLayout};
use super::sum::{BLOCK, WordSum};
use super::wide;
use crate::error::{Error, Result, bad_reply, invalid};
use crate::terms::SecureTerms;
use crate::word::Word;

/// Writes each of `values` times `weight` and 2^precision, to the nearest integer with ties to even.
/// Errors speak of `what`.
pub(super) fn write_floats(
    values: &[f64],
    weight: f64,
    terms: &SecureTerms,
    words: &mut [Word],
    what: impl Fn() -> String,
) -> Result<()> {
    /// Added to a float below 2^51, it leaves the rounded integer in the low bits. That vectorises.
    const ROUNDER: f64 = (3_u64 << 51) as f64;
    let scale = libm::ldexp(weight, terms.precision as i32);
    let are_small = redpoll_sys::vectors::on_widest(|| {
        words.iter_mut().zip(values).fold(true, |are_small, (word, value)| {
            let scaled = value * scale;
            *word = (scaled + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()).to_le_bytes();
            are_small & (scaled.abs() < (1_u64 << 51) as f64)
        })
    });
    if are_small {
        return Ok(());
    }
    if values.iter().any(|value| !value.is_finite()) {
        return bad_reply(format!("{} holds a NaN or an infinity", what()));
    }
    let fits = |x: f64| (x.round_ties_even() as i64).unsigned_abs() < terms.word_limit() as u64;
    let largest = values.iter().fold(0.0, |most: f64, value| most.max(value.abs()));
    if !fits(largest * scale) {
        let fitting =
            (0..terms.precision).rev().find(|it| fits(largest * libm::ldexp(weight, *it as i32)));
        let remedy =
            fitting.map_or("no precision fits".into(), |it| format!("precision={it} would fit"));
        return bad_reply(format!(
            "{} reaches {:e}, which is too large for precision={} and group={}: {remedy}",
            what(),
            largest * weight,
            terms.precision,
            terms.group
        ));
    }
    for (word, value) in words.iter_mut().zip(values) {
        *word = ((value * scale).round_ties_even() as i64).to_le_bytes();
    }
    Ok(())
}

/// As [`write_floats`], for integers, which are not scaled.
pub(super) fn write_integers(
    values: impl IntoIterator<Item = i128>,
    terms: &SecureTerms,
    words: &mut [Word],
    what: impl Fn() -> String,
) -> Result<()> {
    for (word, value) in words.iter_mut().zip(values) {
        if value.abs() >= terms.word_limit().into() {
            let (what, group, limit) = (what(), terms.group, terms.word_limit());
            return bad_reply(format!(
                "{what} reaches {value}, and with group={group} integers must stay below {limit}"
            ));
        }
        *word = (value as i64).to_le_bytes();
    }
    Ok(())
}

/// A value, taken apart into its layout and the items that have words.
#[derive(Default)]
pub(super) struct FlatValue {
    pub(super) layout: ReplyLayout,
    /// For each item of the layout, its path and its numbers.
    leaves: Vec<(String, Value)>,
    /// Whether the coordinator knows each text in the value already, so that the layout may hold it.
    pub(super) are_texts_public: bool,
}

impl FlatValue {
    fn push(&mut self, item: LayoutItem, path: &str, leaf: Value) {
        self.layout.0.push(item);
        self.leaves.push((path.into(), leaf));
    }

    /// Adds `value`, which errors call `path`.
    pub(super) fn add(&mut self, path: &str, value: Value) -> Result<()> {
        match value {
            Value::None => self.push(LayoutItem::Fixed(Value::None), path, Value::None),
            Value::Bool(_) | Value::Int(_) | Value::Float(_) => {
                self.push(LayoutItem::Number, path, value)
            }
            Value::Tensor(ref tensor) => {
                let spec = tensor.spec();
                let array = |home| spec.of_sums().map(|sums| LayoutItem::Array(sums.at_home(home)));
                let item = match spec.home() {
                    Home::NumPyScalar if spec.shape().is_empty() => LayoutItem::Number,
                    Home::Torch(_) => array(Home::Torch(None))?,
                    Home::Jax => array(Home::Jax)?,
                    _ => array(Home::NumPy)?,
                };
                self.push(item, path, value);
            }
            Value::List(items) => {
                self.add_items(LayoutItem::List(items.len()), path, (0..).map(Key::Int).zip(items))?
            }
            Value::Tuple(items) => self.add_items(
                LayoutItem::Tuple(items.len()),
                path,
                (0..).map(Key::Int).zip(items),
            )?,
            Value::Dict(entries) if Pooled::is_marked(&entries) => {
                self.add_metric(path, entries)?
            }
            Value::Dict(mut entries) => {
                // The order of a dict may depend on data.
                entries.sort_by_cached_key(|key, _| match key {
                    Key::Int(number) => (None, *number),
                    Key::Str(text) => (Some(text.clone()), 0),
                });
                self.add_items(LayoutItem::Dict(entries.keys().cloned().collect()), path, entries)?;
            }
            Value::Str(_) if self.are_texts_public => {
                self.push(LayoutItem::Fixed(value), path, Value::None)
            }
            Value::BigInt(_) => return bad_reply(format!("{path} is an int of over 64 bits")),
            other => {
                return bad_reply(format!(
                    "{path} is {}, not a number, an array or a metric",
                    other.kind()
                ));
            }
        }
        Ok(())
    }

    fn add_items(
        &mut self,
        item: LayoutItem,
        path: &str,
        items: impl IntoIterator<Item = (Key, Value)>,
    ) -> Result<()> {
        self.push(item, path, Value::None);
        items
            .into_iter()
            .try_for_each(|(key, item)| self.add(&format!("{path}{}", Key::path(&[key])), item))
    }

    fn add_metric(&mut self, path: &str, entries: Dict) -> Result<()> {
        let metric = Pooled::from_value(entries.into())
            .or_else(|why| bad_reply(format!("{path} is {why}")))?;
        if metric.has_labels_from_data() {
            return bad_reply(format!(
                "{path} is a Counts without categories, whose labels would show: give it categories"
            ));
        }
        let Value::Dict(fields) = metric.to_value() else { return Ok(()) };
        self.push(LayoutItem::Dict(fields.keys().cloned().collect()), path, Value::None);
        for (name, field) in fields {
            match &field {
                Value::Int(_) => self.add(path, field)?,
                Value::Tensor(counts) if !counts.spec().dtype().is_float() => {
                    self.add(path, field)?
                }
                Value::Tensor(sums) if name != "edges".into() => {
                    self.push(LayoutItem::Sums(sums.spec().clone()), path, field)
                }
                _ => self.push(LayoutItem::Fixed(field), path, Value::None),
            }
        }
        Ok(())
    }

    /// Fills `words`, of which there are as many as the layout has.
    pub(super) fn write(&self, terms: &SecureTerms, mut words: &mut [Word]) -> Result<()> {
        for (item, (path, leaf)) in self.layout.0.iter().zip(&self.leaves) {
            let own = words.split_off_mut(..item.words()).unwrap_or_default();
            let of_float = |number: f64| match wide::fits(number) {
                true => Ok(wide::of_float(number)),
                false => bad_reply(format!(
                    "{path} holds {number:e}, and a sum takes finite numbers below 2^144"
                )),
            };
            let digits = match (item, leaf) {
                (LayoutItem::Number, _) => match whole_number(leaf)? {
                    Some(number) => wide::of_integer(number).to_vec(),
                    None => [&of_float(leaf.as_f64().unwrap_or(f64::NAN))?[..], &[1]].concat(),
                },
                (LayoutItem::Sums(_), Value::Tensor(sums)) => {
                    let mut digits = Vec::new();
                    for [high, low] in sums.to_f64()?.as_chunks().0 {
                        digits.extend(
                            of_float(*high)?.into_iter().zip(of_float(*low)?).map(|(a, b)| a + b),
                        );
                    }
                    digits
                }
                (LayoutItem::Array(_), Value::Tensor(array)) => {
                    write_array(array, terms, own, path)?;
                    continue;
                }
                _ => continue,
            };
            own.iter_mut().zip(digits).for_each(|(word, digit)| *word = digit.to_le_bytes());
        }
        Ok(())
    }
}

fn whole_number(number: &Value) -> Result<Option<i128>> {
    Ok(match number {
        Value::Bool(flag) => Some((*flag).into()),
        Value::Int(number) => Some((*number).into()),
        Value::Tensor(scalar) if !scalar.spec().dtype().is_float() => {
            Some(elements::integer(scalar.spec().dtype(), &scalar.data().to_vec()?))
        }
        _ => None,
    })
}

fn write_array(array: &Tensor, terms: &SecureTerms, words: &mut [Word], path: &str) -> Result<()> {
    let (dtype, threads) = (array.spec().dtype(), threads::count(None, 8 * words.len()));
    let blocks = (0..).step_by(BLOCK * dtype.size()).zip(words.chunks_mut(BLOCK)).collect();
    threads::run(threads, blocks, |(bytes, values): &mut (_, Vec<f64>), (start, words)| {
        let bytes = array.data().view(start..start + words.len() * dtype.size(), bytes)?;
        if !dtype.is_float() {
            let integers = bytes.chunks_exact(dtype.size()).map(|it| elements::integer(dtype, it));
            return write_integers(integers, terms, words, || path.into());
        }
        values.resize(words.len(), 0.0);
        elements::widen(dtype, bytes, values);
        write_floats(values, 1.0, terms, words, || path.into())
    })
}

/// Makes values of a sum's words, one after another.
pub(super) struct SumReader<'a> {
    pub(super) items: slice::Iter<'a, LayoutItem>,
    pub(super) sum: &'a WordSum,
    /// The next word.
    pub(super) word: usize,
    pub(super) precision: u32,
}

impl SumReader<'_> {
    /// The next value, which lies in `depth` others.
    pub(super) fn value(&mut self, depth: usize) -> Result<Value> {
        let Some(item) = self.items.next().filter(|_| depth <= MAX_DEPTH) else {
            return invalid("the sites' layout is damaged");
        };
        let words = self.word..self.word + item.words();
        self.word = words.end;
        let mut several =
            |count: usize| (0..count).map(|_| self.value(depth + 1)).collect::<Result<Vec<_>>>();
        Ok(match item {
            LayoutItem::Fixed(value) => value.clone(),
            LayoutItem::List(len) => Value::List(several(*len)?),
            LayoutItem::Tuple(len) => Value::Tuple(several(*len)?),
            LayoutItem::Dict(keys) => Value::dict(keys.iter().cloned().zip(several(keys.len())?)),
            LayoutItem::Number => match self.sum.read_all(words)?.split_at(wide::DIGITS) {
                (digits, [0]) => {
                    wide::to_integer(digits).ok_or_else(|| overflow(DType::I64))?.into()
                }
                (digits, _) => wide::to_float(digits).hi().into(),
            },
            LayoutItem::Sums(spec) => {
                let digits = self.sum.read_all(words)?;
                let sums = digits.chunks(wide::DIGITS).map(wide::to_float);
                Tensor::new(spec.shape(), sums.flat_map(|sum| [sum.hi(), sum.lo()]).collect())?
                    .into()
            }
            LayoutItem::Array(spec) => self.array(spec, words.start)?.into(),
        })
    }

    fn array(&self, spec: &Spec, first_word: usize) -> Result<Tensor> {
        let (dtype, sum, unit) =
            (spec.dtype(), self.sum, libm::ldexp(1.0, -(self.precision as i32)));
        let mut bytes = zeroed(spec.bytes())?;
        let blocks =
            (first_word..).step_by(BLOCK).zip(bytes.chunks_mut(BLOCK * dtype.size())).collect();
        threads::run(
            threads::count(None, 32 * spec.elements()),
            blocks,
            |scratch, (start, out)| {
                let sums = sum.read(start..start + out.len() / dtype.size(), scratch)?;
                if dtype.is_float() {
                    let values: Vec<_> = sums.iter().map(|sum| *sum as f64 * unit).collect();
                    elements::round(dtype, &values, out);
                    return if elements::all_finite(dtype, out) {
                        Ok(())
                    } else {
                        Err(overflow(dtype))
                    };
                }
                out.as_chunks_mut().0.iter_mut().zip(sums).try_for_each(|(out, sum)| {
                    i64::try_from(*sum)
                        .map(|sum| *out = sum.to_le_bytes())
                        .map_err(|_| overflow(dtype))
                })
            },
        )?;
        Ok(Tensor::from_data(spec.clone(), bytes.into())?)
    }
}

fn overflow(dtype: DType) -> Error {
    Error::Invalid(format!("the sum overflows {dtype}"))
}
