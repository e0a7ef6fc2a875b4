//! The pooled metrics that the page plots for a round, read back from the history.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use redpoll_aggregate::pooled::Pooled;
use redpoll_run::watch::History;
use redpoll_tensor::json::{elements, to_json_with};
use redpoll_tensor::{Tensor, Value};
use serde_json::{Value as Json, json};

use crate::http_error::HttpError;

/// The most pooled metrics that are looked at, the latest first.
const MAX_POOLED: usize = 48;

/// Each pooled metric that has a plot, as of the last round up to `round` that has measured it.
pub(crate) fn plots(history: &mut History, round: u64) -> Result<Vec<Json>, HttpError> {
    let mut latest = BTreeMap::new();
    for record in history.records()?.iter().rev().filter(|record| record.round <= round) {
        for name in record.pooled() {
            if latest.len() < MAX_POOLED && !latest.contains_key(name) {
                latest.insert(name.clone(), record.round);
            }
        }
    }
    let (mut lines, mut plots) = (BTreeMap::<u64, Json>::new(), Vec::new());
    for (name, round) in latest {
        let line = match lines.entry(round) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                new.insert(serde_json::from_str(&history.line(round)?.unwrap_or("{}".into()))?)
            }
        };
        if let Some(metric) = read(&line["pooled"][&name]) {
            let summary = to_json_with(&Value::dict(metric.summary()), &elements);
            plots.push(
                json!({"name": name, "round": round, "kind": metric.kind(), "summary": summary}),
            );
        }
    }
    Ok(plots)
}

/// The metric that a line has as `fields`. `None` if it is damaged, or is made of sums, which have no plot.
fn read(fields: &Json) -> Option<Pooled> {
    let field = |(name, json): (&String, &Json)| {
        let value = match (name.as_str(), json) {
            ("classes" | "labels", Json::Array(labels)) => {
                Value::List(labels.iter().map(scalar).collect::<Option<_>>()?)
            }
            ("edges", Json::Array(edges)) => {
                // JSON has null for an infinity, and edges rise.
                let infinity = |index| if index == 0 { f64::NEG_INFINITY } else { f64::INFINITY };
                let edge = |(index, edge): (usize, &Json)| edge.as_f64().unwrap_or(infinity(index));
                let edges: Vec<_> = edges.iter().enumerate().map(edge).collect();
                Value::Tensor(Tensor::new(&[edges.len()], edges).ok()?)
            }
            (_, Json::Array(rows)) => {
                let cells = rows.iter().flat_map(|row| {
                    row.as_array().map_or(std::slice::from_ref(row), Vec::as_slice)
                });
                let counts: Vec<_> = cells.map(Json::as_i64).collect::<Option<_>>()?;
                Value::Tensor(Tensor::new(&[counts.len()], counts).ok()?)
            }
            (_, other) => scalar(other)?,
        };
        Some((name.clone(), value))
    };
    let fields: Vec<_> = fields.as_object()?.iter().map(field).collect::<Option<_>>()?;
    let metric = Pooled::from_value(Value::dict(fields)).ok();
    metric.filter(|it| !matches!(it, Pooled::Sum(_) | Pooled::Moments(_)))
}

fn scalar(json: &Json) -> Option<Value> {
    match json {
        Json::Bool(value) => Some((*value).into()),
        Json::String(text) => Some(text.as_str().into()),
        other => other.as_i64().map(Value::Int),
    }
}
