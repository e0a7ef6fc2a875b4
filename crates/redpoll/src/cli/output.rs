//! Writes to the terminal, and formats tables and numbers. A closed pipe is no error.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::Mutex;
use std::time::Duration;

use comfy_table::{CellAlignment, Table, presets};
use indicatif::{ProgressBar, WeakProgressBar};
use redpoll_sys::process::lock;
use redpoll_sys::text;

static BAR: Mutex<Option<WeakProgressBar>> = Mutex::new(None);

/// Keeps `bar` below all that is printed, until the bar is dropped.
pub(super) fn print_above(bar: &ProgressBar) {
    *lock(&BAR) = Some(bar.downgrade());
}

/// A standard stream that is written above the progress bar, and whose errors are ignored.
pub(super) enum Console {
    Stdout,
    Stderr,
}

impl Write for Console {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let write = || match self {
            Self::Stdout => io::stdout().write_all(bytes),
            Self::Stderr => io::stderr().write_all(bytes),
        };
        let bar = lock(&BAR).as_ref().and_then(WeakProgressBar::upgrade);
        let _ = match bar {
            Some(bar) => bar.suspend(write),
            None => write(),
        };
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Prints the command's result as it is, whatever the format of the log.
pub(super) fn print(text: impl Display) {
    let _ = Console::Stdout.write_all(format!("{text}\n").as_bytes());
}

pub(super) fn json(shown: &impl serde::Serialize) -> super::Result {
    print(serde_json::to_string_pretty(shown)?);
    Ok(())
}

/// `word` as it is to be pasted into a shell.
pub(super) fn shell_quoted(word: &str) -> String {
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
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 1));
        if numeric.contains(&index) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    print(table.trim_fmt());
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

/// "3m", "2h".
pub(super) fn time(seconds: f64) -> String {
    let time = Duration::try_from_secs_f64(seconds.min(1e10)).unwrap_or_default();
    format!("{:#}", indicatif::HumanDuration(time))
}

/// The date and the minute of a time in Unix seconds.
pub(super) fn date(seconds: f64) -> String {
    let time = jiff::Timestamp::from_second(seconds as i64).unwrap_or_default();
    time.strftime("%Y-%m-%d %H:%M UTC").to_string()
}
