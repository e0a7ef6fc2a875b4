//! Gives a resumed run its last round back, exactly, for `server.last`.
//!
//! Nearly all of it is in the round's line of the history. The checkpoint keeps the rest.

use std::collections::BTreeMap;

use redpoll_aggregate::pooled::Pooled;
use redpoll_tensor::{Model, Value, record};
use serde::{Deserialize, Serialize};

use crate::{Error, Result, Round};

/// What JSON can't hold exactly.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct BeyondTheLine {
    #[serde(with = "record::raw")]
    pooled: Value,
    /// The numbers that the line has as null: those of the metrics, the clients' and the distances, in order.
    not_finite: Vec<f64>,
}

type NumbersOrNulls = BTreeMap<String, Option<f64>>;

/// Under privacy a line lacks most of these.
#[derive(Default, Deserialize)]
#[serde(default)]
struct RoundLine {
    epsilon: Option<f64>,
    round: u64,
    seconds: f64,
    samples: u64,
    clock: Option<f64>,
    bytes_up: u64,
    bytes_down: u64,
    staleness: Vec<u64>,
    clients: Vec<String>,
    failures: BTreeMap<String, String>,
    metrics: NumbersOrNulls,
    client_metrics: BTreeMap<String, NumbersOrNulls>,
    distances: NumbersOrNulls,
}

impl BeyondTheLine {
    pub(crate) fn of(round: &Round) -> Self {
        let all = [&round.metrics].into_iter().chain(round.client_metrics.values());
        let all = all.chain([&round.distances]).flat_map(BTreeMap::values).copied();
        let not_finite = all.filter(|number| !number.is_finite()).collect();
        Self { pooled: Pooled::all_to_value(&round.pooled), not_finite }
    }

    /// The round that has this `line`, and has made `model`.
    pub(crate) fn round(&self, line: &str, model: Model) -> Result<Round> {
        let line: RoundLine = serde_json::from_str(line).map_err(|why| {
            Error::Invalid(format!("the checkpoint's last round is damaged: {why}"))
        })?;
        let mut not_finite = self.not_finite.iter().copied();
        let mut filled = |numbers: NumbersOrNulls| -> BTreeMap<_, _> {
            let mut fill =
                |number: Option<f64>| number.or_else(|| not_finite.next()).unwrap_or(f64::NAN);
            numbers.into_iter().map(|(name, number)| (name, fill(number))).collect()
        };
        Ok(Round {
            number: line.round,
            model,
            metrics: filled(line.metrics),
            client_metrics: line
                .client_metrics
                .into_iter()
                .map(|(at, own)| (at, filled(own)))
                .collect(),
            distances: filled(line.distances),
            pooled: Pooled::all_from_value(self.pooled.clone())?,
            clients: line.clients,
            samples: line.samples,
            failures: line.failures,
            seconds: line.seconds,
            clock: line.clock,
            bytes_up: line.bytes_up,
            bytes_down: line.bytes_down,
            staleness: line.staleness,
            epsilon: line.epsilon,
            ..Round::default()
        })
    }
}
