//! `tensorboard/`: the history's numbers as an event file that TensorBoard reads.
//!
//! The file's bytes follow from the history alone, so after a crash it is completed with no round twice.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use prost::Message;
use redpoll_sys::{IoContext, Result, atomic};

use crate::watch::{History, Record};

/// TensorBoard reads the files that have `tfevents` in their names.
const FILE: &str = "tensorboard/events.out.tfevents.redpoll";

/// The fields that are used of TensorFlow's `Event`, with their numbers in its `event.proto`.
#[derive(Message)]
struct TensorBoardEvent {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<TensorBoardSummary>,
}

#[derive(Message)]
struct TensorBoardSummary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<TensorBoardScalar>,
}

#[derive(Message)]
struct TensorBoardScalar {
    #[prost(string, tag = "1")]
    tag: String,
    /// Optional, so that a value of 0 is written too.
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

/// Makes the file in `out` hold each round of the history. It only appends where that will do, so that
/// a TensorBoard which has the file open goes on reading.
pub(crate) fn catch_up(out: &Path) -> Result<()> {
    let (path, file_version) = (path_in(out), Some("brain.Event:2".into()));
    let mut wanted = framed(&TensorBoardEvent { file_version, ..<_>::default() });
    for record in History::of(out).records()? {
        wanted.extend(framed(&event_of(record)));
    }
    let found = path.is_file().then(|| fs::read(&path).ok()).flatten();
    match found.and_then(|found| wanted.strip_prefix(&found[..])) {
        Some([]) => Ok(()),
        Some(rest) => append_bytes(&path, rest),
        None => {
            let folder = atomic::folder_of(&path);
            fs::create_dir_all(folder).cannot("make the folder", folder)?;
            atomic::write(&path, |file| file.write_all(&wanted))
        }
    }
}

/// Adds the round whose `line` has just been added to the history in `out`.
pub(crate) fn append(out: &Path, line: &str) -> Result<()> {
    let path = path_in(out);
    match Record::parse(line.as_bytes()) {
        // Before the first round, the file could only be that of an earlier run.
        Ok(record) if record.round > 1 && path.is_file() => {
            append_bytes(&path, &framed(&event_of(&record)))
        }
        _ => catch_up(out),
    }
}

/// The warning for an `error` of this file, which does not stop the run.
pub(crate) fn warning(error: redpoll_sys::Error) -> String {
    format!("TensorBoard's file is not up to date: {error}")
}

fn path_in(out: &Path) -> PathBuf {
    out.join(FILE)
}

/// After a failure the file is removed, so that the next round writes it whole and leaves no hole.
fn append_bytes(path: &Path, bytes: &[u8]) -> Result<()> {
    let written = File::options().append(true).open(path).and_then(|mut it| it.write_all(bytes));
    written.inspect_err(|_| _ = fs::remove_file(path)).cannot("write", path)
}

/// TensorBoard groups charts by what comes before the first slash, so `train.loss` becomes `train/loss`.
fn event_of(record: &Record) -> TensorBoardEvent {
    let metrics = record.metrics.iter().map(|(name, value)| (name.replacen('.', "/", 1), *value));
    let counts = record.counts().map(|(name, value)| (format!("round/{name}"), value));
    let scalar = |(tag, value)| TensorBoardScalar { tag, simple_value: Some(value as f32) };
    TensorBoardEvent {
        wall_time: record.time,
        step: record.round as i64,
        file_version: None,
        summary: Some(TensorBoardSummary { values: metrics.chain(counts).map(scalar).collect() }),
    }
}

/// `event` as a TFRecord: its length and its bytes, each followed by a masked CRC-32C.
fn framed(event: &TensorBoardEvent) -> Vec<u8> {
    let checksum = |bytes| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8);
    let bytes = event.encode_to_vec();
    let length = (bytes.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length).to_le_bytes(), &bytes, &checksum(&bytes).to_le_bytes()]
        .concat()
}
