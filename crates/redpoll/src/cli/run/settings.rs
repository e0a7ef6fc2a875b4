//! The flags that become a run's `Settings`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use redpoll_tensor::Home;
use redpoll_tensor::checkpoint::Files;

use super::server::{GivenFlags, ServerInputs};
use crate::cli::strategy::StrategyFlags;
use crate::cli::values::{bytes, config, seconds};
use crate::cli::{CommandHost, Result};
use crate::{Asynchronous, Compression, Deliver, Dict, Model, Privacy, Roster, Secure, Settings};

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct SettingsFlags {
    /// How many clients there are, or their names; N+ for whoever is online, once N are
    #[arg(long, value_name = "N|N+|NAME,...", value_parser = roster)]
    clients: Roster,
    /// The share of the clients that trains in a round [default: 1]
    #[arg(long, value_name = "SHARE")]
    fraction: Option<f64>,
    #[command(flatten)]
    strategy_flags: StrategyFlags,
    /// The seed for the run's random choices
    #[arg(long, default_value_t = 0, value_name = "N")]
    seed: u64,
    /// Set an entry of ctx.config, as JSON or text; or set several, as a JSON object
    #[arg(long, value_name = "KEY=VALUE", value_parser = config)]
    config: Vec<Dict>,
    #[command(flatten)]
    calls: CallFlags,
    /// Have clients compress their updates
    #[arg(long, value_name = "int8|int4|topk:keep=0.01")]
    compress: Option<Compression>,
    /// Compress the coordinator's step, for workers that hold the last model
    #[arg(long, value_name = "int8|int4|topk:keep=0.01")]
    compress_down: Option<Compression>,
    /// Train asynchronously, so that no client waits for another: every=N,concurrency=N, power=0.5,
    /// max_staleness=20
    #[arg(long, value_name = "KEY=VALUE,...")]
    asynchronous: Option<Asynchronous>,
    /// The least time from the start of one round to that of the next
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    interval: Option<Duration>,
    /// Evaluate and test in every Nth round; 0 for never
    #[arg(long, default_value_t = 1, value_name = "N")]
    evaluate_every: u64,
    /// The share of the clients that evaluates [default: 1]
    #[arg(long, value_name = "SHARE")]
    evaluate_fraction: Option<f64>,
    /// Keep the best model as best.safetensors, as in test.accuracy:max
    #[arg(long, value_name = "METRIC:max|min")]
    keep_best: Option<String>,
    /// Stop after so many evaluations without a new best
    #[arg(long, value_name = "N", requires = "keep_best")]
    patience: Option<u64>,
    /// Which model the workers that have --save-model get at the end [default: last]
    #[arg(long, value_name = "last|best")]
    deliver: Option<Deliver>,
    /// Score the first model too, as round 0
    #[arg(long)]
    evaluate_first: bool,
    /// Also write the metrics for TensorBoard, to tensorboard/ in the run's folder
    #[arg(long)]
    tensorboard: bool,
    /// Keep every Nth round whole, with its clients' state, for --fork
    #[arg(long, value_name = "N")]
    keep_every: Option<u64>,
    /// Start this run from a round that another has kept, as in runs/old:5
    #[arg(long, value_name = "RUN:ROUND")]
    fork: Option<String>,
    #[command(flatten)]
    code: CodeFlags,
    /// The first model, in place of the app's init
    #[arg(long, value_name = "FILE")]
    model: Option<PathBuf>,
    /// The framework whose tensors the hooks get from --model [default: torch for PyTorch's files, else
    /// numpy]
    #[arg(long, value_parser = ["numpy", "torch", "jax"], requires = "model")]
    framework: Option<String>,
    /// Empty the ctx.state of these clients, once; * stands for all
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    reset_state: Vec<String>,
    /// Protect whole clients with differential privacy: epsilon=E or noise=Z, clip=NORM|auto,
    /// delta=1e-5, rounds=N, local=true, metrics.NAME=LOW:HIGH
    #[arg(long, value_name = "KEY=VALUE,...")]
    privacy: Option<Privacy>,
    /// A file of 32 secret bytes for the noise, which makes a simulation repeatable. It is made if it is
    /// missing [default: a new key]
    #[arg(long, value_name = "FILE")]
    privacy_key: Option<PathBuf>,
    /// Discard the secure sums of the interrupted round and run it again, as when a site that must open
    /// one is gone for good
    #[arg(long)]
    abandon_round: bool,
}

/// The flags about the app's code.
#[derive(clap::Args)]
#[group(skip)]
pub(in crate::cli) struct CodeFlags {
    /// Offer the app's files to the workers that have --apps. A worker runs them once its site has
    /// approved them
    #[arg(long)]
    ship: bool,
    /// Count these files in the app's folder towards its digest too, and ship them with it
    #[arg(long, value_name = "GLOB")]
    include: Vec<String>,
    /// Turn away a worker whose app has another digest
    #[arg(long)]
    same_code: bool,
    /// Sign the shipped app with the `redpoll identity` in this folder [default: this machine's, if it has one]
    #[arg(long, value_name = "DIR", requires = "ship")]
    identity: Option<PathBuf>,
}

impl CodeFlags {
    pub(in crate::cli) fn apply(self, settings: &mut Settings) {
        (settings.ship, settings.same_code, settings.identity) =
            (self.ship, self.same_code, self.identity);
        if !self.include.is_empty() {
            settings.include = self.include;
        }
    }
}

/// The flags that apply to each call of clients, in a round or outside of one.
#[derive(clap::Args)]
#[group(skip)]
pub(in crate::cli) struct CallFlags {
    /// The share of the picked clients that must succeed
    #[arg(long, default_value_t = 1.0, value_name = "SHARE")]
    quorum: f64,
    /// Cut off the clients that take longer than this
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    deadline: Option<Duration>,
    /// How often to try a call again that misses its quorum; inf for no limit
    #[arg(long, default_value_t = 0, value_name = "N", value_parser = retries)]
    retries: u64,
    /// The most samples that a client counts for, however many it claims
    #[arg(long, value_name = "N")]
    max_samples: Option<u64>,
    /// How many bytes a reply may have beyond what its client was sent [default: 64M]
    #[arg(long, value_name = "BYTES", value_parser = bytes)]
    max_reply: Option<u64>,
    /// Use secure aggregation, so that the run sees only sums of several clients: min=N|all,
    /// colluders=1, group=64, precision=28
    #[arg(long, value_name = "KEY=VALUE,...", num_args = 0..=1, default_missing_value = "")]
    secure: Option<Secure>,
}

impl CallFlags {
    pub(in crate::cli) fn apply(&self, settings: &mut Settings) {
        (settings.quorum, settings.deadline) = (self.quorum, self.deadline);
        (settings.retries, settings.max_samples) = (self.retries, self.max_samples);
        settings.max_reply = self.max_reply.unwrap_or(settings.max_reply);
        settings.secure = self.secure.clone().or(settings.secure.take());
    }
}

/// Opens the model at `path`, with the tensors of `framework` if one is given.
pub(in crate::cli) fn open_model(
    path: &Path,
    framework: Option<&str>,
    host: &dyn CommandHost,
) -> Result<Model> {
    let home = framework.and_then(Home::of_framework);
    let model = Files::new(host.torch(), None).open(path)?;
    Ok(model.rehomed(|_, own| home.as_ref().unwrap_or(own).clone()))
}

pub(in crate::cli) fn roster(given: &str) -> Result<Roster, &'static str> {
    match (given.parse(), given.strip_suffix('+').map(str::parse)) {
        (Ok(count), _) => Ok(Roster::Count(count)),
        (_, Some(Ok(at_least))) => Ok(Roster::Online { at_least }),
        _ if given.bytes().all(|byte| b"0123456789+-.".contains(&byte)) => {
            Err("give a whole count, or names with commas between them")
        }
        _ => Ok(Roster::Names(given.split(',').map(|name| name.trim().to_owned()).collect())),
    }
}

fn retries(given: &str) -> Result<u64, &'static str> {
    if given == "inf" { Ok(u64::MAX) } else { given.parse().map_err(|_| "give a count, or inf") }
}

impl SettingsFlags {
    pub(super) fn for_server(&self, rounds: u64) -> ServerInputs {
        let config = self.config.iter().flat_map(Clone::clone).collect();
        let keeps_best_score =
            self.keep_best.as_ref().is_some_and(|it| it.starts_with("evaluate."));
        let flags = [
            ("--strategy", self.strategy_flags.strategy.is_some()),
            ("--secure", self.calls.secure.is_some()),
            ("--privacy", self.privacy.is_some()),
            ("--evaluate-fraction", self.evaluate_fraction.is_some()),
            ("--evaluate-every", self.evaluate_every != 1),
            ("--evaluate-first", self.evaluate_first),
            ("--keep-best evaluate", keeps_best_score),
            ("--patience", self.patience.is_some()),
        ];
        let flags =
            flags.into_iter().filter_map(|(flag, is_given)| is_given.then_some(flag)).collect();
        ServerInputs {
            config,
            rounds,
            init_seed: redpoll_worker::seeds::init_seed(self.seed),
            flags,
        }
    }

    pub(super) fn given(&self) -> GivenFlags {
        GivenFlags {
            strategy: self.strategy_flags.strategy.is_some(),
            fraction: self.fraction.is_some(),
            evaluate_fraction: self.evaluate_fraction.is_some(),
        }
    }

    pub(super) fn into_settings(self, host: &dyn CommandHost) -> Result<Settings> {
        let mut settings = Settings::new(self.clients);
        (settings.strategy, settings.buffers) =
            (self.strategy_flags.parse_strategy()?, self.strategy_flags.buffers);
        (settings.fraction, settings.seed) = (self.fraction.unwrap_or(1.0), self.seed);
        settings.config = self.config.into_iter().flatten().collect();
        self.calls.apply(&mut settings);
        (settings.interval, settings.keep_best) = (self.interval, self.keep_best);
        settings.reset_state = self.reset_state.iter().map(|name| name.trim().to_owned()).collect();
        (settings.privacy, settings.privacy_key) = (self.privacy, self.privacy_key);
        (settings.abandon_round, settings.evaluate_first) =
            (self.abandon_round, self.evaluate_first);
        (settings.keep_every, settings.fork) = (self.keep_every, self.fork);
        (settings.patience, settings.deliver) = (self.patience, self.deliver.unwrap_or_default());
        (settings.compress, settings.compress_down) = (self.compress, self.compress_down);
        (settings.asynchronous, settings.tensorboard) = (self.asynchronous, self.tensorboard);
        self.code.apply(&mut settings);
        settings.evaluate_every = self.evaluate_every;
        settings.evaluate_fraction = self.evaluate_fraction.unwrap_or(1.0);
        let open = |path: PathBuf| open_model(&path, self.framework.as_deref(), host);
        settings.model = self.model.map(open).transpose()?;
        Ok(settings)
    }
}
