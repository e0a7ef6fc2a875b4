//! What stays the same from round to round, and how its clients are started.

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use redpoll_privacy::terms::PrivacyTerms;
use redpoll_runner::{Job, Presence, Runner, Session};
use redpoll_sys::notice::{Notices, Notify, QUIET, to_standard_error};
use redpoll_sys::process::lock;
use redpoll_sys::text;
use redpoll_sys::wait::Wait;
use redpoll_tensor::{Dict, Value, record};
use redpoll_worker::apps::RunHeader;
use redpoll_worker::client::messages::Opening;
use redpoll_worker::client::{Hooks, guarded};
use redpoll_worker::{App, Context, Seeding, ServiceOptions, capabilities, seeds};

use crate::code::RunCode;
use crate::conflicts::check_conflicts;
use crate::privacy::{self, TermsContext};
use crate::saves::Saves;
use crate::shares::share_of;
use crate::watch::LiveStatusFile;
use crate::{Error, Phase, Progress, Result, Roster, Settings};

/// In `reset_state`, this stands for every client.
const ALL: &str = "*";

const SETUP_HINT: &str = "This setup ran on the coordinator, for the app's init, test or duration, where no worker's --set applies. ctx.is_coordinator tells setup where it runs.";

/// A run's checked settings, terms and hooks. Clones share all but `names`, `is_open`, `seeding` and the
/// callbacks that are set on them later.
#[derive(Clone)]
pub(crate) struct Plan {
    pub(crate) settings: Arc<Settings>,
    pub(crate) terms: Arc<PrivacyTerms>,
    /// The roster.
    pub(crate) names: Arc<Vec<String>>,
    /// Whether the runner simulates its clients.
    pub(crate) simulates: bool,
    /// Whether the roster is open: each round adds to it the workers that have come.
    pub(crate) is_open: bool,
    pub(crate) hooks: Arc<Hooks>,
    pub(crate) code: Arc<RunCode>,
    pub(crate) on_progress: Arc<dyn Fn(Progress) + Send + Sync>,
    pub(crate) notify: Notify,
    pub(crate) status: LiveStatusFile,
    /// The least secrecy of its clients' generators.
    pub(crate) seeding: Seeding,
    /// The warnings that have been given, of those that are given only once.
    warned: Arc<Mutex<HashSet<String>>>,
    device: String,
}

/// A run's id, and the folders that its runner uses.
pub(crate) struct RunDirs {
    pub(crate) id: String,
    pub(crate) is_resumed: bool,
    /// The ids of the runs that it is a fork of, its parent first.
    pub(crate) forked_from: Vec<String>,
    /// The folder for simulated clients' state.
    pub(crate) clients: PathBuf,
    pub(crate) scratch: PathBuf,
}

impl Plan {
    pub(crate) fn new(
        app: App,
        mut settings: Settings,
        runner: &dyn Runner,
        context: &TermsContext,
    ) -> Result<Self> {
        runner.check()?;
        check_conflicts(&settings, &app)?;
        let names = settings.check(&app)?;
        settings.config = Value::copied_dict(settings.config)?;
        let terms = privacy::settle(&settings, &app, context)?;
        let status = LiveStatusFile::new(terms.privacy.is_some());
        Ok(Self {
            code: RunCode::of(&app, &settings)?.into(),
            settings: settings.into(),
            terms: terms.into(),
            names: names.into(),
            simulates: runner.simulates(),
            is_open: false,
            hooks: Hooks::new(app),
            on_progress: Arc::new(|_| ()),
            notify: status.also_to(to_standard_error()),
            status,
            seeding: Seeding::Public,
            warned: <_>::default(),
            device: runner.device().to_owned(),
        })
    }

    pub(crate) fn start(&self, runner: &dyn Runner, at: RunDirs) -> Result<Box<dyn Session>> {
        let Self { settings, hooks, .. } = self;
        let widest_share = match &hooks.app {
            app if app.round_hook.is_some()
                || app.any_query.is_some()
                || !app.queries.is_empty() =>
            {
                1.0
            }
            app if app.evaluate.is_some() => settings.fraction.max(settings.evaluate_fraction),
            _ => settings.fraction,
        };
        if hooks.app.duration.is_some() && !self.simulates && self.is_new(seeds::DURATION) {
            (self.notify)("the app's duration hook is for simulations, so this run ignores it");
        }
        let needs = [
            (capabilities::SECRET_SEED, self.seeding == Seeding::Secret),
            (capabilities::PRIVACY, self.terms.are_applied_at_sites()),
            (capabilities::SITES, settings.same_code),
            (capabilities::COMPRESS, settings.compress.is_some()),
        ];
        let offer = self.code.offer.as_ref().filter(|_| !self.simulates);
        offer.and_then(|_| self.code.shipping_notice()).inspect(|notice| (self.notify)(notice));
        let header = RunHeader {
            app: self.code.identity.clone(),
            ships: offer.is_some(),
            same_code: settings.same_code,
            forked_from: at.forked_from,
            wants_origin: true,
        };
        Ok(runner.start(Job {
            hooks: hooks.clone(),
            header,
            offer: offer.map(|offer| offer.to_value()),
            opening: record::to_value(&self.opening()),
            needs: needs
                .into_iter()
                .filter_map(|(name, is_needed)| is_needed.then_some(name))
                .collect(),
            dir: at.clients,
            scratch: at.scratch,
            width: share_of(widest_share, settings.clients.len()),
            run: at.id,
            is_resumed: at.is_resumed,
            deadline: settings.deadline.filter(|_| !self.has_simulated_clock()),
            notify: self.notify.clone(),
        })?)
    }

    /// The chance of each client's secret lot, if clients draw lots.
    pub(crate) fn lot_rate(&self) -> Option<f64> {
        self.terms.privacy.as_ref().map(|it| it.rate).filter(|rate| *rate < 1.0)
    }

    /// Whether the app's `duration` says how long training takes.
    pub(crate) fn has_simulated_clock(&self) -> bool {
        self.simulates && self.hooks.app.duration.is_some()
    }

    /// Settles who takes part. `roster` has the workers that have joined the run, and gets more.
    pub(crate) fn settle_roster(
        &mut self,
        session: &mut dyn Session,
        roster: &mut Vec<String>,
    ) -> Result<()> {
        match self.settings.clients {
            Roster::Count(count) => {
                if let Some(names) = self.wait_for_workers(session, roster, count..=count)? {
                    *roster = names;
                }
                if roster.len() == count {
                    self.names = roster.clone().into();
                }
            }
            Roster::Online { .. } if session.presence()?.is_some() => {
                (self.names, self.is_open) = (roster.clone().into(), true);
            }
            _ => {}
        }
        session.expect((!self.is_open).then_some(&self.names));
        Ok(())
    }

    /// Waits until the `known` workers and those that are there are as many as are `wanted`, and gives
    /// them: shorter names first, then in byte order. `None` if any name will do, as in a simulation.
    pub(crate) fn wait_for_workers(
        &self,
        session: &mut dyn Session,
        known: &[String],
        wanted: RangeInclusive<usize>,
    ) -> Result<Option<Vec<String>>> {
        let (wait, mut notices) = (Wait::start(), Notices::new(self.notify.clone()));
        let old: HashSet<_> = known.iter().collect();
        while let Some(presence) = session.presence()? {
            let Presence { names, obstacles, address } = &presence;
            self.status.show_obstacles(obstacles.iter().map(|(name, it)| (name, it.clone())));
            let new = names.iter().filter(|name| !old.contains(name));
            let mut roster: Vec<_> = known.iter().chain(new).take(*wanted.end()).cloned().collect();
            let (joined, count) = (roster.len(), *wanted.start());
            if joined >= count {
                roster.sort_by(|a, b| text::name_order(a).cmp(&text::name_order(b)));
                return Ok(Some(roster));
            }
            session.expect_newcomers();
            if wait.elapsed() > QUIET {
                let approval = presence.waiting_for_approval(obstacles.keys().map(String::as_str));
                let approval = approval.map_or(String::new(), |notice| format!("; {notice}"));
                notices.say(format!(
                    "waiting for workers at {address}: {joined} of {count} have joined{approval}"
                ));
            }
            wait.pause()?;
        }
        Ok(None)
    }

    /// Shows in the live status which of a fixed roster's workers don't serve the run.
    pub(crate) fn show_obstacles(&self, session: &dyn Session) {
        if !self.simulates && !self.is_open {
            let all = self.names.iter().filter_map(|name| Some((name, session.obstacle(name)?)));
            self.status.show_obstacles(all);
        }
    }

    /// Whether `warning` has not been given yet. It is then marked as given.
    pub(crate) fn is_new(&self, warning: &str) -> bool {
        const REMEMBERED: usize = 1000;
        let mut warned = lock(&self.warned);
        if warned.len() >= REMEMBERED {
            warned.clear();
        }
        warned.insert(warning.to_owned())
    }

    /// Whether `reset_state` has `client`.
    pub(crate) fn resets(&self, client: &str) -> bool {
        self.settings.reset_state.iter().any(|name| name == client || name == ALL)
    }

    /// Takes the clients of `reset_state` out of `saves`, unless that was `done` for them before, and
    /// gives those that had a state.
    pub(crate) fn reset_state(&self, saves: &mut Saves, done: &[String]) -> Result<Vec<String>> {
        let mut reset = Vec::new();
        for name in self.settings.reset_state.iter().filter(|name| !done.contains(name)) {
            if saves.remove(name).is_some() {
                reset.push(name.clone());
            } else if self.names.contains(name) {
            } else if name == ALL {
                reset.extend(std::mem::take(saves).into_keys());
            } else if !self.names.is_empty() {
                let (name, roster) = (text::line(name), text::first_of(&self.names, 10));
                return Err(Error::Invalid(format!(
                    "reset_state has {name}, but the run's clients are {roster}"
                )));
            }
        }
        Ok(reset)
    }

    pub(crate) fn opening(&self) -> Opening {
        let config = self.with_strategy(&self.settings.config);
        Opening {
            seed: self.settings.seed,
            clients: self.settings.clients.len(),
            config,
            seeding: self.seeding,
            terms: self.terms.any().then(|| (*self.terms).clone()),
        }
    }

    /// `config` as hooks see it.
    pub(crate) fn with_strategy(&self, config: &Dict) -> Dict {
        let mut config = config.clone();
        if let Some((key, value)) = self.settings.strategy.client_config() {
            config.entry(key.into()).or_insert(value.into());
        }
        config
    }

    /// The config of the calls of one phase.
    pub(crate) fn config_of(&self, phase: Phase, round: u64, config: &Dict) -> Result<Dict> {
        let mut whole = self.with_strategy(config);
        if let Some(Some(hook)) = self.hooks.app.config_hooks.get(phase as usize) {
            let mut context = self.context(phase.name(), round, config)?;
            let more = guarded(|| hook(&mut context));
            whole.extend(more.map_err(|fault| Error::Hook { hook: "server", fault })?);
        }
        Ok(whole)
    }

    /// The context for a hook on the coordinator.
    pub(crate) fn context(&self, hook: &str, round: u64, config: &Dict) -> Result<Context> {
        let options = ServiceOptions { device: self.device.clone(), ..ServiceOptions::default() };
        let context = self.hooks.context(&self.opening(), &options, true);
        let mut context = context.map_err(|fault| Error::Hook {
            hook: seeds::SETUP,
            fault: fault.with_note(SETUP_HINT),
        })?;
        context.seed = seeds::for_call(self.settings.seed, round, hook, "");
        (context.round, context.config) = (round, self.with_strategy(config));
        Ok(context)
    }
}
