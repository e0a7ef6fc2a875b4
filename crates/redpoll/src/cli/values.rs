//! Parses the values of flags, and shows stored values as JSON.

use std::time::Duration;

use redpoll_sys::seconds::{BadSeconds, duration};
use serde_json::Value as Json;

use super::Result;
use crate::{Dict, Value};

pub(super) fn seconds(given: &str) -> Result<Duration, &'static str> {
    match given.parse().map(duration) {
        Ok(Ok(time)) => Ok(time),
        Ok(Err(BadSeconds::TooLong)) => {
            Err("that is too long: give less than 2^64 seconds, or leave the flag out")
        }
        _ => Err("give seconds, above 0"),
    }
}

/// A count that may end in K, M, G or T, each 1024 times the one before.
pub(super) fn bytes(given: &str) -> Result<u64, &'static str> {
    let given = given.to_ascii_uppercase();
    let given = given.trim_end_matches(['B', 'I']);
    let power =
        given.chars().last().and_then(|unit| "KMGT".find(unit)).map_or(0, |index| index + 1);
    let count = given[..given.len() - power.min(1)]
        .trim()
        .parse::<f64>()
        .ok()
        .filter(|count| *count >= 0.0);
    Ok((count.ok_or("give bytes, as in 1000, 500M or 2G")? * (1u64 << (10 * power)) as f64) as u64)
}

pub(super) fn config(given: &str) -> Result<Dict, &'static str> {
    if let Ok(Value::Dict(entries)) = serde_json::from_str(given).map(from_json) {
        return Ok(entries);
    }
    let (key, text) =
        given.split_once('=').filter(|(key, _)| !key.is_empty()).ok_or("give KEY=VALUE")?;
    Ok(Dict::from([(key.into(), parse_value(text))]))
}

/// The value that `text` is as JSON, or else the text.
pub(super) fn parse_value(text: &str) -> Value {
    match (text, serde_json::from_str(text), text.parse::<f64>()) {
        (_, Ok(json), _) => from_json(json),
        // As Python spells them.
        ("True", ..) => true.into(),
        ("False", ..) => false.into(),
        ("None", ..) => Value::None,
        (_, _, Ok(number)) if text.contains('.') => number.into(),
        _ => text.into(),
    }
}

fn from_json(json: Json) -> Value {
    match json {
        Json::Null => Value::None,
        Json::Bool(value) => value.into(),
        Json::Number(number) => number.as_i64().map_or_else(|| number.as_f64().into(), Value::Int),
        Json::String(text) => text.into(),
        Json::Array(items) => Value::List(items.into_iter().map(from_json).collect()),
        Json::Object(entries) => {
            Value::dict(entries.into_iter().map(|(key, value)| (key, from_json(value))))
        }
    }
}

/// `value` as JSON, in which bytes and long arrays are only described.
pub(super) fn show(value: &Value) -> Result<String> {
    // JSON leaves some control characters as they are.
    Ok(redpoll_sys::text::block(&serde_json::to_string_pretty(
        &redpoll_tensor::json::to_json_with(value, &spelt_out),
    )?))
}

/// The text for a short array, or for a float that JSON can't express.
fn spelt_out(value: &Value) -> Option<Json> {
    const MOST_ELEMENTS: usize = 16;
    match value {
        Value::Float(value) if !value.is_finite() => Some(value.to_string().into()),
        Value::Tensor(tensor) if (1..=MOST_ELEMENTS).contains(&tensor.spec().elements()) => {
            let (dtype, shape) = (tensor.spec().dtype(), tensor.spec().shape());
            let digits = |x: f64| match dtype.is_float() && dtype.size() < 8 {
                true => (x as f32).to_string(),
                false => x.to_string(),
            };
            let elements: Vec<_> = tensor.to_f64().ok()?.into_iter().map(digits).collect();
            Some(format!("<{dtype} {shape:?}: {}>", elements.join(", ")).into())
        }
        _ => None,
    }
}
