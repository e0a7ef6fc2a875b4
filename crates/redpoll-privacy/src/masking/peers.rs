//! Sites' names and keys, and their text: one line for each, as `redpoll identity` prints it.

use std::collections::BTreeMap;

use percent_encoding::{AsciiSet, CONTROLS, percent_decode_str, utf8_percent_encode};
use redpoll_sys::text;
use serde::{Deserialize, Serialize};

use super::identity::PublicKey;
use crate::bytes::Digest;
use crate::error::{Result, invalid};
use crate::hashing::FieldHasher;

const KEY_PREFIX: &str = "ed25519:";
/// What a name must not show as it is, so that it stays one word, and starts no comment, key or quote.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'#').add(b'%').add(b':').add(b'>');
/// What editors and mail leave in a text unseen. A name has these only in their encoded form.
const INVISIBLE: [char; 7] =
    ['\u{200b}', '\u{200c}', '\u{200d}', '\u{200e}', '\u{200f}', '\u{2060}', '\u{feff}'];

/// The key of each site.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Peers(BTreeMap<String, PublicKey>);

impl Peers {
    /// The line for one site.
    pub fn line(name: &str, key: &PublicKey) -> String {
        format!("{} {}", utf8_percent_encode(name, ESCAPED), Self::fingerprint(key))
    }

    /// A key as its line has it.
    pub fn fingerprint(key: &PublicKey) -> String {
        format!("{KEY_PREFIX}{}", key.to_hex())
    }

    /// Reads such lines. Empty ones are ignored, and so are what follows a `#` and a mail's `>`.
    pub fn parse(text: &str) -> Result<Self> {
        let mut peers = Self::default();
        for (number, line) in
            (1..).zip(text.replace("\r\n", "\n").replace(INVISIBLE, "").split(['\n', '\r']))
        {
            let line = line.split('#').next().unwrap_or_default();
            let line = line.trim_start_matches(|c: char| c == '>' || c.is_whitespace()).trim_end();
            if !line.is_empty() {
                let added = parse_line(line).and_then(|(name, key)| peers.add(&name, key));
                added.or_else(|why| invalid(format!("line {number}: {why}")))?;
            }
        }
        Ok(peers)
    }

    /// The text that [`Peers::parse`] reads.
    pub fn to_text(&self) -> String {
        self.iter().map(|(name, key)| Self::line(name, key) + "\n").collect()
    }

    /// Adds a site. Fails if its name has another key.
    pub fn add(&mut self, name: &str, key: PublicKey) -> Result<()> {
        let shown = text::line(name);
        redpoll_sys::names::check_name("a site's name", name).or_else(invalid)?;
        if self.key_of(name).is_some_and(|known| *known != key) {
            return invalid(format!("{shown} has two different keys"));
        }
        self.0.insert(name.into(), key);
        Ok(())
    }

    /// Gives a site this key, whichever it has had.
    pub fn replace(&mut self, name: &str, key: PublicKey) {
        self.0.insert(name.into(), key);
    }

    /// Fails if two names have one key, so that one site would count twice.
    pub fn check_distinct(&self) -> Result<()> {
        let mut names = BTreeMap::new();
        match self
            .iter()
            .find_map(|(name, key)| Some([names.insert(key, name)?, name].map(text::line)))
        {
            Some([one, other]) => invalid(format!("{one} and {other} have the same key")),
            None => Ok(()),
        }
    }

    /// The key of the site with this `name`.
    pub fn key_of(&self, name: &str) -> Option<&PublicKey> {
        self.0.get(name)
    }

    /// How many sites there are.
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Each site, in the order of the names.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &PublicKey)> {
        self.0.iter().map(|(name, key)| (name.as_str(), key))
    }

    /// The same at all sites that have the same peers.
    pub fn digest(&self) -> Digest {
        self.iter()
            .fold(FieldHasher::new("peers"), |hasher, (name, key)| hasher.bytes(name).bytes(key))
            .digest()
    }
}

fn parse_line(line: &str) -> Result<(String, PublicKey)> {
    let parts = line.rsplit_once(char::is_whitespace);
    let Some((name, digits)) =
        parts.and_then(|(name, key)| Some((name, key.strip_prefix(KEY_PREFIX)?)))
    else {
        return invalid(format!("it is not NAME {KEY_PREFIX}KEY, as `redpoll identity` prints it"));
    };
    if name.contains(KEY_PREFIX) {
        return invalid("it has two keys: give each site a line of its own");
    }
    let (name, mut key) =
        (percent_decode_str(name.trim()).decode_utf8_lossy(), PublicKey::default());
    match hex::decode_to_slice(digits, &mut key.0) {
        Ok(()) => Ok((name.into(), key)),
        Err(_) => invalid(format!("the key of {} is not 64 hexadecimal digits", text::line(&name))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_that_is_added_can_be_read_again() {
        let mut peers = Peers::default();
        for name in ["ed25519:c", "> d\u{feff}", " a\n#b%41 ", "\u{a0}é\u{2028}"] {
            peers.add(name, PublicKey::default()).unwrap();
        }
        assert!(peers.add("", PublicKey::default()).is_err());
        assert_eq!(Peers::parse(&peers.to_text()).unwrap(), peers);
        let pasted = peers.to_text().replace('\n', "\u{200b}\r\n> > \u{feff}");
        assert_eq!(Peers::parse(&pasted).unwrap(), peers);
    }
}
