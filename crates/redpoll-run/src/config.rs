//! Compares, merges and shows the values that a run is configured with.

use redpoll_tensor::{Dict, Value};
use serde_json::Value as Json;

/// Whether nobody could tell `a` from `b`. Unlike `==`, this minds order and −0, and not NaN.
fn same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Float(a), Value::Float(b)) => a.to_bits() == b.to_bits(),
        (Value::List(a), Value::List(b)) | (Value::Tuple(a), Value::Tuple(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b))
        }
        (Value::Dict(a), Value::Dict(b)) => same_dict(a, b),
        _ => a == b,
    }
}

pub(crate) fn same_dict(a: &Dict, b: &Dict) -> bool {
    a.keys().eq(b.keys()) && a.values().zip(b.values()).all(|(a, b)| same(a, b))
}

/// The config of a resumed run: the `saved` one, with its assignments, except where what the run
/// is `given` now differs from what it was given `then`.
pub(crate) fn resumed(mut saved: Dict, then: &Dict, given: &Dict) -> Dict {
    saved.retain(|key, _| given.contains_key(key) || !then.contains_key(key));
    for (key, value) in given {
        if !then.get(key).is_some_and(|old| same(old, value)) {
            saved.insert(key.clone(), value.clone());
        }
    }
    saved
}

/// `value` for a log, in which tensors and bytes are only described. NaN and infinities become null.
pub fn to_json(value: &Value) -> Json {
    to_json_with(value, &|_| None)
}

/// As [`to_json`], but for the parts that `special` has a form for.
pub fn to_json_with(value: &Value, special: &dyn Fn(&Value) -> Option<Json>) -> Json {
    let to_json = |part| to_json_with(part, special);
    if let Some(json) = special(value) {
        return json;
    }
    match value {
        Value::None => Json::Null,
        Value::Bool(value) => (*value).into(),
        Value::Int(value) => (*value).into(),
        Value::Str(text) => text.as_str().into(),
        Value::List(items) | Value::Tuple(items) => items.iter().map(to_json).collect(),
        Value::Dict(entries) => {
            entries.iter().map(|(key, value)| (key.to_string(), to_json(value))).collect()
        }
        Value::Bytes(data) => format!("<{} bytes>", data.len()).into(),
        Value::Tensor(tensor) if value.as_f64().is_none() => {
            format!("<{} {:?}>", tensor.spec().dtype(), tensor.spec().shape()).into()
        }
        other => other.as_f64().map_or_else(|| format!("<{}>", other.kind()).into(), Json::from),
    }
}

/// Each entry that differs, as `{"from": old, "to": new}`. Those of the config are `config.KEY`.
pub(crate) fn changes(old: &Dict, new: &Dict) -> serde_json::Map<String, Json> {
    let mut found = serde_json::Map::new();
    for key in new.keys().chain(old.keys().filter(|key| !new.contains_key(*key))) {
        match [old, new].map(|side| side.get(key).unwrap_or(&Value::None)) {
            [Value::Dict(old), Value::Dict(new)] => {
                found.extend(
                    changes(old, new)
                        .into_iter()
                        .map(|(inner, how)| (format!("{key}.{inner}"), how)),
                );
            }
            [old, new] if same(old, new) => {}
            [old, new] => {
                found.insert(
                    key.to_string(),
                    serde_json::json!({"from": to_json(old), "to": to_json(new)}),
                );
            }
        }
    }
    found
}
