//! What the command prints. A closed pipe is no reason to stop, or to panic.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use comfy_table::{CellAlignment, Table, presets};
use indicatif::{ProgressBar, WeakProgressBar};
use redpoll_sys::process::lock;
use redpoll_sys::text;
use serde_json::{Value as Json, json};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum LogFormat {
    Text,
    Json,
}

static LOGS_JSON: AtomicBool = AtomicBool::new(false);

static BAR: Mutex<Option<WeakProgressBar>> = Mutex::new(None);

pub(super) fn log_as(format: LogFormat) {
    LOGS_JSON.store(format == LogFormat::Json, Ordering::Relaxed);
}

pub(super) fn logs_json() -> bool {
    LOGS_JSON.load(Ordering::Relaxed)
}

/// Anything else may be a log, and gets no token.
pub(super) fn is_for_a_person() -> bool {
    io::stdout().is_terminal() && !logs_json()
}

/// Keeps `bar` below all that is printed, for as long as it lasts.
pub(super) fn print_above(bar: &ProgressBar) {
    *lock(&BAR) = Some(bar.downgrade());
}

fn print(mut stream: impl Write, line: String) {
    let mut write = || drop(stream.write_all(line.as_bytes()));
    let bar = lock(&BAR).as_ref().and_then(WeakProgressBar::upgrade);
    match bar {
        Some(bar) => bar.suspend(write),
        None => write(),
    }
}

fn log_line(level: &str, text: impl Display, fields: Json) -> String {
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as f64 / 1e3;
    let mut line = json!({"time": time, "level": level, "message": text.to_string().trim()});
    if let (Json::Object(line), Json::Object(fields)) = (&mut line, fields) {
        line.extend(fields);
    }
    format!("{line}\n")
}

/// Prints what the command was asked for, which is no line of its log.
pub(super) fn give(text: impl Display) {
    print(io::stdout(), format!("{text}\n"));
}

pub(super) fn say(text: impl Display) {
    say_with(text, || Json::Null);
}

/// A log in JSON has the `fields` too.
pub(super) fn say_with(text: impl Display, fields: impl FnOnce() -> Json) {
    if logs_json() { print(io::stdout(), log_line("info", text, fields())) } else { give(text) }
}

pub(super) fn complain(level: &str, text: impl Display) {
    let line =
        if logs_json() { log_line(level, text, Json::Null) } else { format!("{level}: {text}\n") };
    print(io::stderr(), line);
}

pub(super) fn json(shown: &impl serde::Serialize) -> super::Result {
    give(serde_json::to_string_pretty(shown)?);
    Ok(())
}

/// `word` as it is to be pasted into a shell.
pub(super) fn for_a_shell(word: &str) -> String {
    match word.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:@=".contains(c)) {
        true => word.into(),
        false => format!("'{}'", text::line(word).replace('\'', r"'\''")),
    }
}

/// Prints `rows` under `header`. The columns at `numeric` are set to the right.
pub(super) fn table<const N: usize>(
    header: [&str; N],
    numeric: &[usize],
    rows: impl IntoIterator<Item = [String; N]>,
) {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    for (place, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 1));
        if numeric.contains(&place) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    give(table.trim_fmt());
}

/// "1 tensor", "1,200 tensors".
pub(super) fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    let count = count.try_into().unwrap_or(u64::MAX);
    format!("{} {noun}{}", indicatif::HumanCount(count), if count == 1 { "" } else { "s" })
}

pub(super) fn size(bytes: usize) -> String {
    indicatif::HumanBytes(bytes as u64).to_string()
}

/// About four digits of `value`.
pub(super) fn number(value: f64) -> String {
    match value.abs() {
        size if size == 0.0 || !size.is_finite() => value.to_string(),
        1e-3..10.0 => format!("{value:.4}"),
        10.0..1e6 => format!("{value:.2}"),
        _ => format!("{value:.3e}"),
    }
}
