//! What a run holds only while it calls clients: its folder, its workers, and its strategies' state.

use std::sync::Arc;

use redpoll_aggregate::Baseline;
use redpoll_runner::Runner;
use redpoll_sys::random;
use redpoll_tensor::{Dict, Value};

use crate::evidence::KnownCode;
use crate::folder::backup::BackedUp;
use crate::folder::status::{StatusRecord, StatusWriter};
use crate::folder::{RunFolder, kept};
use crate::plan::RunDirs;
use crate::privacy::{CallRecord, PrivacyProgress, RunPrivacy};
use crate::resume::RunState;
use crate::saves::{Saves, Slots};
use crate::server::{
    Downlink, Occasion, RoundEnd, RoundStart, RunStrategies, Server, ServerTools, UnderWay,
};
use crate::shown_settings::shown_settings;
use crate::simulated_time::SimulatedTime;
use crate::{Error, Result, Round, config, watch};

/// A run that holds its folder and its workers. The fields are dropped in their order, so the workers
/// end before the folder is unlocked.
pub(crate) struct ActiveRun {
    /// `None` while a server has the tools.
    pub(crate) tools: Option<ServerTools>,
    /// `server.state`, as of the last commit.
    pub(crate) state: Dict,
    /// The last round, if the app has a round hook.
    pub(crate) last: Option<Arc<Round>>,
    backed_up: BackedUp,
    /// The saves of the kept rounds, which real workers must not overwrite.
    pub(crate) kept: Vec<Arc<Saves>>,
    pub(crate) known_code: KnownCode,
    /// While an interrupted round is finished with the config that it began with: that config, and the
    /// one that the round would have had otherwise.
    postponed_config: Option<(Dict, Dict)>,
    /// The saves that the folder had when the run took it.
    resumed_with: Arc<Saves>,
    /// `None` unless the run has been started for rounds.
    pub(crate) status: Option<StatusWriter>,
    pub(crate) folder: RunFolder,
}

/// The run's strategies, with the state that `folder` has for its own. Fails if that does not fit.
pub(crate) fn strategies_of(run: &RunState, folder: Option<&RunFolder>) -> Result<RunStrategies> {
    let (settings, checkpoint) = (&run.plan.settings, &run.checkpoint);
    let mut strategies = RunStrategies::new(settings);
    let stored = folder.filter(|_| checkpoint.is_committed());
    if let Some((folder, state)) = stored.map(|it| (it, it.strategy_state(checkpoint.round))) {
        if settings.strategy.has_state() {
            strategies.own.load_state(&folder.present(state)?)?;
        } else if state.exists() {
            let name = settings.strategy.name();
            let why =
                format!("it has used a strategy of your own called {name}: register that first");
            return Err(folder.cannot_resume(why));
        }
    }
    // A round hook may aggregate other models than the run's.
    if run.plan.hooks.app.round_hook.is_none() && run.model.any_value().is_none() {
        strategies.own.fit_to(&run.model)?;
    }
    Ok(strategies)
}

/// What the runner of `run`, which has this `id`, is told of its `folder`.
pub(crate) fn dirs_of(run: &RunState, folder: &RunFolder, id: String) -> RunDirs {
    let (is_resumed, forked_from) = (run.checkpoint.is_committed(), run.checkpoint.ancestors());
    RunDirs { id, is_resumed, forked_from, clients: folder.clients(), scratch: folder.scratch() }
}

/// The saves of the rounds that `run` has kept. One that does not open gets a warning.
fn kept_saves(run: &mut RunState) -> Vec<Arc<Saves>> {
    let mut saves = Vec::new();
    for round in kept::rounds(&run.out) {
        match kept::checkpoint_in(&kept::folder_of(&run.out, round)) {
            Ok(checkpoint) => saves.push(checkpoint.saves),
            Err(error) => run
                .warnings
                .push(format!("workers won't keep their state of round {round}: {error}")),
        }
    }
    saves
}

/// What `status.json` says of `run` from its start on.
fn status_of(RunState { plan, checkpoint, last_round, .. }: &RunState) -> StatusRecord {
    let (settings, privacy) =
        (plan.settings.record(&plan.hooks.app, &checkpoint.config), plan.terms.privacy.as_ref());
    StatusRecord {
        last_round: *last_round,
        settings: shown_settings(&settings, checkpoint.seed, &checkpoint.strategy, &plan.terms),
        is_private: privacy.is_some(),
        epsilon_budget: privacy.and_then(|it| it.epsilon),
        ..StatusRecord::default()
    }
}

fn in_use() -> Error {
    Error::Invalid("the run's server is in use".into())
}

impl ActiveRun {
    /// Starts the workers of `run`, which has caught up with its locked `folder`. `plays` says whether
    /// rounds follow. If none do, nothing in the folder changes.
    pub(crate) fn start(
        run: &mut RunState,
        runner: &dyn Runner,
        folder: RunFolder,
        plays: bool,
    ) -> Result<Self> {
        if plays {
            run.plan.status.open(&folder.scratch());
        }
        let mut active = Self {
            tools: None,
            state: Dict::new(),
            last: None,
            backed_up: BackedUp::default(),
            kept: Vec::new(),
            known_code: KnownCode::new(),
            postponed_config: None,
            resumed_with: run.checkpoint.saves.clone(),
            status: plays.then(|| StatusWriter::begin(&run.out, status_of(run))),
            folder,
        };
        let started = active.start_workers(run, runner, plays);
        active.record_failure(started).map(|()| active)
    }

    /// Gives `result` back. If it is an error, the run's status will say that the run has ended with it.
    pub(crate) fn record_failure<T>(&mut self, result: Result<T>) -> Result<T> {
        result.inspect_err(|error| self.status.iter_mut().for_each(|it| it.on_error(error)))
    }

    /// Starts the workers, and reads what the folder has kept for the next round.
    fn start_workers(
        &mut self,
        run: &mut RunState,
        runner: &dyn Runner,
        plays: bool,
    ) -> Result<()> {
        let folder = &self.folder;
        let (mut strategies, saved) =
            (strategies_of(run, Some(folder))?, folder.server_state(&run.checkpoint)?);
        strategies.saved = saved.strategies;
        let mut privacy =
            folder.privacy(&run.checkpoint, run.plan.settings.privacy_key.as_deref())?;
        let id = run.checkpoint.id.clone().map_or_else(|| random::hex_digits(32), Ok)?;
        let lacks_a_checkpoint =
            plays && !run.plan.simulates && !run.plan.terms.any() && !run.checkpoint.is_committed();
        let id = if lacks_a_checkpoint { folder.first_id(id)? } else { id };
        run.checkpoint.id = Some(id.clone());
        let mut session = run.plan.start(runner, dirs_of(run, folder, id))?;
        if plays && !run.plan.simulates {
            run.plan.code.keep_in(&run.out)?;
            (self.kept, self.known_code) = (kept_saves(run), watch::known_code(&run.out)?);
        }
        if plays {
            run.settle_saves(folder)?;
        }
        notice_a_change_of_runner(run);
        run.plan.settle_roster(session.as_mut(), &mut run.checkpoint.roster)?;
        privacy.set_run(run.checkpoint.id.as_deref().unwrap_or_default(), &run.checkpoint.branch);
        if run.plan.terms.any() && plays {
            begin_under_terms(run, folder, &mut privacy)?;
        }
        let checkpoint = &run.checkpoint;
        let last = (checkpoint.round > 0 && run.plan.hooks.app.round_hook.is_some())
            .then(|| checkpoint.beyond_the_line.round(&checkpoint.line, run.model.clone()));
        let checked_model = Baseline::new(run.model.clone()).ok();
        let (plan, mut under_way) = (&run.plan, UnderWay::new(folder.scratch()));
        if plays && plan.settings.asynchronous.is_some() {
            // Each model that a call has started from holds a file open.
            redpoll_sys::process::allow_all_open_files();
            let now = plan.simulates.then(|| checkpoint.clock.unwrap_or_default().now);
            let model_of = |round| folder.starting_model(checkpoint, round, &run.model);
            under_way.restore(folder.calls(checkpoint)?, &plan.names, now, model_of)?;
        }
        let feedback =
            (plays && plan.settings.compress_down.is_some()).then(|| folder.feedback(checkpoint));
        let downlink = Downlink::new(plan.simulates, feedback.transpose()?.unwrap_or_default());
        self.tools =
            Some(ServerTools { session, strategies, privacy, checked_model, downlink, under_way });
        (self.state, self.last) = (saved.state, last.transpose()?.map(Arc::new));
        Ok(())
    }

    /// The server of the round with this `number`, which starts from the run's last commit.
    pub(crate) fn open_server(
        &mut self,
        run: &RunState,
        occasion: Occasion,
        number: u64,
    ) -> Result<Server> {
        let (plan, last) = (&run.plan, &run.checkpoint);
        let (mut saves, mut reset) = (last.saves.clone(), Vec::new());
        if !plan.settings.reset_state.is_empty() {
            reset = plan.reset_state(Arc::make_mut(&mut saves), &last.reset)?;
        }
        // A call outside of a round sees the emptied state, but does not record the reset.
        reset.retain(|_| occasion != Occasion::Aside);
        let mut warnings = self.backed_up.refresh(&self.folder);
        warnings.retain(|warning| plan.is_new(warning));
        let kept = self.backed_up.saves().chain(&self.kept).chain([&last.saves]).cloned().collect();
        let interval = plan.settings.interval.filter(|_| last.round > 0);
        let (mut own_plan, mut config) = (plan.clone(), last.config.clone());
        let ledger = &self.privacy()?.ledger;
        let is_replay =
            occasion != Occasion::Aside && ledger.round == number && !ledger.calls.is_empty();
        if is_replay && plan.is_open && ledger.roster.len() > plan.names.len() {
            own_plan.names = ledger.roster.clone().into();
        }
        let saved = (is_replay && ledger.calls.iter().any(CallRecord::is_fixed))
            .then(|| ledger.config.clone());
        self.postponed_config = saved.filter(|saved| !Value::are_identical_dicts(saved, &config)).map(|saved| {
            warnings.push(format!("round {number} was under way, and is finished with the config that it began with"));
            (saved.clone(), std::mem::replace(&mut config, saved))
        });
        let has_clock =
            plan.has_simulated_clock() || plan.simulates && plan.settings.asynchronous.is_some();
        let start = RoundStart {
            plan: own_plan,
            clock: (has_clock && occasion != Occasion::Aside)
                .then(|| SimulatedTime::after(last.clock, interval)),
            occasion,
            number,
            config,
            privacy: PrivacyProgress {
                terms: (*plan.terms).clone(),
                ..last.privacy.clone().unwrap_or_default()
            },
            state: self.state.clone(),
            feedback_since: last.feedback_since.unwrap_or(number),
            last: self.last.clone(),
            saves,
            slots: Slots { branch: last.branch.clone(), kept },
            resumed_with: Some(self.resumed_with.clone()),
            scratch: self.folder.scratch(),
        };
        let server = Server::open(start, self.tools.take().ok_or_else(in_use)?);
        server.record(|round, _| {
            (round.reset, round.warnings) = (reset, warnings);
            Ok(())
        })?;
        Ok(server)
    }

    /// Takes the tools back from `server`, however its round has gone.
    pub(crate) fn close_server(&mut self, server: Server) -> Result<RoundEnd> {
        let (mut end, tools) = server.close()?;
        self.tools = Some(tools);
        end.next_config = self
            .postponed_config
            .take()
            .map(|(saved, given)| config::resumed(end.config.clone(), &saved, &given));
        Ok(end)
    }

    pub(crate) fn privacy(&mut self) -> Result<&mut RunPrivacy> {
        self.tools.as_mut().map(|tools| &mut tools.privacy).ok_or_else(in_use)
    }

    pub(crate) fn tools(&self) -> Result<&ServerTools> {
        self.tools.as_ref().ok_or_else(in_use)
    }
}

/// Stores what a run with terms needs before its first call, and applies `abandon_round`.
fn begin_under_terms(
    run: &mut RunState,
    folder: &RunFolder,
    privacy: &mut RunPrivacy,
) -> Result<()> {
    folder.make_secret();
    privacy.store()?;
    let (ledger, checkpoint) = (&privacy.ledger, &mut run.checkpoint);
    let is_under_way =
        !ledger.calls.is_empty() && (ledger.round > checkpoint.round || !checkpoint.is_committed());
    if std::mem::take(&mut run.abandons) && is_under_way {
        (run.plan.notify)(&format!("round {} is abandoned, and is run again", ledger.round));
        privacy.drop_calls();
        privacy.save()?;
    } else if is_under_way {
        (run.plan.notify)(&format!(
            "round {} was under way, and goes on with the replies that it had. If a site's app, data or flags have changed since, give --abandon-round (abandon_round=True)",
            ledger.round
        ));
    }
    if !checkpoint.is_committed() {
        checkpoint.privacy =
            Some(PrivacyProgress { terms: (*run.plan.terms).clone(), ..<_>::default() });
        folder.save(checkpoint)?;
    }
    Ok(())
}

/// Says so if a simulation goes on with real workers, or the reverse, as after a forgotten flag.
fn notice_a_change_of_runner(RunState { plan, checkpoint, .. }: &RunState) {
    // The checkpoint has a roster only for real workers that the run was not given by name.
    let was_named = matches!(checkpoint.settings.get("clients"), Some(Value::List(_)));
    if !checkpoint.is_committed() || was_named {
        return;
    }
    let what = match (checkpoint.roster.is_empty(), plan.simulates) {
        (true, false) => "was simulated, and goes on with real workers",
        (false, true) => "has had real workers, and goes on as a simulation",
        _ => return,
    };
    (plan.notify)(&format!("the run in this folder {what}"));
}
