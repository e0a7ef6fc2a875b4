//! Shows a query's value: as lines for people, or whole as JSON.

use redpoll_sys::text;
use redpoll_tensor::json::{elements, to_json_with};
use serde_json::Value as Json;

use crate::Value;
use crate::metrics::Pooled;

/// The most elements of an array, or items of a list, that a line spells out.
const MOST_SHOWN: usize = 16;

/// What users read from the pooled metric that `value` is, if it is one.
fn summary(value: &Value) -> Option<Value> {
    let Value::Dict(entries) = value else { return None };
    let metric = Pooled::is_marked(entries).then(|| Pooled::from_value(value.clone()))?.ok()?;
    let fields = metric.summary().into_iter().filter(|(_, field)| *field != Value::None);
    Some(Value::dict(fields))
}

/// `value` with all elements of its arrays. Bytes are only described, and NaN and infinities are null.
pub(super) fn json(value: &Value) -> Json {
    to_json_with(value, &|part| summary(part).as_ref().map(json).or_else(|| elements(part)))
}

/// A row of a name and a text for each item in `value`, whose own name is `path`.
pub(super) fn rows(path: &str, value: &Value) -> Vec<[String; 2]> {
    let inner = |key: String, item| match path {
        "" => rows(&text::line(&key), item),
        _ => rows(&format!("{path}.{}", text::line(&key)), item),
    };
    let is_nested = |item: &Value| {
        matches!(item, Value::Dict(_) | Value::Tensor(_) | Value::List(_) | Value::Tuple(_))
    };
    if let Some(summary) = summary(value) {
        return rows(path, &summary);
    }
    let shown = match value {
        Value::Dict(entries) if !entries.is_empty() => {
            return entries.iter().flat_map(|(key, item)| inner(key.to_string(), item)).collect();
        }
        Value::List(items) | Value::Tuple(items) if items.iter().any(is_nested) => {
            return (0..)
                .zip(items)
                .flat_map(|(n, item): (u64, _)| inner(n.to_string(), item))
                .collect();
        }
        Value::List(items) | Value::Tuple(items) if items.len() > MOST_SHOWN => {
            format!("<{} items; --json has them>", items.len())
        }
        Value::Tensor(tensor) if tensor.spec().elements() > MOST_SHOWN => {
            format!("<{} {:?}; --json has it>", tensor.spec().dtype(), tensor.spec().shape())
        }
        Value::Float(number) => number.to_string(),
        other => text::line(&json(other).to_string()),
    };
    vec![[path.to_owned(), shown]]
}
