//! `rounds.jsonl`, which only ever grows by whole lines.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// The version of a line.
pub(crate) const LINE_FORMAT: u64 = 1;

/// Where the last whole line is.
pub(crate) fn last_line(file: &File) -> io::Result<Range<u64>> {
    let end = line_start(file, file.metadata()?.len())?;
    Ok(line_start(file, end.saturating_sub(1))?..end)
}

/// Makes `line`, which is that of `round`, the file's last. A line that a crash tore is dropped.
pub(super) fn end_with(path: &Path, round: u64, line: &str) -> io::Result<()> {
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
    let Range { start, end } = last_line(&file)?;
    let mut head = vec![0; (end - start).min(64) as usize];
    file.read_exact_at(&mut head, start)?;
    match round_of(&String::from_utf8_lossy(&head)) {
        Some(last) if last == round => Ok(()),
        Some(last) if last > round => Err(io::Error::other(format!(
            "it goes on to round {last}, and the checkpoint is of round {round}"
        ))),
        _ => {
            file.set_len(end)?;
            file.write_all_at(line.as_bytes(), end)?;
            file.sync_data()
        }
    }
}

fn round_of(head: &str) -> Option<u64> {
    let (_, rest) = head.split_once("\"round\":")?;
    rest.split(',').next()?.trim().parse().ok()
}

/// The place after the last newline before `end`, or 0.
fn line_start(file: &File, mut end: u64) -> io::Result<u64> {
    let mut chunk = [0; 16 << 10];
    while end > 0 {
        let start = end.saturating_sub(chunk.len() as u64);
        let chunk = &mut chunk[..(end - start) as usize];
        file.read_exact_at(chunk, start)?;
        if let Some(place) = chunk.iter().rposition(|byte| *byte == b'\n') {
            return Ok(start + place as u64 + 1);
        }
        end = start;
    }
    Ok(0)
}
