//! What a run and its clients say to each other, as values.

use redpoll_aggregate::{Metrics, Update, metrics, samples_from_value};
use redpoll_runner::{Fault, Seeding};
use redpoll_sys::{Error, Result, text};
use redpoll_tensor::{Dict, Home, Layout, Model, Value};

use crate::Score;
use crate::saves::Save;

pub(crate) const TRAIN: &str = "train";
pub(crate) const EVALUATE: &str = "evaluate";

/// What a worker hears once.
pub(crate) struct Opening {
    pub(crate) seed: u64,
    pub(crate) clients: usize,
    /// The config that the run was given. Assignments are left out, so that `setup` does the same
    /// whenever a worker starts.
    pub(crate) config: Dict,
    /// The least secrecy, which a site asks of its clients.
    pub(crate) seeding: Seeding,
}

impl Opening {
    pub(crate) fn to_value(&self) -> Value {
        Value::dict([
            ("seed", Value::Int(self.seed as i64)),
            ("clients", Value::Int(self.clients as i64)),
            ("config", self.config.clone().into()),
            ("seeding", self.seeding.name().into()),
        ])
    }

    pub(crate) fn from_value(mut value: Value) -> Result<Self> {
        let seed = value.take::<i64>("seed")? as u64;
        let seeding = value.take::<Option<String>>("seeding")?;
        let seeding = seeding.as_deref().map(Seeding::named).unwrap_or_default();
        Ok(Self { seed, clients: value.take("clients")?, config: value.take("config")?, seeding })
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
fn for_clients(model: Model) -> Value {
    let on_the_cpu = |_, home: &Home| match home {
        Home::Torch(_) => Home::Torch(None),
        other => other.clone(),
    };
    model.rehomed(on_the_cpu).to_record()
}

/// What workers hear at the end: the `model` of `round`, in a loop that was to reach round `last`.
pub(crate) fn final_model(model: Model, round: u64, last: u64, branch: &str) -> Value {
    let count = |count: u64| Value::Int(count.try_into().unwrap_or(i64::MAX));
    let mut result = for_clients(model);
    if let Value::Dict(entries) = &mut result {
        let more = [("round", count(round)), ("last", count(last)), ("branch", branch.into())];
        entries.extend(more.map(|(name, value)| (name.into(), value)));
    }
    result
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
    /// The last of its saves of state that the run has accepted.
    pub(crate) accepted: Option<Save>,
    /// The save that it is to make, if its state changes.
    pub(crate) next: Save,
}

impl Task {
    pub(crate) fn to_value(&self) -> Value {
        Value::dict([
            ("index", Value::Int(self.index as i64)),
            // A worker of the first release goes by this alone.
            ("saves", Value::Int(self.next.number as i64 - 1)),
            ("accepted", self.accepted.as_ref().map(Save::to_value).into()),
            ("next", self.next.to_value()),
        ])
    }

    pub(super) fn from_value(mut value: Value) -> Result<Self> {
        let (index, saves) = (value.take("index")?, value.take::<u64>("saves")?);
        Ok(match value.take("next")? {
            Some(next) => Self { index, accepted: value.take("accepted")?, next },
            None => {
                let accepted = (saves > 0).then(|| Save::unstamped(saves));
                Self { index, accepted, next: Save::unstamped(saves + 1) }
            }
        })
    }
}

/// What a client says back.
#[derive(Default)]
pub(crate) struct Answer {
    /// Its samples and metrics, unless it sits out.
    pub(crate) score: Option<Score>,
    pub(crate) model: Option<Model>,
    /// The save of state that it has made.
    pub(crate) saved: Option<Save>,
    /// In place of an update that is larger than the model, and that a fleet would not carry: how it
    /// differs.
    pub(crate) misfit: Option<String>,
    /// Why metrics were left out.
    pub(crate) skipped: Vec<String>,
}

/// Leaves out the `metrics` that are past a limit, and cuts the reasons for all that are `skipped`
/// down to a few short ones.
pub(crate) fn limit_metrics(metrics: &mut Metrics, skipped: &mut Vec<String>) {
    const MOST_REASONS: usize = 5;
    const LONGEST_REASON: usize = 200;
    skipped.splice(..0, metrics::enforce_limits(metrics));
    skipped.truncate(MOST_REASONS);
    for reason in skipped {
        *reason = text::line(&reason.chars().take(LONGEST_REASON).collect::<String>());
    }
}

impl Answer {
    pub(super) fn of_training(
        update: Option<Update>,
        saved: Option<Save>,
        layout: &Layout,
    ) -> Self {
        let larger =
            update.as_ref().filter(|update| update.model.layout().bytes() > layout.bytes());
        if let Some(Err(how)) = larger.map(|update| update.model.paired_with(layout)) {
            return Self { saved, misfit: Some(how.to_string()), ..Self::default() };
        }
        let parts = update.map(|u| (Score { samples: u.samples, metrics: u.metrics }, u.model));
        let (score, model) = parts.unzip();
        Self { score, model, saved, ..Self::default() }
    }

    /// Both ends apply this: the client so that its reply fits, and the run since it trusts no client.
    pub(super) fn within_limits(mut self) -> Self {
        match &mut self.score {
            Some(score) => limit_metrics(&mut score.metrics, &mut self.skipped),
            None => self.skipped.clear(),
        }
        self
    }

    pub(super) fn into_value(self) -> Value {
        let score = self.score.map(|score| {
            let metrics = score.metrics.into_iter().map(|(name, value)| (name, value.into()));
            let samples = score.samples.try_into().unwrap_or(i64::MAX);
            Value::dict([("samples", Value::Int(samples)), ("metrics", Value::dict(metrics))])
        });
        let model = self.model.as_ref().map(Model::to_value);
        let always = [
            ("score", score.into()),
            ("model", model.into()),
            ("saved", self.saved.is_some().into()),
        ];
        let skipped: Vec<_> = self.skipped.into_iter().map(Value::Str).collect();
        let optional = [
            self.saved.and_then(|save| save.stamp).map(|_| ("stamped", true.into())),
            self.misfit.map(|how| ("misfit", how.into())),
            (!skipped.is_empty()).then_some(("skipped", Value::List(skipped))),
        ];
        Value::dict(always.into_iter().chain(optional.into_iter().flatten()))
    }

    /// The answer of a client that was told to make the save `next`.
    pub(crate) fn from_value(mut value: Value, next: Save) -> Result<Self> {
        let score = value.take::<Option<Value>>("score")?.map(|mut score| {
            let samples = samples_from_value(&score.take("samples")?).map_err(Error::Invalid)?;
            Ok::<_, Error>(Score { samples, metrics: score.take::<Metrics>("metrics")? })
        });
        let model = value.take::<Option<Value>>("model")?.map(Model::from_value);
        let is_stamped = value.take::<Option<bool>>("stamped")? == Some(true);
        let save = if is_stamped { next } else { Save::unstamped(next.number) };
        let answer = Self {
            score: score.transpose()?,
            model: model.transpose()?,
            saved: value.take::<bool>("saved")?.then_some(save),
            misfit: value.take::<Option<String>>("misfit")?.map(|how| Fault::new("", &how).detail),
            skipped: value.take::<Option<_>>("skipped")?.unwrap_or_default(),
        };
        Ok(answer.within_limits())
    }
}
