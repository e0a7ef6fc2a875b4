//! Warns of a command-line value that is read as text, but looks like a number, a list or a dict.

use clap::ArgMatches;
use redpoll_sys::text;
use serde_json::Value as Json;
use tracing::warn;

use super::output::shell_quoted;
use super::values::parse_value;
use crate::Value;

/// What `parse_value` reads as infinity, for which JSON has no word.
const INFINITY: &str = "1.0e999";

/// Looks at each KEY=VALUE that the command was given.
pub(super) fn warn_of_entries(line: &ArgMatches) {
    let Some((_, arguments)) = line.subcommand() else { return };
    for name in ["config", "set"] {
        for entry in arguments.try_get_raw(name).into_iter().flatten().flatten() {
            warn_of_entry(&format!("--{name}"), &entry.to_string_lossy());
        }
    }
}

fn warn_of_entry(flag: &str, entry: &str) {
    let is_json = serde_json::from_str::<Json>(entry).is_ok();
    let Some((key, value)) = entry.split_once('=').filter(|_| !is_json) else { return };
    let argument =
        |key: &str, value: &str| format!("{flag} {}", shell_quoted(&format!("{key}={value}")));
    let respelt = |&(key, value): &(&str, &str)| {
        argument(key.trim(), json_spelling(value).as_deref().unwrap_or(value.trim()))
    };
    if key.trim() != key {
        let (given, advice) = (argument(key, value), respelt(&(key, value)));
        warn!("{given} sets the key {key:?}, with its spaces: write {advice}");
    } else if let Some(entries) = several_entries(key, value).filter(|_| is_read_as_text(value)) {
        let flags: Vec<_> = entries.iter().map(respelt).collect();
        let advice = format!("for several entries, write {}", flags.join(" "));
        warn_of_text(value, &advice, |value| argument(key, value));
    } else {
        warn_of_value(value, |value| argument(key, value));
    }
}

/// Warns if `value` is read as text by mistake. `argument` writes a value with its flag.
pub(super) fn warn_of_value(value: &str, argument: impl Fn(&str) -> String) {
    let is_a_number = |word: &str| word.trim().parse::<f64>().is_ok();
    let is_unclosed = value.starts_with(['[', '{']) && !value.contains([']', '}']);
    let advice = match json_spelling(value) {
        _ if !is_read_as_text(value) => return,
        Some(spelling) => format!("you may mean {}", argument(&spelling)),
        None if value.trim().parse().is_ok_and(f64::is_nan) => {
            "NaN has no spelling, so convert the text where it is used".into()
        }
        None if value.contains(',') && value.split_terminator(',').all(is_a_number) => {
            "a number has a point and no comma, as 0.1 does, and a list has brackets, as [1, 2] does".into()
        }
        None if value.strip_prefix('=').is_some_and(is_a_number) => "one = is enough".into(),
        None if is_unclosed || is_enclosed(value, '[', ']') || is_enclosed(value, '{', '}') => {
            r#"a list or a dict must be JSON, as [0.1, "a"] and {"a": true} are"#.into()
        }
        None => return,
    };
    warn_of_text(value, &advice, argument);
}

fn warn_of_text(value: &str, advice: &str, argument: impl Fn(&str) -> String) {
    let (given, quoted) = (argument(value), argument(&Json::from(value).to_string()));
    let warning = format!("{given} is read as text: {advice}\n  if text is meant, write {quoted}");
    warn!("{}", text::block(&warning));
}

fn is_read_as_text(value: &str) -> bool {
    matches!(parse_value(value), Value::Str(text) if text == value)
}

fn is_enclosed(value: &str, open: char, close: char) -> bool {
    value.trim().strip_prefix(open).is_some_and(|rest| rest.ends_with(close))
}

/// The entries of `lr=0.1 epochs=2`, as Flower takes them, or of `lr=0.1,epochs=2`.
fn several_entries<'a>(key: &'a str, value: &'a str) -> Option<Vec<(&'a str, &'a str)>> {
    let (mut quote, mut depth) = (None, 0);
    let separates = |c: char| {
        match (quote, c) {
            (Some(open), _) if c == open => quote = None,
            (None, '"' | '\'') => quote = Some(c),
            (None, '[' | '{' | '(') => depth += 1,
            (None, ']' | '}' | ')') => depth -= 1,
            _ => {}
        }
        quote.is_none() && depth == 0 && (c.is_whitespace() || c == ',')
    };
    let mut words = value.split(separates).filter(|word| !word.is_empty());
    let first = words.next()?;
    // Text such as CN=a,O=b has commas of its own.
    if is_read_as_text(first) && !value.contains(char::is_whitespace) {
        return None;
    }
    let is_name = |name: &str| {
        !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c))
    };
    let others = words.map(|word| word.split_once('=').filter(|(name, _)| is_name(name)));
    let entries = [Some((key, first))].into_iter().chain(others).collect::<Option<Vec<_>>>()?;
    (entries.len() > 1).then_some(entries)
}

/// The JSON for what `value` means in Python or in a shell, unless it is plain text.
pub(super) fn json_spelling(value: &str) -> Option<String> {
    let value = value.trim();
    let is_a_tuple = is_enclosed(value, '(', ')') && value.contains(',');
    let is_a_literal = is_a_tuple
        || [('[', ']'), ('{', '}'), ('\'', '\'')].iter().any(|&(a, z)| is_enclosed(value, a, z));
    match value.parse::<f64>() {
        Ok(f64::INFINITY) => Some(INFINITY.into()),
        Ok(f64::NEG_INFINITY) => Some(format!("-{INFINITY}")),
        _ if is_a_literal => literal(value).map(|json| json.to_string()),
        _ => scalar(value).map(|json| json.to_string()),
    }
}

/// The finite number or the truth value that `word` is, in any usual spelling.
fn scalar(word: &str) -> Option<Json> {
    // As in 1_000, but not as in a name such as 2024_05_01.
    let is_grouped = word.split('_').skip(1).all(|group| group.len() == 3);
    let digits = if is_grouped { word.replace('_', "") } else { word.into() };
    let float = || Some(serde_json::Number::from_f64(digits.parse().ok()?)?.into());
    let truth = || word.to_lowercase().parse::<bool>().ok().map(Json::from);
    digits.parse::<i64>().ok().map(Json::from).or_else(float).or_else(truth)
}

/// Reads Python's lists, tuples, dicts and strings, and the words whose quotes a shell has removed.
fn literal(mut rest: &str) -> Option<Json> {
    const MARKS: &[char] = &['[', ']', '{', '}', '(', ')', ',', ':'];
    let mut json = String::new();
    while let Some(first) = rest.chars().next() {
        let len = match first {
            '\'' | '"' => rest[1..].find(first)? + 2,
            _ => rest.find(MARKS).unwrap_or(rest.len()).max(1),
        };
        let token;
        (token, rest) = (rest[..len].trim_end(), rest[len..].trim_start());
        let is_a_key = rest.starts_with(':');
        json += &match first {
            ',' if rest.starts_with([']', '}', ')']) => continue,
            '(' => "[".into(),
            ')' => "]".into(),
            _ if MARKS.contains(&first) => token.into(),
            '\'' | '"' => Json::from(&token[1..len - 1]).to_string(),
            _ if is_a_key => Json::from(token).to_string(),
            _ if token == "None" || token == "null" => "null".into(),
            // Within a list, infinity and NaN have no spelling.
            _ if token.parse().is_ok_and(|number: f64| !number.is_finite()) => return None,
            _ => scalar(token).unwrap_or(token.into()).to_string(),
        };
    }
    serde_json::from_str(&json).ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_suggested_spelling_is_never_misread_itself(
            value in r#"[\[{('1]?([\[\]{}(),:'" =._1aé-]|inf|True|None){0,12}[\]})']?"#,
        ) {
            several_entries("key", &value);
            prop_assert!(json_spelling(&value).is_none_or(|spelling| !is_read_as_text(&spelling)));
        }
    }
}
