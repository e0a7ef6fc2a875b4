//! Shows a value as JSON, for logs and histories.

use serde_json::Value as Json;

use crate::{DType, Key, Typed, Value};

/// `value` for a log, in which tensors and bytes are only described. NaN and infinities become null.
pub fn to_json(value: &Value) -> Json {
    to_json_with(value, &|_| None)
}

/// As [`to_json`], except that a part for which `special` gives JSON is shown as that JSON.
pub fn to_json_with(value: &Value, special: &dyn Fn(&Value) -> Option<Json>) -> Json {
    let to_json = |part| to_json_with(part, special);
    if let Some(json) = special(value) {
        return json;
    }
    if Typed::of(value).is_some() {
        return to_json_with(&value.untyped(), special);
    }
    match value {
        Value::None => Json::Null,
        Value::Bool(value) => (*value).into(),
        Value::Int(value) => (*value).into(),
        Value::Str(text) => text.as_str().into(),
        Value::List(items) | Value::Tuple(items) => items.iter().map(to_json).collect(),
        Value::Dict(entries) => {
            // JSON's keys are all text, and 1 must not take the place of "1".
            let name = |key: &Key| match (key, key.to_string()) {
                (Key::Int(_), name) if entries.contains_key(name.as_str()) => name + " (int)",
                (_, name) => name,
            };
            entries.iter().map(|(key, value)| (name(key), to_json(value))).collect()
        }
        Value::Bytes(data) => format!("<{} bytes>", data.len()).into(),
        Value::Tensor(tensor) if value.as_f64().is_none() => {
            format!("<{} {:?}>", tensor.spec().outer_dtype(), tensor.spec().outer_shape()).into()
        }
        other => other.as_f64().map_or_else(|| format!("<{}>", other.kind()).into(), Json::from),
    }
}

/// For [`to_json_with`]: an array's elements, as nested lists.
pub fn elements(value: &Value) -> Option<Json> {
    let Value::Tensor(tensor) = value else { return None };
    let number = |x: f64| match tensor.spec().dtype() {
        DType::Bool => Json::from(x != 0.0),
        dtype if dtype.is_float() || x.abs() >= i64::MAX as f64 => x.into(),
        _ => (x as i64).into(),
    };
    let mut items: Vec<_> = match tensor.to_vec::<i64>() {
        Ok(exact) => exact.into_iter().map(Json::from).collect(),
        Err(_) => tensor.to_f64().ok()?.into_iter().map(number).collect(),
    };
    if items.is_empty() {
        return Some(Json::Array(items));
    }
    for &length in tensor.spec().shape().iter().rev() {
        let (lists, mut inner) = (items.len() / length, items.into_iter());
        items = (0..lists).map(|_| inner.by_ref().take(length).collect()).collect();
    }
    items.pop()
}

/// How many numbers and lists `value` makes with its [`elements`]. Eight bytes of text count as one.
pub fn count_items(value: &Value) -> usize {
    1 + match value {
        Value::Str(text) => text.len() / 8,
        Value::List(items) | Value::Tuple(items) => items.iter().map(count_items).sum(),
        Value::Dict(entries) => entries.values().map(count_items).sum(),
        Value::Tensor(tensor) if tensor.spec().elements() > 0 => {
            let shape = tensor.spec().shape();
            (1..=shape.len()).map(|depth| shape[..depth].iter().product::<usize>()).sum()
        }
        _ => 0,
    }
}
