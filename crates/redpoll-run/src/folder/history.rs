//! Writes `rounds.jsonl`, which grows by whole lines, and mends it after a crash or an edit.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use encoding_rs::Encoding;
use redpoll_sys::{IoContext, Result, atomic, text};
use serde::de::IgnoredAny;

/// The version of a line.
pub(crate) const LINE_FORMAT: u64 = 1;
/// The version of a line under privacy, which lacks most fields.
pub(crate) const PRIVATE_LINE_FORMAT: u64 = 2;

/// Enough of a line to hold its round.
const HEAD: usize = 64;

/// Where the last whole line is, of those that are not blank.
pub(crate) fn last_line(file: &File) -> io::Result<Range<u64>> {
    let mut end = line_start(file, file.metadata()?.len())?;
    loop {
        let start = line_start(file, end.saturating_sub(1))?;
        if end == 0 || !head(file, start..end)?.trim_ascii().is_empty() {
            return Ok(start..end);
        }
        end = start;
    }
}

fn head(file: &File, line: Range<u64>) -> io::Result<Vec<u8>> {
    let mut head = vec![0; (line.end - line.start).min(HEAD as u64) as usize];
    file.read_exact_at(&mut head, line.start).map(|()| head)
}

/// The round of the first line at `path`, if that can be read.
pub(super) fn first_round(path: &Path) -> Option<u64> {
    let file = File::open(path).ok()?;
    round_of(&head(&file, 0..file.metadata().ok()?.len()).ok()?)
}

/// Adds `line`, which is that of `round`. A file that does not end with the round before is mended,
/// and this gives the warnings.
pub(super) fn append(path: &Path, round: u64, line: &str) -> Result<Vec<String>> {
    let appended = || {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let last = last_line(&file)?;
        let follows = last.end == file.metadata()?.len()
            && round_of(&head(&file, last.clone())?).map_or(round <= 1, |it| it + 1 == round);
        if follows {
            file.write_all_at(line.as_bytes(), last.end)?;
            atomic::sync(&file)?;
        }
        Ok(follows)
    };
    if appended().cannot("write", path)? { Ok(Vec::new()) } else { mend(path, round, line) }
}

/// Makes the file hold rounds up to `round` once each, in order, and end with that round's `line`.
/// Gives the warnings about what can't be put right.
pub(super) fn mend(path: &Path, round: u64, line: &str) -> Result<Vec<String>> {
    let file =
        File::options().read(true).append(true).create(true).open(path).cannot("open", path)?;
    let found = HistoryScan::of(&file, round).cannot("read", path)?;
    let mut warnings = Vec::new();
    if found.foreign > 0 {
        let aside = (1..).map(|n: u64| path.with_extension(format!("{n}.jsonl")));
        let aside = aside.into_iter().find(|aside| !aside.exists()).unwrap_or_default();
        atomic::write(&aside, |writer| io::copy(&mut File::open(path)?, writer))?;
        warnings.push(format!(
            "{} had {} lines that are damaged, or not of rounds 1 to {round} as in a copy made while the run was playing; it is mended, and the old file is kept as {}",
            text::path(path), found.foreign, text::path(&aside)
        ));
    }
    let lacks_last = !found.lines.contains_key(&round);
    if !found.is_tidy {
        atomic::write(path, |writer| {
            found.write_lines(&file, writer)?;
            writer.write_all(if lacks_last { line.as_bytes() } else { b"" })
        })?;
    } else if lacks_last {
        (&file)
            .write_all(line.as_bytes())
            .and_then(|()| atomic::sync(&file))
            .cannot("write", path)?;
    }
    let missing = || (1..round).filter(|number| !found.lines.contains_key(number));
    if let (Some(first), Some(last)) = (missing().next(), missing().next_back()) {
        let which = match missing().count() {
            1 => format!("round {first}"),
            count => format!("{count} rounds, from {first} to {last}"),
        };
        warnings.push(format!(
            "{} has lost {which}, which only a backup can bring back; the model and the training are not affected",
            text::path(path)
        ));
    }
    Ok(warnings)
}

/// Writes the lines of the history `from` up to that of `round` as the history `to`.
pub(super) fn copy_up_to(from: &Path, round: u64, to: &Path) -> Result<()> {
    let file = File::open(from).cannot("open", from)?;
    let found = HistoryScan::of(&file, round).cannot("read", from)?;
    atomic::write(to, |writer| found.write_lines(&file, writer))
}

/// What a history holds.
struct HistoryScan {
    /// Where each round's line is.
    lines: BTreeMap<u64, Range<u64>>,
    /// Whether there is nothing else, and they are in order.
    is_tidy: bool,
    /// How many whole lines are neither blank nor a committed round's whole record.
    foreign: usize,
}

impl HistoryScan {
    fn write_lines(&self, mut file: &File, writer: &mut impl Write) -> io::Result<()> {
        self.lines.values().try_for_each(|at| {
            file.seek(SeekFrom::Start(at.start))?;
            io::copy(&mut file.take(at.end - at.start), writer).map(drop)
        })
    }

    fn of(file: &File, last_round: u64) -> io::Result<Self> {
        let mut found = Self { lines: BTreeMap::new(), is_tidy: true, foreign: 0 };
        let (mut reader, mut start) = (BufReader::with_capacity(256 << 10, file), 0);
        let whole = line_start(file, file.metadata()?.len())?;
        let mut line = Vec::new();
        while start < whole {
            line.clear();
            let len = reader.read_until(b'\n', &mut line)?;
            if len == 0 {
                break;
            }
            let json = without_mark(&line);
            start += len as u64;
            let at = start - json.len() as u64..start;
            let round = round_of(&json[..json.len().min(HEAD)])
                .filter(|round| *round <= last_round)
                .filter(|_| serde_json::from_slice::<IgnoredAny>(json).is_ok());
            found.is_tidy &= json.len() == len;
            found.is_tidy &= round > found.lines.last_key_value().map(|(last, _)| *last);
            match round {
                Some(round) => drop(found.lines.entry(round).or_insert(at)),
                None => found.foreign += usize::from(!json.trim_ascii().is_empty()),
            }
        }
        // A line that a crash tore is dropped.
        found.is_tidy &= start == file.metadata()?.len();
        Ok(found)
    }
}

/// `line` without the byte-order mark that an editor may have put first.
pub(crate) fn without_mark(line: &[u8]) -> &[u8] {
    &line[Encoding::for_bom(line).map_or(0, |(_, len)| len)..]
}

fn round_of(head: &[u8]) -> Option<u64> {
    let head = String::from_utf8_lossy(head);
    let (_, rest) = head.split_once("\"round\":")?;
    rest.split(',').next()?.trim().parse().ok()
}

/// The offset after the last newline before `end`, or 0.
fn line_start(file: &File, mut end: u64) -> io::Result<u64> {
    let mut chunk = [0; 16 << 10];
    while end > 0 {
        let start = end.saturating_sub(chunk.len() as u64);
        let chunk = &mut chunk[..(end - start) as usize];
        file.read_exact_at(chunk, start)?;
        if let Some(at) = chunk.iter().rposition(|byte| *byte == b'\n') {
            return Ok(start + at as u64 + 1);
        }
        end = start;
    }
    Ok(0)
}
