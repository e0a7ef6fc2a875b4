//! What a run and its clients say to each other, as values.

use redpoll_aggregate::{Metrics, Update, samples_from_value};
use redpoll_runner::Fault;
use redpoll_tensor::{Dict, Error, Home, Layout, Model, Result, Value};

use crate::Score;

pub(crate) const TRAIN: &str = "train";
pub(crate) const EVALUATE: &str = "evaluate";

/// What a worker hears once.
pub(crate) struct Opening {
    pub(crate) seed: u64,
    pub(crate) clients: usize,
    /// The config that the run was given. Assignments are left out, so that `setup` does the same
    /// whenever a worker starts.
    pub(crate) config: Dict,
}

impl Opening {
    pub(crate) fn to_value(&self) -> Value {
        Value::dict([
            ("seed", Value::Int(self.seed as i64)),
            ("clients", Value::Int(self.clients as i64)),
            ("config", self.config.clone().into()),
        ])
    }

    pub(crate) fn from_value(mut value: Value) -> Result<Self> {
        let seed = value.take::<i64>("seed")? as u64;
        Ok(Self { seed, clients: value.take("clients")?, config: value.take("config")? })
    }
}

/// What all clients of one phase hear.
pub(crate) struct Orders {
    pub(crate) round: u64,
    pub(crate) model: Model,
    pub(crate) config: Dict,
    /// The size of a roster that has grown since the opening.
    pub(crate) clients: Option<usize>,
}

/// `model` as clients get it. The coordinator's devices mean nothing to them.
pub(crate) fn for_clients(model: Model) -> Value {
    let on_the_cpu = |_, home: &Home| match home {
        Home::Torch(_) => Home::Torch(None),
        other => other.clone(),
    };
    model.rehomed(on_the_cpu).to_record()
}

impl Orders {
    pub(crate) fn into_value(self) -> Value {
        Value::dict([
            ("round", Value::Int(self.round as i64)),
            ("model", for_clients(self.model)),
            ("clients", self.clients.map(|count| count as i64).into()),
            ("config", self.config.into()),
        ])
    }

    pub(super) fn from_value(mut value: Value) -> Result<Self> {
        let model = Model::from_record(value.take("model")?)?;
        let (config, clients) = (value.take("config")?, value.take("clients")?);
        Ok(Self { round: value.take("round")?, model, config, clients })
    }
}

/// What one client hears.
pub(crate) struct Task {
    pub(crate) index: usize,
    /// How many of its saves of state the run has accepted.
    pub(crate) saves: u64,
}

impl Task {
    pub(crate) fn into_value(self) -> Value {
        Value::dict([
            ("index", Value::Int(self.index as i64)),
            ("saves", Value::Int(self.saves as i64)),
        ])
    }

    pub(super) fn from_value(mut value: Value) -> Result<Self> {
        Ok(Self { index: value.take("index")?, saves: value.take("saves")? })
    }
}

/// What a client says back.
pub(crate) struct Answer {
    /// Its samples and metrics, unless it sits out.
    pub(crate) score: Option<Score>,
    pub(crate) model: Option<Model>,
    /// Whether it saved a new state.
    pub(crate) saved: bool,
    /// In place of an update that is larger than the model, and that a fleet would not carry: how it
    /// differs.
    pub(crate) misfit: Option<String>,
}

impl Answer {
    pub(super) fn of_training(update: Option<Update>, saved: bool, layout: &Layout) -> Self {
        let larger =
            update.as_ref().filter(|update| update.model.layout().bytes() > layout.bytes());
        if let Some(Err(how)) = larger.map(|update| update.model.paired_with(layout)) {
            return Self { score: None, model: None, saved, misfit: Some(how.to_string()) };
        }
        let parts = update.map(|u| (Score { samples: u.samples, metrics: u.metrics }, u.model));
        let (score, model) = parts.unzip();
        Self { score, model, saved, misfit: None }
    }

    pub(super) fn of_evaluation(score: Option<Score>) -> Self {
        Self { score, model: None, saved: false, misfit: None }
    }

    pub(super) fn into_value(self) -> Value {
        let score = self.score.map(|score| {
            let metrics = score.metrics.into_iter().map(|(name, value)| (name, value.into()));
            let samples = score.samples.try_into().unwrap_or(i64::MAX);
            Value::dict([("samples", Value::Int(samples)), ("metrics", Value::dict(metrics))])
        });
        let model = self.model.as_ref().map(Model::to_value);
        let always =
            [("score", score.into()), ("model", model.into()), ("saved", self.saved.into())];
        Value::dict(always.into_iter().chain(self.misfit.map(|how| ("misfit", how.into()))))
    }

    pub(crate) fn from_value(mut value: Value) -> Result<Self> {
        let score = value.take::<Option<Value>>("score")?.map(|mut score| {
            let samples = samples_from_value(&score.take("samples")?).map_err(Error::Invalid)?;
            Ok::<_, Error>(Score { samples, metrics: score.take::<Metrics>("metrics")? })
        });
        let model = value.take::<Option<Value>>("model")?.map(Model::from_value);
        Ok(Self {
            score: score.transpose()?,
            model: model.transpose()?,
            saved: value.take("saved")?,
            misfit: value.take::<Option<String>>("misfit")?.map(|how| Fault::new("", &how).detail),
        })
    }
}
