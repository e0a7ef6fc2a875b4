//! The names of fused tasks. They are those that Dask gives, so that its dashboards group them.

use std::collections::BTreeSet;

/// Longer names are cut here, and end in a checksum.
const LONGEST: usize = 115;

/// The name for a task called `last` that has taken in `others`: their kinds, then its own name.
pub fn fused_name<'a>(others: impl IntoIterator<Item = &'a str>, last: &str) -> String {
    let (mut kinds, mut previous) = (BTreeSet::new(), None);
    for name in others {
        if previous.replace(name) != Some(name) {
            kinds.insert(kind(name));
        }
    }
    kinds.remove(&kind(last));
    let name = kinds.into_iter().map(|kind| kind + "-").collect::<String>() + last;
    match name.char_indices().nth(LONGEST) {
        Some((end, _)) => format!("{}-{:08x}", &name[..end], crc32fast::hash(name.as_bytes())),
        None => name,
    }
}

/// A name's leading words, without the numbers and tokens that follow them.
fn kind(name: &str) -> String {
    let mut words = name.split('-');
    let first = words.next().unwrap_or_default();
    let mut kind = match first.chars().next() {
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
    words.take_while(is_word).for_each(|word| kind.extend(["-", word]));
    if kind.len() == 32 && kind.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')) {
        return "data".into();
    }
    if kind.starts_with('<') {
        let path = kind.trim_matches(['<', '>']).split_whitespace().next();
        kind = path.and_then(|path| path.rsplit('.').next()).unwrap_or_default().to_owned();
    }
    if kind.is_empty() { "Other".into() } else { kind }
}
