//! Users' text: decodes it from files, and escapes it so that it can't control a terminal or forge
//! a line of a log.

use std::borrow::Cow;
use std::path::Path;

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};

/// The text in a file's `bytes`, without any byte-order mark, and the name of its encoding.
///
/// A byte-order mark decides, and valid UTF-8 is UTF-8. Any other name than `UTF-8`, `UTF-16LE` or
/// `UTF-16BE` is chardetng's guess, which a caller should mention if the text makes no sense.
pub fn decode(bytes: &[u8]) -> (Cow<'_, str>, &'static str) {
    // chardetng takes a region as a top-level domain. This one has it prefer Windows-1252.
    const WESTERN_EUROPE: &[u8] = b"fr";
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(bytes, true);
    let (text, encoding, _) =
        detector.guess(Some(WESTERN_EUROPE), Utf8Detection::Allow).decode(bytes);
    (text, encoding.name())
}

/// `text` on one line, with its control characters escaped.
pub fn line(text: &str) -> String {
    escape(text, char::is_control)
}

/// `text` with its control characters escaped, but for newlines and tabs.
pub fn block(text: &str) -> String {
    escape(text, |c| c.is_control() && c != '\n' && c != '\t')
}

/// `text` on one line, for someone who must be sure of what it says. Characters that can't be seen,
/// or that change the direction of writing, are escaped too.
pub fn visible(text: &str) -> String {
    escape(text, |c| c != '\t' && is_hidden(c))
}

/// Whether a reader can't tell from the screen that `c` is there, or which character it is.
pub fn is_hidden(c: char) -> bool {
    // Unicode counts these blanks as letters or as symbols.
    const BLANKS: [char; 5] = ['\u{115f}', '\u{1160}', '\u{2800}', '\u{3164}', '\u{ffa0}'];
    c.is_control() || BLANKS.contains(&c) || !c.is_ascii() && c.escape_debug().len() > 1
}

/// `path` on one line.
pub fn path(path: &Path) -> String {
    line(&path.to_string_lossy())
}

/// The sort key of a roster's names: shorter first, then by their bytes, so 9 comes before 10.
pub fn name_order(name: &str) -> (usize, &str) {
    (name.len(), name)
}

/// The first few of `names`, separated by commas.
pub fn some_of<S: AsRef<str>>(names: &[S]) -> String {
    first_of(names, 5)
}

/// Up to `most` of `names`, separated by commas.
pub fn first_of<S: AsRef<str>>(names: &[S], most: usize) -> String {
    let shown: Vec<_> = names.iter().take(most).map(|name| line(name.as_ref())).collect();
    shown.join(", ") + if names.len() > most { ", ..." } else { "" }
}

fn escape(text: &str, is_unsafe: impl Fn(char) -> bool) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unsafe(c) {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}
