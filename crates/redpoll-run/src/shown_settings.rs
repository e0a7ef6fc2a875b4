//! A run's settings as short texts by name, so that runs can be listed and compared.

use std::collections::BTreeMap;

use redpoll_privacy::terms::PrivacyTerms;
use redpoll_tensor::json::to_json_with;
use redpoll_tensor::{Dict, Value};
use serde_json::Value as Json;

const MAX_ENTRIES: usize = 200;
const MAX_CHARACTERS: usize = 200;

/// `settings`, as a checkpoint has them, with the rest. Each entry of the config is `config.KEY`.
/// Under privacy the clients are left out.
pub(crate) fn shown_settings(
    settings: &Dict,
    seed: u64,
    strategy: &str,
    terms: &PrivacyTerms,
) -> BTreeMap<String, String> {
    let mut shown = BTreeMap::from([
        ("seed".to_owned(), seed.to_string()),
        ("strategy".to_owned(), shortened(strategy.to_owned())),
    ]);
    shown.extend(terms.secure.map(|it| ("secure".to_owned(), it.to_string())));
    shown.extend(terms.privacy.as_ref().map(|it| ("privacy".into(), shortened(it.to_string()))));
    for (name, value) in settings {
        match (name.to_string(), value) {
            (name, _) if name == "clients" && terms.privacy.is_some() => {}
            (name, Value::Dict(entries)) => {
                let entries = entries.iter().take(MAX_ENTRIES);
                shown.extend(
                    entries.map(|(key, it)| (shortened(format!("{name}.{key}")), text_of(it))),
                );
            }
            (_, Value::None) => {}
            (_, Value::List(items)) if items.is_empty() => {}
            (name, Value::List(items)) => {
                let texts = items
                    .iter()
                    .filter_map(|it| if let Value::Str(text) = it { Some(&**text) } else { None });
                shown.insert(name, shortened(texts.collect::<Vec<_>>().join(", ")));
            }
            (name, Value::Str(text)) => _ = shown.insert(name, shortened(text.clone())),
            (name, other) => _ = shown.insert(name, text_of(other)),
        }
    }
    shown
}

/// `value` as `--config` takes it: as JSON, or as bare text if that can't be taken for JSON.
fn text_of(value: &Value) -> String {
    let not_finite = |part: &Value| {
        part.as_f64().filter(|number| !number.is_finite()).map(|number| number.to_string().into())
    };
    shortened(match to_json_with(value, &not_finite) {
        Json::String(text) if serde_json::from_str::<Json>(&text).is_err() => text,
        other => other.to_string(),
    })
}

/// The start of a long text, and a hash that still tells it from other texts.
fn shortened(text: String) -> String {
    match text.char_indices().nth(MAX_CHARACTERS) {
        Some((end, _)) => {
            format!("{}… (hash {})", &text[..end], &blake3::hash(text.as_bytes()).to_hex()[..8])
        }
        None => text,
    }
}
