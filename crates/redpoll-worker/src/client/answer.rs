//! What a client says back to its run, as `docs/formats.md` describes it.

use redpoll_aggregate::pooled::Pooled;
use redpoll_aggregate::{Metrics, samples_from_value};
use redpoll_privacy::noise::RecordUse;
use redpoll_sys::{Error, Result};
use redpoll_tensor::{Dict, Value, record};
use serde::{Deserialize, Serialize};

use super::save::Save;
use crate::{Fault, Score};

/// What a client says back.
#[derive(Default)]
pub struct Answer {
    /// Its samples and metrics, unless it sits out.
    pub score: Option<Score>,
    /// The model of its update. It stays a value, so that passing an answer on converts nothing.
    pub model: Option<Value>,
    /// In place of `model`, its compressed difference from the model that the client was sent.
    pub compressed: Option<Value>,
    /// The extra of its update, or the value of its query.
    pub extra: Option<Value>,
    /// With an extra, how many clients the answering site has.
    pub site_clients: Option<u64>,
    /// Whether it has saved a new state.
    pub saved: bool,
    /// Whether the state went into the save that the run named. The first release chooses its own slot.
    pub stamped: bool,
    /// Why there is no reply to send: it is too large, or the app lacks the query.
    pub misfit: Option<String>,
    /// Why metrics were left out.
    pub skipped: Vec<String>,
    /// The steps that it has taken through `ctx.private`.
    pub record_uses: Vec<RecordUse>,
    /// Its new state, on the way to the worker's guard. It never leaves the worker.
    pub state: Option<Dict>,
}

#[derive(Serialize, Deserialize)]
struct AnswerRecord {
    score: Option<ScoreRecord>,
    #[serde(with = "record::raw", default)]
    model: Option<Value>,
    #[serde(with = "record::raw", default, skip_serializing_if = "Option::is_none")]
    compressed: Option<Value>,
    #[serde(with = "record::raw", default, skip_serializing_if = "Option::is_none")]
    extra: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    site_clients: Option<u64>,
    saved: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    stamped: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    misfit: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    skipped: Option<Vec<String>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    record_uses: Vec<RecordUse>,
    #[serde(with = "record::raw", default, skip_serializing_if = "Option::is_none")]
    state: Option<Dict>,
}

#[derive(Serialize, Deserialize)]
struct ScoreRecord {
    #[serde(with = "record::raw", default)]
    samples: Value,
    metrics: Metrics,
    #[serde(with = "record::raw", default, skip_serializing_if = "Option::is_none")]
    pooled: Option<Value>,
}

impl Answer {
    /// The form in which it travels.
    pub fn into_value(self) -> Value {
        let score = self.score.map(|Score { samples, metrics, pooled }| ScoreRecord {
            samples: record::to_value(&samples),
            metrics,
            pooled: (!pooled.is_empty()).then(|| Pooled::all_to_value(&pooled)),
        });
        let mut value = record::to_value(&AnswerRecord {
            score,
            model: None,
            compressed: None,
            extra: None,
            site_clients: self.site_clients,
            saved: self.saved,
            stamped: self.stamped.then_some(true),
            misfit: self.misfit,
            skipped: (!self.skipped.is_empty()).then_some(self.skipped),
            record_uses: self.record_uses,
            state: self.state,
        });
        // The large fields are moved in here, since serde would copy them.
        if let Value::Dict(fields) = &mut value {
            let large =
                [("model", self.model), ("compressed", self.compressed), ("extra", self.extra)];
            fields.extend(large.into_iter().filter_map(|(name, it)| Some((name.into(), it?))));
        }
        value
    }

    /// Reads what [`Answer::into_value`] gave. Whether its count of samples is valid is the run's to say.
    pub fn from_value(value: Value) -> Result<Self> {
        let answer: AnswerRecord = record::from_value(value)?;
        let score = answer.score.map(|ScoreRecord { samples, metrics, pooled }| {
            let samples = match samples {
                Value::Int(count @ 0..) => count as u64,
                other => samples_from_value(&other).map_err(Error::Invalid)?,
            };
            let pooled = Pooled::all_from_value(pooled.unwrap_or_default());
            let pooled = pooled.map_err(|error| match error {
                redpoll_aggregate::Error::Data(error) => error,
                other => Error::Invalid(format!("a metric is {other}")),
            })?;
            Ok::<_, Error>(Score { samples, metrics, pooled })
        });
        Ok(Self {
            score: score.transpose()?,
            model: answer.model,
            compressed: answer.compressed,
            extra: answer.extra,
            site_clients: answer.site_clients,
            saved: answer.saved,
            stamped: answer.stamped == Some(true),
            misfit: answer.misfit.map(|how| Fault::new("", &how).detail),
            skipped: answer.skipped.unwrap_or_default(),
            record_uses: answer.record_uses,
            state: answer.state,
        })
    }

    /// Takes the reply out, and says `why` in its place.
    pub(crate) fn withhold(&mut self, why: String) {
        (self.score, self.model, self.compressed, self.extra) = Default::default();
        self.misfit = Some(why);
    }

    /// The save that the client has made, if any, given that it was told to make `next`.
    pub fn save(&self, next: Save) -> Option<Save> {
        self.saved.then(|| if self.stamped { next } else { Save::unstamped(next.number) })
    }
}
