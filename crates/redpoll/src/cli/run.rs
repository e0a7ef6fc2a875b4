use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use redpoll_runner::cluster::ClusterRunner;
use redpoll_tensor::checkpoint::Files;
use redpoll_tensor::{Home, text};

use super::aggregate::Rule;
use super::output::{complain, counted, number, say};
use super::values::{config, seconds};
use super::{Host, Result};
use crate::{Dict, LocalRunner, Roster, Round, Run, Settings, StoreRunner};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub(super) struct Arguments {
    /// The Python file of the app; FILE:NAME if it has several
    app: OsString,
    /// How many clients there are, or their names
    #[arg(long, value_name = "N|NAME,...", value_parser = roster)]
    clients: Roster,
    /// The last round to play
    #[arg(long, value_name = "N")]
    rounds: u64,
    /// The run's folder; the run goes on from what it holds [default: runs/APP]
    #[arg(short, long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The share of the clients that trains in a round
    #[arg(long, default_value_t = 1.0, value_name = "SHARE")]
    fraction: f64,
    #[command(flatten)]
    rule: Rule,
    /// The source of all of the run's chance
    #[arg(long, default_value_t = 0, value_name = "N")]
    seed: u64,
    /// An entry of ctx.config, as JSON or text; or all of them, as a JSON object
    #[arg(long, value_name = "KEY=VALUE", value_parser = config)]
    config: Vec<Dict>,
    /// The share of the picked clients that must succeed
    #[arg(long, default_value_t = 1.0, value_name = "SHARE")]
    quorum: f64,
    /// Cut off the clients that take longer
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    deadline: Option<Duration>,
    /// How many more tries a round without quorum gets
    #[arg(long, default_value_t = 0, value_name = "N")]
    retries: u64,
    /// Evaluate and test in every Nth round; 0 for never
    #[arg(long, default_value_t = 1, value_name = "N")]
    evaluate_every: u64,
    /// The share of the clients that evaluates
    #[arg(long, default_value_t = 1.0, value_name = "SHARE")]
    evaluate_fraction: f64,
    /// Keep the best model as best.safetensors, as in test.accuracy:max
    #[arg(long, value_name = "METRIC:max|min")]
    keep_best: Option<String>,
    /// The first model, in place of the app's init
    #[arg(long, value_name = "FILE")]
    model: Option<PathBuf>,
    /// Whose tensors the hooks get from --model [default: torch for its own files, else numpy]
    #[arg(long, value_parser = ["numpy", "torch"], requires = "model")]
    framework: Option<String>,
    /// Train on the workers that share this directory or Redis [default: simulate the clients]
    #[arg(long, value_name = "URL", conflicts_with_all = ["workers", "threads", "devices"])]
    store: Option<OsString>,
    /// Simulate the clients on a Dask cluster: its scheduler's address, or its scheduler file
    #[arg(long, value_name = "ADDRESS", conflicts_with_all = ["workers", "store"], value_parser = NonEmptyStringValueParser::new())]
    dask: Option<String>,
    /// Worker processes; 0 runs clients in this one [default: one for each core or device]
    #[arg(long, value_name = "N")]
    workers: Option<usize>,
    /// Threads for each worker's math libraries
    #[arg(long, default_value_t = 1, value_name = "N")]
    threads: usize,
    /// The devices to deal out to the workers, as in cuda:0,cuda:1
    #[arg(long, value_name = "DEVICE,...", value_delimiter = ',')]
    devices: Vec<String>,
}

fn roster(given: &str) -> Result<Roster, String> {
    match given.parse() {
        Ok(count) => Ok(Roster::Count(count)),
        Err(_) if given.bytes().all(|byte| b"0123456789+-.".contains(&byte)) => {
            Err("give a whole count, or names with commas between them".into())
        }
        Err(_) => Ok(Roster::Names(given.split(',').map(|name| name.trim().to_owned()).collect())),
    }
}

impl Arguments {
    fn into_run(self, host: &dyn Host) -> Result<Run> {
        // The app comes first, since it may register the strategy.
        let app = host.app(&self.app)?;
        let mut settings = Settings::new(self.clients);
        let default_out =
            || Path::new("runs").join(Path::new(&self.app).file_stem().unwrap_or_default());
        settings.out = Some(self.out.unwrap_or_else(default_out));
        (settings.strategy, settings.buffers) = (self.rule.strategy.parse()?, self.rule.buffers);
        (settings.fraction, settings.seed) = (self.fraction, self.seed);
        settings.config = self.config.into_iter().flatten().collect();
        (settings.quorum, settings.deadline, settings.retries) =
            (self.quorum, self.deadline, self.retries);
        (settings.evaluate_every, settings.evaluate_fraction) =
            (self.evaluate_every, self.evaluate_fraction);
        settings.keep_best = self.keep_best;
        if let Some(path) = self.model {
            let home = self.framework.as_deref().and_then(Home::of_framework);
            let model = Files::new(host.torch(), None).open(&path)?;
            settings.model = Some(model.rehomed(|_, own| home.as_ref().unwrap_or(own).clone()));
        }
        if let Some(store) = self.store {
            return Ok(Run::new(app, settings, StoreRunner::new(store)?)?);
        }
        if let Some(address) = self.dask {
            let Self { threads, devices, .. } = self;
            return Ok(Run::new(
                app,
                settings,
                ClusterRunner { cluster: host.dask(&address)?, threads, devices },
            )?);
        }
        let runner = LocalRunner::default().threads(self.threads).devices(self.devices);
        let runner = self.workers.into_iter().fold(runner, LocalRunner::workers);
        Ok(Run::new(app, settings, runner)?)
    }
}

pub(super) fn run(arguments: Arguments, host: &dyn Host) -> Result {
    let last = arguments.rounds;
    let mut run = arguments.into_run(host)?;
    if run.round() > 0 {
        say(format!("going on after round {}", run.round()));
    }
    // It shows only on a terminal.
    let bar =
        ProgressBar::new(last).with_position(run.round()).with_finish(ProgressFinish::AndClear);
    bar.set_style(ProgressStyle::with_template(
        "{bar:30} {pos}/{len} rounds  {elapsed}, {eta} left  {wide_msg}",
    )?);
    bar.reset_eta();
    let under = bar.clone();
    run.on_notice(move |notice| under.suspend(|| complain("note", notice)));
    if !bar.is_hidden() {
        let bar = bar.clone();
        bar.enable_steady_tick(Duration::from_millis(200));
        run.on_progress(move |at| {
            bar.set_message(format!("{} {}/{} clients", at.phase.name(), at.done, at.calls))
        });
    }
    for round in run.rounds(last) {
        let round = round?;
        bar.set_position(round.number);
        bar.suspend(|| report(&round, last));
    }
    bar.finish_and_clear();
    if run.round() > 0 {
        say(format!(
            "the model of round {} is in {}",
            run.round(),
            text::path(&run.out().join("model.safetensors"))
        ));
    }
    Ok(())
}

fn report(round: &Round, last: u64) {
    let metrics = round
        .metrics
        .iter()
        .map(|(name, value)| format!("  {} {}", text::line(name), number(*value)));
    let (clients, seconds) = (counted(round.clients.len(), "client"), round.duration.as_secs_f64());
    say(format!(
        "round {}/{last}  {clients}  {seconds:.2} s{}",
        round.number,
        metrics.collect::<String>()
    ));
    round.warnings().iter().for_each(|warning| complain("warning", warning));
}
