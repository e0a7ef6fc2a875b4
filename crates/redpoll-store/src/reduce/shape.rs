//! Pairs the numbers and arrays of values: by key in dicts, and by index in lists and tuples.

use std::vec::IntoIter;

use redpoll_sys::text;
use redpoll_tensor::{Data, Key, Spec, Tensor, Typed, Value};

use super::numbers::Number;
use crate::Misfit;

/// What all values of a reduction must look like.
pub(super) struct ValueShape {
    /// The value that the shape was taken from, as errors name it.
    owner: String,
    value: Value,
    arrays: Vec<(Spec, String)>,
}

/// A value's numbers and arrays, in the order of a shape.
#[derive(Default)]
pub(super) struct Leaves {
    pub(super) numbers: Vec<Number>,
    pub(super) arrays: Vec<Data>,
}

fn path_text(path: &[Key]) -> String {
    format!("value{}", Key::path(path))
}

impl ValueShape {
    /// The shape and the leaves of `value`, which is that of `key` or else the initial value.
    pub(super) fn of(key: Option<&str>, value: &Value) -> Result<(Self, Leaves), Misfit> {
        let owner = key.map_or("initial".into(), |key| format!("key {}", text::line(key)));
        let mut arrays = Vec::new();
        let leaves = pair(value, value, |spec, path| arrays.push((spec.clone(), path_text(path))));
        match leaves {
            Ok(leaves) => Ok((Self { owner, value: value.clone(), arrays }, leaves)),
            Err(cause) => {
                let key = key.unwrap_or("initial").into();
                Err(Misfit { key, headline: format!("{owner} can't be reduced"), cause })
            }
        }
    }

    pub(super) fn pair(&self, key: &str, value: &Value) -> Result<Leaves, Misfit> {
        pair(&self.value, value, |_, _| ()).map_err(|cause| {
            let headline = format!("key {} does not match {}", text::line(key), self.owner);
            Misfit { key: key.into(), headline, cause }
        })
    }

    pub(super) fn specs(&self) -> impl Iterator<Item = &Spec> {
        self.arrays.iter().map(|(spec, _)| spec)
    }

    pub(super) fn spec(&self, array: usize) -> &Spec {
        &self.arrays[array].0
    }

    pub(super) fn path(&self, array: usize) -> &str {
        &self.arrays[array].1
    }

    /// The value of this shape that has these leaves.
    pub(super) fn filled(mut self, numbers: Vec<Value>, arrays: Vec<Data>) -> Value {
        fill(&mut self.value, &mut numbers.into_iter(), &mut arrays.into_iter());
        self.value
    }
}

/// Replaces the numbers and arrays of `value`, in the order in which [`pair`] finds them.
fn fill(value: &mut Value, numbers: &mut IntoIter<Value>, arrays: &mut IntoIter<Data>) {
    let is_a_state_dict = matches!(Typed::of(value), Some(Typed::OrderedDict { .. }));
    match value {
        // A state dict is a tuple of its entries and its `_metadata`, which is not reduced.
        Value::Dict(typed) if is_a_state_dict => {
            if let Value::Tuple(parts) = &mut typed[0] {
                fill(&mut parts[0], numbers, arrays);
            }
        }
        Value::Dict(entries) => entries.values_mut().for_each(|item| fill(item, numbers, arrays)),
        Value::List(items) | Value::Tuple(items) => {
            items.iter_mut().for_each(|item| fill(item, numbers, arrays));
        }
        Value::Tensor(_) => {
            value.data_mut().into_iter().zip(arrays).for_each(|(old, new)| *old = new)
        }
        _ if Number::of(value).is_some() => *value = numbers.next().unwrap_or_default(),
        _ => {}
    }
}

fn kind(value: &Value) -> String {
    match value {
        Value::Tensor(tensor) if tensor.spec().shape().is_empty() => {
            format!("a NumPy or PyTorch {}", tensor.spec().dtype())
        }
        Value::Int(_) | Value::Float(_) => format!("{} of Python's", value.kind()),
        other => other.kind().into(),
    }
}

/// The leaves of `value`, or what is wrong with it.
fn pair(
    expected: &Value,
    value: &Value,
    on_array: impl FnMut(&Spec, &[Key]),
) -> Result<Leaves, String> {
    let has_arrays = expected.has_tensors();
    let mut pairing =
        LeafPairing { leaves: Leaves::default(), path: Vec::new(), has_arrays, on_array };
    match pairing.pair(expected, value) {
        Ok(()) => Ok(pairing.leaves),
        Err(fault) => Err(format!("{} {fault}", path_text(&pairing.path))),
    }
}

struct LeafPairing<F> {
    leaves: Leaves,
    /// After an error, the path of the item at fault.
    path: Vec<Key>,
    has_arrays: bool,
    on_array: F,
}

impl<F: FnMut(&Spec, &[Key])> LeafPairing<F> {
    fn pair(&mut self, expected: &Value, value: &Value) -> Result<(), String> {
        use Value::{Dict, List, Tuple};
        // A named tuple pairs with any other tuple, by index.
        let (expected, value) = (&*expected.untyped(), &*value.untyped());
        match (expected, value) {
            (Value::None, Value::None) => {}
            // A model's entries that are not arrays are carried through, if all values agree.
            (Value::Str(text), Value::Str(other)) if self.has_arrays => {
                if text != other {
                    return Err("is a string, and not the same in all values".into());
                }
            }
            (_, Value::Str(_) | Value::Bytes(_)) => {
                return Err(format!("is {}, not a number or an array", value.kind()));
            }
            (_, Value::BigInt(_)) => return Err("is an int that overflows int64".into()),
            (Value::Tensor(expected), Value::Tensor(tensor)) => {
                if let Some(fault) = tensor.spec().difference_from(expected.spec()) {
                    return Err(fault);
                }
                (self.on_array)(tensor.spec(), &self.path);
                self.leaves.arrays.push(tensor.data().clone());
            }
            (List(expected) | Tuple(expected), List(items) | Tuple(items)) => {
                if items.len() != expected.len() {
                    return Err(format!("has length {}, expected {}", items.len(), expected.len()));
                }
                for (index, (expected, item)) in (0..).zip(expected.iter().zip(items)) {
                    self.inner(Key::Int(index), expected, Some(item))?;
                }
            }
            (Dict(expected), Dict(entries)) => {
                for (key, expected) in expected {
                    self.inner(key.clone(), expected, entries.get(key))?;
                }
                if let Some(extra) = entries.keys().find(|key| !expected.contains_key(*key)) {
                    self.path.push(extra.clone());
                    return Err("is not expected".into());
                }
            }
            _ => match Number::of(expected).and(Number::of(value)) {
                Some(number) => self.leaves.numbers.push(number),
                None => return Err(format!("is {}, expected {}", kind(value), kind(expected))),
            },
        }
        Ok(())
    }

    fn inner(&mut self, key: Key, expected: &Value, value: Option<&Value>) -> Result<(), String> {
        self.path.push(key);
        self.pair(expected, value.ok_or("is missing")?)?;
        self.path.pop();
        Ok(())
    }
}

/// `result` with the containers, the order of keys and the kinds of array that `own` has.
pub(crate) fn arranged_like(result: Value, own: &Value) -> Value {
    use Value::{Dict, List, Tuple};
    if let Some(Typed::NamedTuple { class, fields, items }) = Typed::of(own) {
        let fields: Vec<_> = fields.split_terminator(',').map(Into::into).collect();
        return match arranged_like(result, &Tuple(items.to_vec())) {
            Tuple(items) => Typed::named_tuple(class, &fields, items),
            other => other,
        };
    }
    match (result.into_untyped(), own) {
        (Value::Tensor(tensor), Value::Tensor(own)) => {
            Tensor::at_home(tensor, own.spec().home().clone()).into()
        }
        (List(items) | Tuple(items), List(others) | Tuple(others))
            if items.len() == others.len() =>
        {
            let items = items.into_iter().zip(others).map(|(item, own)| arranged_like(item, own));
            if matches!(own, List(_)) { List(items.collect()) } else { Tuple(items.collect()) }
        }
        (Dict(mut entries), Dict(own)) => {
            let paired = own.iter().filter_map(|(key, own)| {
                Some((key.clone(), arranged_like(entries.swap_remove(key)?, own)))
            });
            let mut arranged: redpoll_tensor::Dict = paired.collect();
            arranged.extend(entries);
            Dict(arranged)
        }
        (result, _) => result,
    }
}

#[cfg(test)]
mod tests {
    use redpoll_aggregate::fold::Op;

    use super::*;
    use crate::Mapper;

    #[test]
    fn a_state_dicts_metadata_is_carried_through_and_takes_no_total() {
        let model = |weight: f32, steps: i64| {
            let entries = [("w".into(), Tensor::new(&[1], vec![weight]).unwrap().into())];
            let metadata = Value::dict([("", Value::dict([("version", Value::Int(1))]))]);
            let net = Typed::ordered_dict(entries.into(), metadata);
            Value::dict([("net", net), ("steps", Value::Int(steps))])
        };
        let folder = tempfile::tempdir().unwrap();
        let mapper = Mapper::new("models", folder.path()).unwrap();
        mapper.map_as("a", &model(1.0, 3), None).unwrap();
        mapper.map_as("b", &model(2.0, 4), None).unwrap();
        assert_eq!(mapper.reduce(Op::Sum, None).unwrap(), model(3.0, 7));
    }
}
