//! `rounds.jsonl`, of which each line is read once.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use redpoll_sys::{Error, IoContext, Result, interrupt};

use super::record::Record;
use crate::folder::HISTORY;
use crate::folder::history::{last_line, without_mark};

const MAX_LINE: u64 = 4 << 30;
/// Enough of a line to hold its time or its model's hash, which tells it from the line of another run.
const HEAD: u64 = 64;

/// A run's history. Each question first catches up with the file; a line that is not whole yet waits.
#[derive(Default)]
pub struct History {
    path: PathBuf,
    /// The start of the last line that has been read.
    last_head: Vec<u8>,
    records: Vec<Record>,
    /// Where each record's line is.
    ranges: Vec<Range<u64>>,
    /// The last record, when the file had this stamp.
    last: Option<(FileStamp, Option<Record>)>,
}

/// A file's size, and when it was changed.
type FileStamp = (u64, Option<SystemTime>);

impl History {
    /// The history of the run in `out`.
    pub fn of(out: &Path) -> Self {
        Self { path: out.join(HISTORY), ..Self::default() }
    }

    fn open(&self) -> Result<Option<File>> {
        match std::fs::metadata(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Ok(found) if !found.is_file() => Err(self.invalid("not a regular file".into())),
            _ => File::open(&self.path).cannot("open", &self.path).map(Some),
        }
    }

    fn invalid(&self, why: String) -> Error {
        Error::Invalid(why).in_file(&self.path)
    }

    fn read(&self, file: &File, range: Range<u64>) -> Result<Vec<u8>> {
        if range.end - range.start > MAX_LINE {
            return Err(self.invalid("a line takes more than 4 GiB".into()));
        }
        let mut bytes = vec![0; (range.end - range.start) as usize];
        file.read_exact_at(&mut bytes, range.start).cannot("read", &self.path).map(|()| bytes)
    }

    /// The last round. It reads no others.
    pub fn last(&mut self) -> Result<Option<Record>> {
        let Some(file) = self.open()? else { return Ok(None) };
        let found = file.metadata().cannot("read", &self.path)?;
        let stamp = (found.len(), found.modified().ok());
        if let Some((_, last)) = self.last.as_ref().filter(|(then, _)| *then == stamp) {
            return Ok(last.clone());
        }
        let line = self.read(&file, last_line(&file).cannot("read", &self.path)?)?;
        let last = (!line.is_empty()).then(|| Record::parse(&line)).transpose();
        let last = last.map_err(|why| self.invalid(format!("its last line {why}")))?;
        Ok(self.last.insert((stamp, last)).1.clone())
    }

    /// All rounds, in order.
    pub fn records(&mut self) -> Result<&[Record]> {
        let Some(file) = self.open()? else { return Ok(&[]) };
        let len = file.metadata().cannot("read", &self.path)?.len();
        let last = self.ranges.last().cloned().unwrap_or_default();
        let head = last.start..last.end.min(last.start + HEAD);
        if len < last.end || self.read(&file, head)? != self.last_head {
            // Another run has the folder now, or this one has been restored from a backup.
            (self.last_head, self.records, self.ranges) = Default::default();
        }
        let end = self.ranges.last().map_or(0, |last| last.end);
        let (mut reader, mut line) = (BufReader::with_capacity(256 << 10, file), Vec::new());
        let mut at = reader.seek(SeekFrom::Start(end)).cannot("read", &self.path)?;
        loop {
            line.clear();
            let len = (&mut reader)
                .take(MAX_LINE)
                .read_until(b'\n', &mut line)
                .cannot("read", &self.path)? as u64;
            if !line.ends_with(b"\n") {
                return Ok(&self.records);
            }
            if !line.trim_ascii().is_empty() {
                let number = self.records.len() + 1;
                let record = Record::parse(&line)
                    .map_err(|why| self.invalid(format!("line {number} {why}")))?;
                if self.records.last().is_none_or(|last| last.round != record.round) {
                    self.records.push(record);
                    self.ranges.push(at..at + len);
                    self.last_head = line[..len.min(HEAD) as usize].to_vec();
                }
            }
            at += len;
            interrupt::check()?;
        }
    }

    /// The whole line of a round.
    pub fn line(&mut self, round: u64) -> Result<Option<String>> {
        let found = self.records()?.binary_search_by_key(&round, |record| record.round).ok();
        let Some((range, file)) = found.zip(self.open()?) else { return Ok(None) };
        let line = self.read(&file, self.ranges[range].clone())?;
        Ok(Some(String::from_utf8_lossy(without_mark(&line)).into()))
    }
}
