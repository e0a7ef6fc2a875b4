//! Carries the choices of a Flower project's `ServerApp` over to a run, and names what is lost.

use std::fmt::Display;

use redpoll_run::watch::StoredSettings;
use redpoll_sys::text;
use tracing::warn;

use crate::cli::Result;
use crate::cli::log::note;
use crate::cli::output::counted;
use crate::{Dict, Roster, Settings, Strategy};

/// The flags that a `ServerApp` sees while its plan is read.
pub struct ServerInputs {
    /// `--config`.
    pub config: Dict,
    /// `--rounds`.
    pub rounds: u64,
    /// The seed of the run's `init`, since the `ServerApp` makes the first model.
    pub init_seed: u32,
    /// The given flags that decide whether the `ServerApp`'s own code can run the rounds.
    pub flags: Vec<&'static str>,
}

/// What a `ServerApp` would do under Flower.
pub struct ServerPlan {
    /// The strategy as `--strategy` takes it, if Redpoll has that strategy.
    pub strategy: Option<String>,
    /// How many clients train.
    pub train: Option<Sampling>,
    /// How many clients evaluate.
    pub evaluate: Option<Sampling>,
    /// How many rounds the `ServerApp` would run.
    pub rounds: Option<u64>,
    /// The seconds that it gives a round, unless that is Flower's default.
    pub timeout: Option<f64>,
    /// A sentence for each other thing that does not carry over.
    pub dropped: Vec<String>,
    /// Its wrappers for differential privacy, and its workflows for secure aggregation.
    pub privacy: Vec<String>,
    /// Whether the `ServerApp`'s own code runs the rounds, and so does the evaluating.
    pub plays_rounds: bool,
}

/// Flower picks `fraction` of the clients, rounded down, but at least `least`.
#[derive(Clone, Copy)]
pub struct Sampling {
    /// As `fraction_train`.
    pub fraction: f64,
    /// As `min_train_nodes`.
    pub least: usize,
}

/// For each flag that a `ServerApp` can supply, whether the user gave it.
pub(super) struct GivenFlags {
    pub(super) strategy: bool,
    pub(super) fraction: bool,
    pub(super) evaluate_fraction: bool,
}

fn warn_escaped(what: impl Display) {
    warn!("{}", text::block(&what.to_string()));
}

impl ServerPlan {
    /// Fails if the project protects its clients' updates in a way that the run's `settings` don't, unless
    /// `--without-privacy` is given.
    pub(super) fn check_privacy(&self, without_privacy: bool, settings: &Settings) -> Result {
        let is_replaced = |name: &&str| match name.contains("SecAgg") {
            true => settings.secure.is_some(),
            false => settings.privacy.is_some(),
        };
        let (replaced, lost): (Vec<_>, Vec<_>) =
            self.privacy.iter().map(String::as_str).partition(is_replaced);
        if !replaced.is_empty() {
            note!(
                "the run's own terms take the place of the ServerApp's {}",
                replaced.join(" and ")
            );
        }
        if lost.is_empty() {
            return Ok(());
        }
        let names = lost.join(" and ");
        let loss = "the server adds no clipping, no noise and no masking";
        if !without_privacy {
            return Err(format!(
                "the ServerApp uses {names}, which Redpoll can't run: here {loss}\n  \
                 Give --privacy or --secure in its place or, to train without that protection, --without-privacy."
            )
            .into());
        }
        warn_escaped(format!("training without the ServerApp's {names}: {loss}"));
        Ok(())
    }

    /// Fills in the settings that no flag gave: from the run in the folder if there is one, or else
    /// from this plan.
    pub(super) fn apply(self, settings: &mut Settings, given: GivenFlags, last: u64) -> Result {
        self.dropped.iter().for_each(warn_escaped);
        if let Some(seconds) = self.timeout.filter(|_| settings.deadline.is_none()) {
            warn_escaped(format!(
                "the ServerApp's timeout of {seconds} s does not apply: give --deadline and --quorum"
            ));
        }
        if let Some(rounds) = self.rounds.filter(|rounds| *rounds != last) {
            let rounds = counted(rounds, "round");
            note!("--rounds takes the place of the ServerApp's {rounds}");
        }
        let stored = settings.out.as_deref().and_then(StoredSettings::of);

        // Parsing gives each option one spelling, so that equal strategies have equal texts.
        let spelled = |spec: String| spec.parse().map_or(spec, |known: Strategy| known.to_string());
        let strategy = SettingSources {
            flag: "--strategy",
            given: given.strategy.then(|| settings.strategy.to_string()),
            stored: stored.as_ref().map(|stored| stored.strategy.clone()),
            planned: self.strategy.map(spelled),
        };
        let strategy = strategy.choose(settings.strategy.to_string());
        settings.strategy = strategy.parse().map_err(|error| {
            format!("the project's strategy does not carry over: {error}\n  Give --strategy.")
        })?;

        let share = |flag, is_given: bool, value, stored, sampling: Option<Sampling>| {
            let planned = sampling.map(|sampling| sampling.share_of(&settings.clients));
            if let Some(least) = sampling.and_then(|it| it.unmet_least(&settings.clients))
                && !is_given
            {
                warn_escaped(format!(
                    "the ServerApp picks at least {least} clients, but with --clients N+ only \
                     its share applies, as {flag}"
                ));
            }
            SettingSources { flag, given: is_given.then_some(value), stored, planned }.choose(value)
        };
        let [train, evaluate] = match stored {
            Some(stored) => [Some(stored.fraction), Some(stored.evaluate_fraction)],
            None => [None, None],
        };
        settings.fraction =
            share("--fraction", given.fraction, settings.fraction, train, self.train);
        let evaluates_itself =
            self.evaluate.is_some_and(|it| it.fraction == 0.0) && self.plays_rounds;
        if evaluates_itself
            && !given.evaluate_fraction
            && evaluate.is_none_or(|stored| stored == 0.0)
        {
            // Redpoll's evaluation is off, which is not the ServerApp's choice and needs no note.
            settings.evaluate_fraction = 0.0;
            return Ok(());
        }
        settings.evaluate_fraction = share(
            "--evaluate-fraction",
            given.evaluate_fraction,
            settings.evaluate_fraction,
            evaluate,
            self.evaluate,
        );
        Ok(())
    }
}

/// The sources of one setting, from the highest precedence to the lowest.
struct SettingSources<T> {
    flag: &'static str,
    given: Option<T>,
    stored: Option<T>,
    planned: Option<T>,
}

impl<T: Display + PartialEq + Clone> SettingSources<T> {
    fn choose(self, default: T) -> T {
        let Self { flag, given, stored, planned } = self;
        if let Some(given) = given {
            if let Some(planned) = planned.filter(|planned| *planned != given) {
                note!("{flag} takes the place of the ServerApp's {planned}");
            }
            return given;
        }
        let fresh = planned.unwrap_or(default.clone());
        match stored {
            Some(stored) if stored != fresh => {
                warn_escaped(format!(
                    "the run in this folder keeps its {flag} {stored}, where a new run of the \
                     project would have {fresh}. To start anew, choose another --out"
                ));
                return stored;
            }
            _ if fresh != default => {
                note!("from the ServerApp: {flag} {fresh}")
            }
            _ => {}
        }
        fresh
    }
}

impl Sampling {
    /// The share with which a run picks as many clients as Flower would.
    fn share_of(self, roster: &Roster) -> f64 {
        let clients = match roster {
            Roster::Count(count) => *count as f64,
            Roster::Names(names) => names.len() as f64,
            _ => return self.fraction.min(1.0),
        };
        if self.fraction == 0.0 || clients == 0.0 {
            return self.fraction;
        }
        let picked = (self.fraction * clients).floor().max(self.least as f64).clamp(1.0, clients);
        let is_exact = (self.fraction * clients - picked).abs() < 1e-6;
        if is_exact { self.fraction } else { picked / clients }
    }

    /// `least`, if a round could pick fewer clients than that from those that are online.
    fn unmet_least(self, roster: &Roster) -> Option<usize> {
        let Roster::Online { at_least } = roster else { return None };
        let picked = ((self.fraction * *at_least as f64).round() as usize).max(1);
        (self.fraction > 0.0 && self.fraction < 1.0 && picked < self.least).then_some(self.least)
    }
}
