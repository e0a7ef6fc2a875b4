//! Merges a resumed run's config with the given one, and lists what has changed.

use std::collections::HashSet;

use redpoll_sys::text;
use redpoll_tensor::json::to_json;
use redpoll_tensor::{Dict, Value};
use serde_json::Value as Json;

/// A warning spells out a list of at most this many items.
const LONGEST_LIST: usize = 10;

/// The config of a resumed run: the `saved` one, with its assignments, except where what the run
/// is `given` now differs from what it was given `then`.
pub(crate) fn resumed(mut saved: Dict, then: &Dict, given: &Dict) -> Dict {
    saved.retain(|key, _| given.contains_key(key) || !then.contains_key(key));
    for (key, value) in given {
        if !then.get(key).is_some_and(|old| old.is_identical(value)) {
            saved.insert(key.clone(), value.clone());
        }
    }
    saved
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
            [old, new] if old.is_identical(new) => {}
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

/// Describes one changed setting, for a warning. If the setting is a long list, such as a roster,
/// the description names only the items that were added or removed.
pub(crate) fn describe(name: &str, from: &Json, to: &Json) -> String {
    if let (Json::Array(old), Json::Array(new)) = (from, to)
        && old.len().max(new.len()) > LONGEST_LIST
    {
        let differences = [("gained", only_in(new, old)), ("lost", only_in(old, new))];
        let differences: Vec<_> = (differences.iter().filter(|(_, items)| !items.is_empty()))
            .map(|(verb, items)| format!("{verb} {} ({})", items.len(), text::some_of(items)))
            .collect();
        return match differences.is_empty() {
            true => format!("{name} has the same items, reordered or repeated"),
            false => format!("{name} has {}", differences.join(" and ")),
        };
    }
    let show = |value: &Json| match value {
        Json::Array(items) if items.len() > LONGEST_LIST => format!("a list of {}", items.len()),
        Json::Null => "not set".into(),
        _ => value.to_string(),
    };
    format!("{name} was {} and is now {}", show(from), show(to))
}

/// The items of `list` that `other` lacks, as JSON.
fn only_in(list: &[Json], other: &[Json]) -> Vec<String> {
    let other: HashSet<_> = other.iter().collect();
    list.iter().filter(|item| !other.contains(item)).map(Json::to_string).collect()
}
