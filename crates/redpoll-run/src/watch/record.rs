//! `Record`: the numbers of one line of `rounds.jsonl`.

use std::collections::BTreeMap;

use redpoll_aggregate::Metrics;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::folder::history::{PRIVATE_LINE_FORMAT, without_mark};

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
    /// The mean and the highest staleness of an asynchronous round's updates.
    staleness: Option<(f64, f64)>,
    /// The names of the metrics that the line has whole.
    pooled: Vec<String>,
    /// Under privacy, the SHA-256 of its model's file.
    private_hash: Option<String>,
}

#[derive(Deserialize)]
struct PrivateLine {
    round: u64,
    model_sha256: String,
    epsilon: f64,
    metrics: BTreeMap<String, Option<f64>>,
    #[serde(default)]
    pooled: BTreeMap<String, IgnoredAny>,
}

#[derive(Default, Deserialize)]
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
    #[serde(default)]
    staleness: Vec<f64>,
    #[serde(default)]
    pooled: BTreeMap<String, IgnoredAny>,
}

impl Record {
    /// The error is the end of a sentence that begins with the line's name.
    pub(crate) fn parse(line: &[u8]) -> Result<Self, String> {
        let line = without_mark(line);
        let head = String::from_utf8_lossy(&line[..line.len().min(32)]);
        let format = head
            .strip_prefix("{\"format\":")
            .and_then(|rest| rest.split(',').next()?.trim().parse().ok());
        let damaged = |error: serde_json::Error| format!("is damaged at column {}", error.column());
        match format {
            Some(PRIVATE_LINE_FORMAT) => {
                let PrivateLine { round, model_sha256, epsilon, metrics, pooled } =
                    serde_json::from_slice(line).map_err(damaged)?;
                let epsilon = Some(epsilon);
                let line = HistoryLine { round, epsilon, metrics, pooled, ..<_>::default() };
                Ok(Self::of(line, Some(model_sha256)))
            }
            Some(format) if format > PRIVATE_LINE_FORMAT => {
                Err(format!("has version {format}: upgrade Redpoll"))
            }
            _ => Ok(Self::of(serde_json::from_slice(line).map_err(damaged)?, None)),
        }
    }

    fn of(line: HistoryLine, private_hash: Option<String>) -> Self {
        let number = |(name, value): (String, Option<f64>)| (name, value.unwrap_or(f64::NAN));
        let mean = line.staleness.iter().sum::<f64>() / line.staleness.len() as f64;
        Self {
            round: line.round,
            time: line.time,
            seconds: line.seconds,
            clock: line.clock,
            samples: line.samples,
            bytes_up: line.bytes_up,
            bytes_down: line.bytes_down,
            clients: line.clients.len(),
            failures: line.failures.len(),
            metrics: line.metrics.into_iter().map(number).collect(),
            epsilon: line.epsilon,
            staleness: line.staleness.into_iter().reduce(f64::max).map(|most| (mean, most)),
            pooled: line.pooled.into_keys().collect(),
            private_hash,
        }
    }

    /// Whether its run protects whole clients.
    #[doc(hidden)]
    pub fn is_private(&self) -> bool {
        self.private_hash.is_some()
    }

    /// A text that tells the round from any other, of any run.
    #[doc(hidden)]
    pub fn stamp(&self) -> String {
        format!(
            "{} {}",
            self.round,
            self.private_hash.clone().unwrap_or_else(|| self.time.to_string())
        )
    }

    /// The names of the metrics that the line has whole.
    #[doc(hidden)]
    pub fn pooled(&self) -> &[String] {
        &self.pooled
    }

    /// Its numbers other than the metrics, by name. Under privacy, that is only `epsilon`.
    #[doc(hidden)]
    pub fn counts(&self) -> impl Iterator<Item = (&'static str, f64)> + use<> {
        let unless_private = |value: f64| (!self.is_private()).then_some(value);
        let all = [
            ("epsilon", self.epsilon),
            ("seconds", unless_private(self.seconds)),
            ("clients", unless_private(self.clients as f64)),
            ("samples", unless_private(self.samples as f64)),
            ("failures", unless_private(self.failures as f64)),
            ("bytes_up", self.bytes_up.map(|bytes| bytes as f64)),
            ("bytes_down", self.bytes_down.map(|bytes| bytes as f64)),
            ("mean_staleness", self.staleness.map(|(mean, _)| mean)),
            ("max_staleness", self.staleness.map(|(_, most)| most)),
        ];
        all.into_iter().filter_map(|(name, value)| Some((name, value?)))
    }
}
