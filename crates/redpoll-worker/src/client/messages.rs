//! What a run and its clients say to each other, as `docs/formats.md` describes it.

use redpoll_aggregate::{Metrics, samples_from_value};
use redpoll_sys::{Error, Result};
use redpoll_tensor::{Dict, Home, Model, Value, record};
use serde::{Deserialize, Serialize};

use super::save::Save;
use crate::{Fault, Score, Seeding};

/// The name under which a client's `train` hook is called.
pub const TRAIN: &str = "train";
/// The name under which its `evaluate` hook is called.
pub const EVALUATE: &str = "evaluate";

/// What a worker hears once, before its first call.
#[derive(Serialize, Deserialize)]
pub struct Opening {
    /// The run's seed.
    #[serde(with = "record::all_bits")]
    pub seed: u64,
    /// The size of the roster.
    pub clients: usize,
    /// The config that the run was given. Assignments are left out, so that `setup` does the same
    /// whenever a worker starts.
    #[serde(with = "record::raw")]
    pub config: Dict,
    /// The least secrecy, which a site asks of its clients.
    #[serde(default)]
    pub seeding: Seeding,
}

/// The value that the calls of one phase share.
#[allow(missing_docs)]
pub struct RoundInput {
    pub round: u64,
    pub model: Model,
    pub config: Dict,
    /// The size of a roster that has grown since the opening.
    pub clients: Option<usize>,
}

#[derive(Serialize, Deserialize)]
struct RoundRecord {
    round: u64,
    #[serde(with = "record::raw")]
    model: Value,
    clients: Option<usize>,
    #[serde(with = "record::raw")]
    config: Dict,
}

impl RoundInput {
    /// The form in which it travels.
    pub fn into_value(self) -> Value {
        let Self { round, model, config, clients } = self;
        record::to_value(&RoundRecord { round, model: for_clients(model), clients, config })
    }

    pub(super) fn from_value(value: Value) -> Result<Self> {
        let RoundRecord { round, model, clients, config } = record::from_value(value)?;
        Ok(Self { round, model: Model::from_record(model)?, config, clients })
    }

    /// The tensors of the model in the `shared` value of a call.
    pub(crate) fn tensors_in(shared: &Value) -> Option<&Value> {
        let Value::Dict(fields) = shared else { return None };
        let Value::Dict(model) = fields.get("model")? else { return None };
        model.get("tensors")
    }
}

/// `model` as clients get it. The coordinator's devices mean nothing to them.
fn for_clients(model: Model) -> Value {
    let on_the_cpu = |_, home: &Home| match home {
        Home::Torch(_) => Home::Torch(None),
        other => other.clone(),
    };
    model.rehomed(on_the_cpu).to_record()
}

/// What workers hear at the end: the `model` of `round`, in a loop that was to reach round `last`.
pub fn final_model(model: Model, round: u64, last: u64, branch: &str) -> Value {
    let mut result = for_clients(model);
    if let Value::Dict(entries) = &mut result {
        let [round, last] = [round, last].map(|count| record::to_value(&count));
        let more = [("round", round), ("last", last), ("branch", branch.into())];
        entries.extend(more.map(|(name, value)| (name.into(), value)));
    }
    result
}

/// The argument of one client's call.
pub struct ClientInput {
    /// The client's index in the roster.
    pub index: usize,
    /// The last of its saves of state that the run has accepted.
    pub accepted: Option<Save>,
    /// The save that it is to make, if its state changes.
    pub next: Save,
}

#[derive(Serialize, Deserialize)]
struct ClientRecord {
    index: usize,
    /// How many saves have been accepted. The first release sends and reads only this.
    saves: u64,
    accepted: Option<Save>,
    next: Option<Save>,
}

impl ClientInput {
    /// The form in which it travels.
    pub fn into_value(self) -> Value {
        let Self { index, accepted, next } = self;
        let saves = next.number - 1;
        record::to_value(&ClientRecord { index, saves, accepted, next: Some(next) })
    }

    /// Reads what [`ClientInput::into_value`] gave, in any release.
    pub fn from_value(value: Value) -> Result<Self> {
        let ClientRecord { index, saves, accepted, next } = record::from_value(value)?;
        Ok(match next {
            Some(next) => Self { index, accepted, next },
            None => {
                let accepted = (saves > 0).then(|| Save::unstamped(saves));
                Self { index, accepted, next: Save::unstamped(saves + 1) }
            }
        })
    }
}

/// What a client says back.
#[derive(Default)]
pub struct Answer {
    /// Its samples and metrics, unless it sits out.
    pub score: Option<Score>,
    /// The model of its update. It stays a value, so that passing an answer on converts nothing.
    pub model: Option<Value>,
    /// Whether it has saved a new state.
    pub saved: bool,
    /// Whether that is the save that it was told to make. The first release chooses its own slot.
    pub stamped: bool,
    /// How its update differs from the model, if the update is too large to be sent.
    pub misfit: Option<String>,
    /// Why metrics were left out.
    pub skipped: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct AnswerRecord {
    score: Option<ScoreRecord>,
    #[serde(with = "record::raw", default)]
    model: Option<Value>,
    saved: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    stamped: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    misfit: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    skipped: Option<Vec<String>>,
}

#[derive(Serialize, Deserialize)]
struct ScoreRecord {
    #[serde(with = "record::raw", default)]
    samples: Value,
    metrics: Metrics,
}

impl Answer {
    /// The form in which it travels.
    pub fn into_value(self) -> Value {
        let score = self.score.map(|Score { samples, metrics }| ScoreRecord {
            samples: record::to_value(&samples),
            metrics,
        });
        let mut value = record::to_value(&AnswerRecord {
            score,
            model: None,
            saved: self.saved,
            stamped: self.stamped.then_some(true),
            misfit: self.misfit,
            skipped: (!self.skipped.is_empty()).then_some(self.skipped),
        });
        // serde would have to copy the model.
        if let (Value::Dict(fields), Some(model)) = (&mut value, self.model) {
            fields.insert("model".into(), model);
        }
        value
    }

    /// Reads what [`Answer::into_value`] gave. Whether its count of samples is valid is the run's to say.
    pub fn from_value(value: Value) -> Result<Self> {
        let answer: AnswerRecord = record::from_value(value)?;
        let score = answer.score.map(|ScoreRecord { samples, metrics }| {
            let samples = match samples {
                Value::Int(count @ 0..) => count as u64,
                other => samples_from_value(&other).map_err(Error::Invalid)?,
            };
            Ok::<_, Error>(Score { samples, metrics })
        });
        Ok(Self {
            score: score.transpose()?,
            model: answer.model,
            saved: answer.saved,
            stamped: answer.stamped == Some(true),
            misfit: answer.misfit.map(|how| Fault::new("", &how).detail),
            skipped: answer.skipped.unwrap_or_default(),
        })
    }

    /// The save that the client has made, if any, given that it was told to make `next`.
    pub fn save(&self, next: Save) -> Option<Save> {
        self.saved.then(|| if self.stamped { next } else { Save::unstamped(next.number) })
    }
}
