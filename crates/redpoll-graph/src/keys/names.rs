//! Names fused tasks as Dask does, so that its dashboards group them.

use std::collections::BTreeSet;

/// Longer names are cut here, and end in a checksum.
const LONGEST: usize = 115;

/// The name for the task `last` once `others` are merged into it: their prefixes, then `last`.
pub fn fused_name<'a>(others: impl IntoIterator<Item = &'a str>, last: &str) -> String {
    let (mut prefixes, mut previous) = (BTreeSet::new(), None);
    for name in others {
        if previous.replace(name) != Some(name) {
            prefixes.insert(prefix(name));
        }
    }
    prefixes.remove(&prefix(last));
    let name = prefixes.into_iter().map(|prefix| prefix + "-").collect::<String>() + last;
    match name.char_indices().nth(LONGEST) {
        Some((end, _)) => format!("{}-{:08x}", &name[..end], crc32fast::hash(name.as_bytes())),
        None => name,
    }
}

/// A name's leading words, without the numbers and tokens that follow them.
fn prefix(name: &str) -> String {
    let mut words = name.split('-');
    let first = words.next().unwrap_or_default();
    let mut prefix = match first.chars().next() {
        Some(letter) if letter.is_alphabetic() => first,
        Some(_) => {
            first.split(',').next().unwrap_or(first).trim_matches(['_', '\'', '(', ')', '"'])
        }
        None => return "Other".into(),
    }
    .to_owned();
    let may_be_token = |word: &str| word.len() == 8 && word.starts_with(|c| matches!(c, 'a'..='f'));
    let is_word = |word: &&str| {
        !word.is_empty() && word.chars().all(char::is_alphabetic) && !may_be_token(word)
    };
    words.take_while(is_word).for_each(|word| prefix.extend(["-", word]));
    if prefix.len() == 32 && prefix.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')) {
        return "data".into();
    }
    if prefix.starts_with('<') {
        let path = prefix.trim_matches(['<', '>']).split_whitespace().next();
        prefix = path.and_then(|path| path.rsplit('.').next()).unwrap_or_default().to_owned();
    }
    if prefix.is_empty() { "Other".into() } else { prefix }
}
