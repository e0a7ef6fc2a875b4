//! The command's log: `tracing` events, printed as text or as lines of JSON.
//!
//! `info!` goes to standard output. `note!`, `warn!` and `error!` go to standard error, where text
//! starts with the level. An event's other fields appear only in JSON.

use std::fmt;
use std::io::{self, IsTerminal};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::SystemTime;

use serde_json::{Map, Value as Json, json};
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Metadata};
use tracing_subscriber::Registry;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{DefaultFields, Writer};
use tracing_subscriber::fmt::{FmtContext, FormatEvent};
use tracing_subscriber::prelude::*;

use super::output::Console;

/// The target of `note!`, for which `tracing` has no level.
pub(super) const NOTE: &str = "redpoll::cli::note";

/// Logs a remark that is no warning, and that does not belong in standard output.
macro_rules! note {
    ($($message:tt)+) => {
        tracing::info!(target: $crate::cli::log::NOTE, $($message)+)
    };
}
pub(super) use note;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum LogFormat {
    Text,
    Json,
}

static IS_JSON: AtomicBool = AtomicBool::new(false);
static LOGS_TO_STDOUT: AtomicBool = AtomicBool::new(true);

/// Logs in `format` from now on, on every thread.
///
/// A process can set its subscriber only once, but Python may run several commands. So the
/// subscriber looks the format up for each event.
pub(super) fn start(format: LogFormat) {
    static SUBSCRIBE: Once = Once::new();
    IS_JSON.store(format == LogFormat::Json, Ordering::Relaxed);
    LOGS_TO_STDOUT.store(true, Ordering::Relaxed);
    SUBSCRIBE.call_once(|| {
        let stdout = (|| Console::Stdout).with_filter(|event| {
            level_name(event) == "info" && LOGS_TO_STDOUT.load(Ordering::Relaxed)
        });
        let lines = tracing_subscriber::fmt::layer()
            .event_format(LineFormatter)
            .with_writer(stdout.or_else(|| Console::Stderr));
        // hyper and tonic have events too.
        let own = Targets::new().with_target("redpoll::cli", Level::INFO);
        let _ = tracing_subscriber::registry().with(lines).with(own).try_init();
    });
}

/// Sends the whole log to standard error, for a command whose standard output is its result.
pub(super) fn keep_stdout_for_the_result() {
    LOGS_TO_STDOUT.store(false, Ordering::Relaxed);
}

pub(super) fn is_json() -> bool {
    IS_JSON.load(Ordering::Relaxed)
}

/// Whether a person reads standard output. If not, it may be kept as a log, and must show no token.
pub(super) fn is_interactive() -> bool {
    io::stdout().is_terminal() && !is_json()
}

fn level_name(event: &Metadata<'_>) -> &'static str {
    match *event.level() {
        Level::ERROR => "error",
        Level::WARN => "warning",
        _ if event.target() == NOTE => "note",
        _ => "info",
    }
}

struct LineFormatter;

impl FormatEvent<Registry, DefaultFields> for LineFormatter {
    fn format_event(
        &self,
        _: &FmtContext<'_, Registry, DefaultFields>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut fields = EventFields::default();
        event.record(&mut fields);
        let EventFields { message, others } = fields;
        match level_name(event.metadata()) {
            level if is_json() => {
                let millis = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
                let time = millis as f64 / 1e3;
                let mut line = json!({"time": time, "level": level, "message": message.trim()});
                others.into_iter().for_each(|(name, value)| line[name] = value);
                writeln!(writer, "{line}")
            }
            "info" => writeln!(writer, "{message}"),
            level => writeln!(writer, "{level}: {message}"),
        }
    }
}

#[derive(Default)]
struct EventFields {
    message: String,
    others: Map<String, Json>,
}

impl Visit for EventFields {
    fn record_u64(&mut self, field: &Field, value: u64) {
        self.others.insert(field.name().into(), value.into());
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.others.insert(field.name().into(), value.into());
    }

    /// `tracing` has no nested values, so a field called `json.NAME` holds the JSON text of `NAME`.
    fn record_str(&mut self, field: &Field, value: &str) {
        let (name, value) = match field.name().strip_prefix("json.") {
            Some(name) => (name, serde_json::from_str(value).unwrap_or_default()),
            None => (field.name(), value.into()),
        };
        self.others.insert(name.into(), value);
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        match field.name() {
            "message" => self.message = format!("{value:?}"),
            _ => self.record_str(field, &format!("{value:?}")),
        }
    }
}
