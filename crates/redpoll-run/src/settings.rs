//! A run's settings, and their checks.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

use redpoll_aggregate::Strategy;
use redpoll_aggregate::compression::Compression;
use redpoll_privacy::terms::{Privacy, Secure};
use redpoll_sys::text;
use redpoll_tensor::{Dict, Model, Value};
use redpoll_worker::App;

use crate::shares::share_of;
use crate::{Asynchronous, Error, Result};

pub(crate) const MAX_CLIENTS: usize = 10_000_000;
const DEFAULT_MAX_REPLY: u64 = 64 << 20;

/// Who may take part.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Roster {
    /// This many clients: simulated ones called `0`, `1`, ..., or the first workers to join.
    Count(usize),
    /// The clients with these names.
    Names(Vec<String>),
    /// Whichever workers are there when a round starts. A simulation has `at_least` clients.
    Online {
        /// A round waits until this many workers are online.
        at_least: usize,
    },
}

/// The settings of a run. Make them with [`Settings::new`], and set the fields that you need.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The roster: the clients that may take part.
    pub clients: Roster,
    /// The share of the roster that trains in a round: the nearest count, and at least one client.
    pub fraction: f64,
    /// How updates are combined.
    pub strategy: Strategy,
    /// Globs of tensors to treat as buffers too: a server optimiser gives them the plain mean.
    pub buffers: Vec<String>,
    /// The seed for the run's random choices. The noise and the sampling of privacy don't come from it.
    pub seed: u64,
    /// The config that hooks find in their context.
    pub config: Dict,
    /// The share of the picked clients that must succeed.
    pub quorum: f64,
    /// How long a try at a round may take; in a simulation, each call. Evaluation gets as long again.
    pub deadline: Option<Duration>,
    /// How often a round that misses its quorum is tried again; `u64::MAX` for no limit.
    pub retries: u64,
    /// The least time from the start of one round to that of the next.
    pub interval: Option<Duration>,
    /// The most samples that a client counts for, however many it claims.
    pub max_samples: Option<u64>,
    /// The bytes that a reply may take beyond what its client was sent; 64 MiB by default.
    pub max_reply: u64,
    /// `evaluate` and `test` run in every round whose number is a multiple of this; with 0, in none.
    pub evaluate_every: u64,
    /// The share of the roster that evaluates.
    pub evaluate_fraction: f64,
    /// The metric that decides `best.safetensors`, as in `test.accuracy:max` or `train.loss:min`.
    pub keep_best: Option<String>,
    /// The run's folder. Without one, a temporary folder is used, which ends with the run.
    pub out: Option<PathBuf>,
    /// The first model, in place of the app's `init`.
    pub model: Option<Model>,
    /// The clients that go on with an empty state; `*` stands for all. Each is reset once, however
    /// often the run is resumed with its name here.
    pub reset_state: Vec<String>,
    /// Secure aggregation. A resume must keep it.
    pub secure: Option<Secure>,
    /// Differential privacy for whole clients. A resume must keep it.
    pub privacy: Option<Privacy>,
    /// A file of 32 secret bytes for the run's noise and lots, which is made if it is not there. With the
    /// same file, a simulation has the same bits. By default each run draws a key of its own.
    pub privacy_key: Option<PathBuf>,
    /// Whether to discard the secure sums of an interrupted round, and run it again.
    pub abandon_round: bool,
    /// Whether workers that take shipped apps are offered the app's files.
    pub ship: bool,
    /// Globs of more files in the app's folder, which count towards its digest and are shipped with it.
    pub include: Vec<String>,
    /// Whether a worker whose app has another digest is turned away.
    pub same_code: bool,
    /// The folder of the `redpoll identity` that signs a shipped app; by default this machine's, if it has one.
    pub identity: Option<PathBuf>,
    /// Every round whose number is a multiple of this is kept whole, so that a run can be forked from
    /// it.
    pub keep_every: Option<u64>,
    /// The kept round from which a new run starts, as in `runs/old:5`.
    pub fork: Option<String>,
    /// The run stops after so many evaluations without a new best by `keep_best`.
    pub patience: Option<u64>,
    /// The model that workers get at the end.
    pub deliver: Deliver,
    /// Whether the first model is scored too, as round 0.
    pub evaluate_first: bool,
    /// How clients compress their updates.
    pub compress: Option<Compression>,
    /// How the coordinator compresses its step. The run goes on from the model that results.
    pub compress_down: Option<Compression>,
    /// Makes each round one step of FedBuff, for which no client waits for another.
    pub asynchronous: Option<Asynchronous>,
    /// Whether the run also writes its metrics for TensorBoard, to `tensorboard/` in its folder.
    pub tensorboard: bool,
}

/// Which model a run gives to the workers that save one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Deliver {
    /// The model of the last round.
    #[default]
    Last,
    /// The best model by `keep_best`.
    Best,
}

impl std::str::FromStr for Deliver {
    type Err = Error;

    fn from_str(given: &str) -> Result<Self> {
        match given {
            "last" => Ok(Self::Last),
            "best" => Ok(Self::Best),
            other => {
                Err(Error::Invalid(format!("deliver is last or best, not {}", text::line(other))))
            }
        }
    }
}

impl Settings {
    /// FedAvg with seed 0, in which all of `clients` train and evaluate in each round.
    pub fn new(clients: Roster) -> Self {
        Self {
            clients,
            fraction: 1.0,
            strategy: Strategy::default(),
            buffers: Vec::new(),
            seed: 0,
            config: Dict::new(),
            quorum: 1.0,
            deadline: None,
            retries: 0,
            interval: None,
            max_samples: None,
            max_reply: DEFAULT_MAX_REPLY,
            evaluate_every: 1,
            evaluate_fraction: 1.0,
            keep_best: None,
            out: None,
            model: None,
            reset_state: Vec::new(),
            secure: None,
            privacy: None,
            privacy_key: None,
            abandon_round: false,
            ship: false,
            include: Vec::new(),
            same_code: false,
            identity: None,
            keep_every: None,
            fork: None,
            patience: None,
            deliver: Deliver::Last,
            evaluate_first: false,
            compress: None,
            compress_down: None,
            asynchronous: None,
            tensorboard: false,
        }
    }

    /// The clients' names, if the settings are valid for `app`.
    pub(crate) fn check(&self, app: &App) -> Result<Vec<String>> {
        let names = self.clients.names().map_err(Error::Invalid)?;
        let shares = [
            ("fraction", self.fraction, self.fraction > 0.0, "above 0 and at most 1"),
            ("quorum", self.quorum, self.quorum >= 0.0, "from 0 to 1"),
            (
                "evaluate_fraction",
                self.evaluate_fraction,
                self.evaluate_fraction >= 0.0,
                "from 0 to 1",
            ),
        ];
        for (name, share, enough, range) in shares {
            if !enough || share > 1.0 {
                return Err(Error::Invalid(format!("{name} must be {range}, not {share}")));
            }
        }
        if self.deadline.is_some_and(|deadline| deadline.is_zero()) {
            return Err(Error::Invalid("deadline must be above 0 seconds".into()));
        }
        let counts = [
            ("max_samples", self.max_samples),
            ("keep_every", self.keep_every),
            ("patience", self.patience),
        ];
        if let Some((name, _)) = counts.iter().find(|(_, count)| *count == Some(0)) {
            return Err(Error::Invalid(format!("{name} must be at least 1")));
        }
        self.conflict(app).map_or(Ok(()), |why| Err(Error::Invalid(why.into())))?;
        if app.evaluate.is_none() && app.queries.is_empty() {
            check_can_play(app)?;
        }
        self.goal(app)?;
        let picked = share_of(self.fraction, names.len());
        self.strategy.check_count(picked).map_err(|error| Error::Invalid(error.to_string()))?;
        Ok(names)
    }

    /// The first setting that lacks what it needs.
    fn conflict(&self, app: &App) -> Option<&'static str> {
        let has_no_best = self.keep_best.is_none();
        let can_score = app.test.is_some() || app.evaluate.is_some() && self.privacy.is_none();
        let conflicts = [
            (
                self.patience.is_some() && has_no_best,
                "patience needs keep_best, which says what a better model is",
            ),
            (
                self.deliver == Deliver::Best && has_no_best,
                "deliver is best, which needs keep_best",
            ),
            (
                self.evaluate_first && !can_score,
                "evaluate_first needs a test hook or, without privacy, an evaluate hook",
            ),
            (
                self.identity.is_some() && !self.ship,
                "identity signs a shipped app, so it needs ship",
            ),
            (
                self.tensorboard && self.out.is_none(),
                "tensorboard writes into the run's folder, so it needs out",
            ),
        ];
        conflicts.into_iter().find_map(|(applies, why)| applies.then_some(why))
    }

    /// The metric of `keep_best`, and whether more of it is better.
    pub(crate) fn goal(&self, app: &App) -> Result<Option<(&str, bool)>> {
        let Some(given) = &self.keep_best else { return Ok(None) };
        let refuse = |why: &str| {
            Err(Error::Invalid(format!("keep_best is {}, but {why}", text::line(given))))
        };
        let Some((metric, direction @ ("max" | "min"))) = given.rsplit_once(':') else {
            return refuse("must end in :max or :min, as test.accuracy:max does");
        };
        match metric.split_once('.') {
            Some(("evaluate", _)) if app.evaluate.is_none() => {
                refuse("the app has no evaluate hook")
            }
            Some(("test", _)) if app.test.is_none() => refuse("the app has no test hook"),
            Some(("server", _)) if app.round_hook.is_none() => refuse("the app has no round hook"),
            Some(("train" | "evaluate" | "test" | "server", _)) => {
                Ok(Some((metric, direction == "max")))
            }
            _ => refuse("a metric's name starts with train., evaluate., test. or server."),
        }
    }

    /// The settings that may change from round to round, for the history.
    pub(crate) fn record(&self, app: &App, config: &Dict) -> Dict {
        let list =
            |texts: &[String]| Value::List(texts.iter().map(|text| text.as_str().into()).collect());
        let clients = match &self.clients {
            Roster::Count(count) => Value::Int(*count as i64),
            Roster::Names(names) => list(names),
            Roster::Online { at_least } => format!("{at_least}+").into(),
        };
        let count = |count: u64| count.try_into().map_or("inf".into(), Value::Int);
        let entries = [
            ("version", app.version.as_str().into()),
            ("clients", clients),
            ("fraction", self.fraction.into()),
            ("buffers", list(&self.buffers)),
            ("quorum", self.quorum.into()),
            ("deadline", self.deadline.map(|deadline| deadline.as_secs_f64()).into()),
            ("retries", count(self.retries)),
            ("evaluate_every", Value::Int(self.evaluate_every as i64)),
            ("evaluate_fraction", self.evaluate_fraction.into()),
            ("keep_best", self.keep_best.clone().into()),
            ("config", config.clone().into()),
        ];
        let optional = [
            ("interval", self.interval.map(|interval| interval.as_secs_f64().into())),
            ("max_samples", self.max_samples.map(count)),
            ("max_reply", Some(self.max_reply).filter(|n| *n != DEFAULT_MAX_REPLY).map(count)),
            ("ship", self.ship.then_some(true.into())),
            ("include", (!self.include.is_empty()).then(|| list(&self.include))),
            ("same_code", self.same_code.then_some(true.into())),
            ("keep_every", self.keep_every.map(count)),
            ("patience", self.patience.map(count)),
            ("deliver", (self.deliver == Deliver::Best).then(|| "best".into())),
            ("compress", self.compress.map(|it| it.to_string().into())),
            ("compress_down", self.compress_down.map(|it| it.to_string().into())),
            ("asynchronous", self.asynchronous.map(|it| it.to_string().into())),
        ];
        let given = optional.into_iter().filter_map(|(name, value)| Some((name, value?)));
        entries.into_iter().chain(given).map(|(name, value)| (name.into(), value)).collect()
    }
}

/// Fails unless `app` can run rounds. An app that can't may still evaluate, and answer queries.
pub(crate) fn check_can_play(app: &App) -> Result<()> {
    match app.train.is_some() || app.round_hook.is_some() {
        true => Ok(()),
        false => Err(Error::Invalid("the app has no train hook".into())),
    }
}

impl Roster {
    /// Reads what [`Settings::record`] has as `clients`.
    pub(crate) fn from_record(value: &Value) -> Option<Self> {
        Some(match value {
            Value::Int(count) => Self::Count((*count).try_into().ok()?),
            Value::Str(text) => Self::Online { at_least: text.strip_suffix('+')?.parse().ok()? },
            names => Self::Names(redpoll_tensor::record::from_value(names.clone()).ok()?),
        })
    }

    /// How many clients a run starts with.
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Count(count) | Self::Online { at_least: count } => *count,
            Self::Names(names) => names.len(),
        }
    }

    fn names(&self) -> Result<Vec<String>, String> {
        let count = self.len();
        if !(1..=MAX_CLIENTS).contains(&count) {
            return Err(format!("a run needs from 1 to {MAX_CLIENTS} clients, not {count}"));
        }
        let Self::Names(names) = self else {
            return Ok((0..count).map(|n| n.to_string()).collect());
        };
        let mut seen = HashSet::new();
        for name in names {
            redpoll_sys::names::check_name("a client's name", name)?;
            if !seen.insert(name) {
                return Err(format!("client {} comes twice in the roster", text::line(name)));
            }
        }
        Ok(names.clone())
    }
}
