//! `redpoll apps show`: prints an app's files so that nothing in them is hidden from the reader.
//!
//! Each line of a file has a mark in its first column, so no file can forge a heading.

use std::collections::BTreeMap;
use std::time::Duration;

use redpoll_privacy::masking::Peers;
use redpoll_sys::text;
use redpoll_worker::apps::{AppsFolder, StoredApp, short_digest};
use similar::TextDiff;

use crate::cli::Result;
use crate::cli::output::{self, counted, date};

type FileBytes = BTreeMap<String, Vec<u8>>;

pub(super) fn state_of(app: &StoredApp) -> &'static str {
    match (app.approval, &app.signature) {
        (Some(approval), _) if approval.is_approved => "approved",
        (Some(_), _) => "revoked",
        (None, Some(_)) => "signed",
        (None, None) => "waiting",
    }
}

/// Prints the app whose digest begins with `start`: every file if `whole`, and otherwise the changes
/// since the last approved app.
pub(super) fn show(folder: &AppsFolder, start: &str, whole: bool) -> Result {
    let app = folder.find(start)?;
    let offer = folder.read(&app)?;
    let name = app.identity.name.as_deref().map_or("none".into(), text::visible);
    let decided = app.approval.map_or(String::new(), |it| format!(" on {}", date(it.time)));
    output::print(format!("app      {}\nstate    {}{decided}", app.digest, state_of(&app)));
    output::print(format!("name     {name}\nversion  {}", text::visible(&app.identity.version)));
    output::print(format!(
        "entry    {}\nfolder   {}",
        app.manifest.entry,
        text::path(&folder.files_of(&app.digest))
    ));
    app.signature
        .iter()
        .for_each(|it| output::print(format!("signer   {}", Peers::fingerprint(&it.signer))));
    let before = if whole { None } else { last_approved(folder, &app)? };
    let Some((base, old)) = before else {
        offer.files().iter().for_each(|(name, bytes)| print_file(name, "", None, bytes));
        return Ok(());
    };
    output::print(format!(
        "\nChanges since the approved app {}; --all prints every file.",
        short_digest(&base.digest)
    ));
    if base.manifest.entry != app.manifest.entry {
        output::print(format!("\n== the entry was {}", base.manifest.entry));
    }
    for name in old.keys().filter(|name| !offer.files().contains_key(*name)) {
        output::print(format!("\n== {name}: removed"));
    }
    for (name, bytes) in offer.files() {
        match old.get(name) {
            Some(then) if then == bytes => output::print(format!("\n== {name}: unchanged")),
            Some(then) => print_file(name, "changed, ", Some(then), bytes),
            None => print_file(name, "new, ", None, bytes),
        }
    }
    Ok(())
}

/// The app of the same study that was approved last, with its files, unless `app` is approved itself.
fn last_approved(folder: &AppsFolder, app: &StoredApp) -> Result<Option<(StoredApp, FileBytes)>> {
    let approved_at = |it: &StoredApp| it.approval.filter(|it| it.is_approved).map(|it| it.time);
    let mut others = folder.list()?.0;
    others.retain(|it| {
        approved_at(it).is_some()
            && approved_at(app).is_none()
            && it.identity.name == app.identity.name
    });
    let last = others
        .into_iter()
        .max_by(|a, b| approved_at(a).unwrap_or(0.0).total_cmp(&approved_at(b).unwrap_or(0.0)));
    // An app whose files were edited after its approval can't serve as the base of a diff.
    Ok(last.and_then(|base| folder.read(&base).ok().map(|offer| (base, offer.files().clone()))))
}

/// The lines of a text file, with each character that can't be seen as an escape between « and ».
fn visible_lines(bytes: &[u8]) -> Vec<String> {
    let line = |line: &[u8]| {
        let line = line.strip_suffix(b"\r\n").or(line.strip_suffix(b"\n")).unwrap_or(line);
        let part = |it: std::str::Utf8Chunk<'_>| {
            let marked = |c: char| match text::visible(c.encode_utf8(&mut [0; 4])) {
                escape if escape.len() > c.len_utf8() || c == '«' => {
                    format!("«{}»", c.escape_default())
                }
                plain => plain,
            };
            let invalid = it.invalid().iter().map(|byte| format!("«\\x{byte:02x}»"));
            it.valid().chars().map(marked).chain(invalid).collect::<String>()
        };
        // For Python, a carriage return alone starts a line too.
        let pieces = line.split_inclusive(|byte| *byte == b'\r');
        let pieces: Vec<String> =
            pieces.map(|piece| piece.utf8_chunks().map(part).collect()).collect();
        if pieces.is_empty() { vec![String::new()] } else { pieces }
    };
    bytes.split_inclusive(|byte| *byte == b'\n').flat_map(line).collect()
}

/// Whether Python is told to read these `lines` in another encoding than the one in which they are shown.
fn has_other_encoding(lines: &[String]) -> bool {
    let comments = lines
        .iter()
        .take(2)
        .filter_map(|line| line.split_once('#'))
        .map(|(_, it)| it.to_lowercase());
    comments.into_iter().any(|comment| {
        let mut declared = ["coding:", "coding="]
            .into_iter()
            .flat_map(|word| comment.split(word).skip(1).collect::<Vec<_>>());
        declared.any(|name| {
            !["utf-8", "utf8", "ascii"].iter().any(|it| name.trim_start().starts_with(it))
        })
    })
}

fn print_file(name: &str, how: &str, old: Option<&[u8]>, bytes: &[u8]) {
    output::print(format!("\n== {name}: {how}{}", counted(bytes.len(), "byte")));
    if bytes.contains(&0) {
        return output::print(
            "!! This file is not text, and is not shown. It may hold code all the same.",
        );
    }
    let lines = visible_lines(bytes);
    if has_other_encoding(&lines) {
        output::print(
            "!! This file declares another encoding than UTF-8, so Python may read other code than you see.",
        );
    }
    let Some(old) = old.filter(|old| !old.contains(&0)).map(visible_lines) else {
        return output::print(
            lines.iter().map(|line| format!("| {line}")).collect::<Vec<_>>().join("\n"),
        );
    };
    if old == lines {
        return output::print("!! Only its line ends differ.");
    }
    let [old, new] =
        [&old, &lines].map(|lines| lines.iter().map(String::as_str).collect::<Vec<_>>());
    let diff = TextDiff::configure().timeout(Duration::from_secs(5)).diff_slices(&old, &new);
    for hunk in diff.unified_diff().iter_hunks() {
        output::print(hunk.header());
        hunk.iter_changes()
            .for_each(|change| output::print(format!("{} {}", change.tag(), change.value())));
    }
}
