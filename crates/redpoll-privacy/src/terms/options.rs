//! Reads a setting's text, `key=value,...`.

use std::str::FromStr;

use redpoll_sys::text;

use crate::error::{Result, invalid};

/// One `key=value` of the setting called `setting`.
pub struct GivenOption<'a> {
    setting: &'static str,
    /// Without spaces around it.
    pub key: &'a str,
    /// Without spaces around it, and empty if there is no `=`.
    pub value: &'a str,
}

/// The options in `given`. Fails if a key comes twice.
pub fn split<'a>(setting: &'static str, given: &'a str) -> Result<Vec<GivenOption<'a>>> {
    let mut options: Vec<GivenOption<'a>> = Vec::new();
    for part in given.split(',').filter(|part| !part.trim().is_empty()) {
        let (key, value) = part.split_once('=').unwrap_or((part, ""));
        let (key, value) = (key.trim(), value.trim());
        if options.iter().any(|earlier| earlier.key == key) {
            return invalid(format!("{setting}: {} is given twice", text::line(key)));
        }
        options.push(GivenOption { setting, key, value });
    }
    Ok(options)
}

impl GivenOption<'_> {
    /// The value as a whole number.
    pub fn count<T: FromStr>(&self) -> Result<T> {
        self.value.parse().or_else(|_| self.needs("a whole number"))
    }

    /// The value as a number.
    pub fn number(&self) -> Result<f64> {
        self.value.parse().or_else(|_| self.needs("a number"))
    }

    /// Fails, since the value is not `what` the key takes.
    pub fn needs<T>(&self, what: &str) -> Result<T> {
        let [key, value] = [self.key, self.value].map(text::line);
        invalid(format!("{}: {key} needs {what}, not \"{value}\"", self.setting))
    }

    /// Fails, since the key is none of the `known` ones.
    pub fn unknown(&self, known: &str) -> Result<()> {
        invalid(format!(
            "{} has no option {}; it takes {known}",
            self.setting,
            text::line(self.key)
        ))
    }
}
