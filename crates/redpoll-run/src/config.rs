//! Merges a resumed run's config with the given one, and lists what has changed.

use redpoll_tensor::json::to_json;
use redpoll_tensor::{Dict, Value};
use serde_json::Value as Json;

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
