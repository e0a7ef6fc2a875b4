//! Gives a user's own strategy a name.

use std::sync::Arc;

use redpoll_sys::text;
use redpoll_tensor::Model;

use super::custom::{Step, registry};
use super::spec::is_reserved;
use crate::{Error, Result, UserError};

/// Makes `name` a strategy in this process, in place of any that was registered under it before.
///
/// `options` are the numbers that `name:key=value` can set, with their defaults. The model that
/// `step` returns is rounded to the dtypes of the updates, and checked as they are.
pub fn register_strategy(
    name: &str,
    options: &[(&str, f64)],
    step: impl Fn(Step<'_>) -> Result<Model, UserError> + Send + Sync + 'static,
) -> Result<()> {
    if is_reserved(name) {
        return Err(Error::Invalid(format!("{name} is a built-in strategy: choose another name")));
    }
    let is_plain = |c: char| c.is_alphanumeric() || "-_.".contains(c);
    let mut words = options.iter().map(|(key, _)| *key).chain([name]);
    if let Some(word) = words.find(|word| word.is_empty() || !word.chars().all(is_plain)) {
        return Err(Error::Invalid(format!(
            "\"{}\" can't name a strategy or an option: use letters, digits, '-', '_' and '.'",
            text::line(word)
        )));
    }
    let options = options.iter().map(|(key, value)| (key.to_string(), *value)).collect();
    // The replaced strategy is dropped after the lock is released, since dropping it may run the
    // user's code.
    let _replaced = registry().insert(name.to_owned(), (options, Arc::new(step)));
    Ok(())
}
