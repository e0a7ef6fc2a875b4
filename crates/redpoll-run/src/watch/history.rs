//! `rounds.jsonl`, of which each line is read once.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use redpoll_aggregate::Metrics;
use redpoll_sys::{Error, IoContext, Result, interrupt};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::folder::HISTORY;
use crate::folder::history::{PRIVATE_LINE_FORMAT, last_line};

const MAX_LINE: u64 = 4 << 30;
/// Enough of the first line to hold its time, which tells one run from the next in the same folder.
const FIRST_BYTES: u64 = 64;

/// A committed round, in brief. Under privacy, its times and counts are 0.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Record {
    /// Its number.
    pub round: u64,
    /// When it was committed, in Unix seconds.
    pub time: f64,
    /// How long it took.
    pub seconds: f64,
    /// The seconds on the simulated clock at its end, if it has one.
    pub clock: Option<f64>,
    /// The samples of its updates together.
    pub samples: u64,
    /// As in `Round`. The first release has not counted them.
    pub bytes_up: Option<u64>,
    /// Likewise.
    pub bytes_down: Option<u64>,
    /// How many clients' updates were combined.
    pub clients: usize,
    /// How many failed.
    pub failures: usize,
    /// The round's metrics. One that was not finite is NaN.
    pub metrics: Metrics,
    /// The ε that the run had spent by its end, as in `Round::epsilon`.
    pub epsilon: Option<f64>,
    /// Under privacy, the SHA-256 of its model's file.
    #[doc(hidden)]
    pub model_sha256: Option<String>,
}

#[derive(Deserialize)]
struct PrivateLine {
    round: u64,
    model_sha256: String,
    epsilon: f64,
    metrics: BTreeMap<String, Option<f64>>,
}

#[derive(Deserialize)]
struct HistoryLine {
    round: u64,
    time: f64,
    seconds: f64,
    clock: Option<f64>,
    epsilon: Option<f64>,
    samples: u64,
    bytes_up: Option<u64>,
    bytes_down: Option<u64>,
    clients: Vec<IgnoredAny>,
    failures: BTreeMap<String, IgnoredAny>,
    metrics: BTreeMap<String, Option<f64>>,
}

fn parse(line: &[u8]) -> Result<Record, String> {
    let head = String::from_utf8_lossy(&line[..line.len().min(32)]);
    let format = head
        .strip_prefix("{\"format\":")
        .and_then(|rest| rest.split(',').next()?.trim().parse().ok());
    if let Some(format) = format.filter(|format: &u64| *format > PRIVATE_LINE_FORMAT) {
        return Err(format!("has version {format}: upgrade Redpoll"));
    }
    let damaged = |error: serde_json::Error| format!("is damaged at column {}", error.column());
    let numbers = |metrics: BTreeMap<String, Option<f64>>| {
        metrics.into_iter().map(|(name, value)| (name, value.unwrap_or(f64::NAN))).collect()
    };
    if format == Some(PRIVATE_LINE_FORMAT) {
        let line: PrivateLine = serde_json::from_slice(line).map_err(damaged)?;
        let (time, seconds, clock, samples, bytes_up, bytes_down, clients, failures) =
            Default::default();
        let (round, metrics) = (line.round, numbers(line.metrics));
        let (epsilon, model_sha256) = (Some(line.epsilon), Some(line.model_sha256));
        return Ok(Record {
            round,
            time,
            seconds,
            clock,
            samples,
            bytes_up,
            bytes_down,
            clients,
            failures,
            metrics,
            epsilon,
            model_sha256,
        });
    }
    let line: HistoryLine = serde_json::from_slice(line).map_err(damaged)?;
    let HistoryLine { round, time, seconds, clock, samples, bytes_up, bytes_down, epsilon, .. } =
        line;
    let (clients, failures, metrics) =
        (line.clients.len(), line.failures.len(), numbers(line.metrics));
    Ok(Record {
        round,
        time,
        seconds,
        clock,
        samples,
        bytes_up,
        bytes_down,
        clients,
        failures,
        metrics,
        epsilon,
        model_sha256: None,
    })
}

/// A run's history. Each question first catches up with the file; a line that is not whole yet waits.
#[derive(Default)]
pub struct History {
    path: PathBuf,
    first_bytes: Vec<u8>,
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
        let last = (!line.is_empty()).then(|| parse(&line)).transpose();
        let last = last.map_err(|why| self.invalid(format!("its last line {why}")))?;
        Ok(self.last.insert((stamp, last)).1.clone())
    }

    /// All rounds, in order.
    pub fn records(&mut self) -> Result<&[Record]> {
        let Some(file) = self.open()? else { return Ok(&[]) };
        let len = file.metadata().cannot("read", &self.path)?.len();
        let (first_bytes, read) =
            (self.read(&file, 0..len.min(FIRST_BYTES))?, |all: &[Range<u64>]| {
                all.last().map_or(0, |last| last.end)
            });
        if first_bytes != self.first_bytes || len < read(&self.ranges) {
            (self.first_bytes, self.records, self.ranges) = (first_bytes, Vec::new(), Vec::new());
        }
        let (mut reader, mut line) = (BufReader::with_capacity(256 << 10, file), Vec::new());
        let mut at = reader.seek(SeekFrom::Start(read(&self.ranges))).cannot("read", &self.path)?;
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
                let record =
                    parse(&line).map_err(|why| self.invalid(format!("line {number} {why}")))?;
                if self.records.last().is_none_or(|last| last.round != record.round) {
                    self.records.push(record);
                    self.ranges.push(at..at + len);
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
        Ok(Some(String::from_utf8_lossy(&self.read(&file, self.ranges[range].clone())?).into()))
    }
}
