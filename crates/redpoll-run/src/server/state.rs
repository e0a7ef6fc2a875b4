//! A round under way: what it started from, its clients' accepted state, and what it has recorded.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use redpoll_aggregate::{Baseline, Error as AggregateError, buffers, copies};
use redpoll_runner::{Reply, Session};
use redpoll_sys::exclusive::Exclusive;
use redpoll_tensor::{Dict, Model, Retention, Spool};
use redpoll_worker::client::details::CallDetails;

use super::downlink::Downlink;
use super::results::CallResults;
use super::strategies::RunStrategies;
use super::under_way::{SMALL_MODEL, UnderWay};
use crate::error::clients_named;
use crate::plan::Plan;
use crate::privacy::{PrivacyProgress, RunPrivacy};
use crate::report::{prefixed, seconds};
use crate::saves::{Saves, Slots};
use crate::simulated_time::SimulatedTime;
use crate::{Error, Phase, Result, Round};

/// What a server is opened for.
#[derive(Clone, PartialEq)]
pub(crate) enum Occasion {
    Round,
    Init,
    /// Calls outside of a round, which change no state. Their replies outlast the server.
    Aside,
    /// A site passes on one call of the larger run, which has these details.
    Site(CallDetails),
}

/// What a server takes over from its run, and hands back when it is closed.
pub(crate) struct ServerTools {
    pub(crate) session: Box<dyn Session>,
    pub(crate) strategies: RunStrategies,
    pub(crate) privacy: RunPrivacy,
    /// The latest model whose values have been checked. Another with the same bits needs neither a
    /// check nor a copy.
    pub(crate) checked_model: Option<Baseline>,
    pub(crate) downlink: Downlink,
    /// The calls of an asynchronous run, which outlast its rounds.
    pub(crate) under_way: UnderWay,
}

impl ServerTools {
    /// Takes the `reply` to one of an asynchronous run's calls.
    pub(super) fn hear_of_training(&mut self, reply: Reply) -> Result<()> {
        let held_up_until = self.session.held_up_until(&reply.call.target);
        let again = self.under_way.on_reply(reply, held_up_until)?;
        Ok(again.into_iter().try_for_each(|call| self.session.submit(call))?)
    }

    /// Calls an asynchronous run's open calls off. If the run goes on, they are made again.
    pub(crate) fn call_off_training(&mut self) -> Result<()> {
        if self.under_way.has_open_calls() {
            self.under_way.forget_open_calls();
            self.session.cancel(&UnderWay::owns)?;
        }
        Ok(())
    }
}

/// What a round starts from.
pub(crate) struct RoundStart {
    pub(crate) plan: Plan,
    pub(crate) occasion: Occasion,
    pub(crate) number: u64,
    pub(crate) config: Dict,
    /// `server.state`.
    pub(crate) state: Dict,
    pub(crate) last: Option<Arc<Round>>,
    pub(crate) clock: Option<SimulatedTime>,
    /// The round since which `compress` has had error feedback without a break.
    pub(crate) feedback_since: u64,
    /// The accepted saves of clients' state.
    pub(crate) saves: Arc<Saves>,
    pub(crate) slots: Slots,
    pub(crate) privacy: PrivacyProgress,
    /// The saves that were committed before this coordinator started. A site has none.
    pub(crate) resumed_with: Option<Arc<Saves>>,
    /// Where replies wait that don't fit in memory.
    pub(crate) scratch: PathBuf,
}

/// What a round leaves behind. Nothing of it lasts until it is committed.
pub(crate) struct RoundEnd {
    pub(crate) round: Round,
    pub(crate) config: Dict,
    /// The next round's config, if it has changes that this round had to do without.
    pub(crate) next_config: Option<Dict>,
    pub(crate) state: Dict,
    pub(crate) clock: Option<SimulatedTime>,
    pub(crate) saves: Arc<Saves>,
    pub(crate) privacy: PrivacyProgress,
    /// The roster, if it is open.
    pub(crate) roster: Option<Vec<String>>,
    /// Whether it is to be the run's last.
    pub(crate) is_last: bool,
    /// Whether it is no round, but an `init`.
    pub(crate) is_init: bool,
}

/// A call's results, until their round ends. Code that needs the core too must lock the core first.
pub(super) type SharedResults = Exclusive<Option<CallResults>>;

/// The state of one round. The other files of this folder add the methods that call clients.
pub(super) struct ServerCore {
    /// Its config, state, clock, saves and roster change as the round goes on.
    pub(super) start: RoundStart,
    pub(super) tools: ServerTools,
    pub(super) began: Instant,
    pub(super) round: Round,
    /// The config that the round began with.
    pub(super) first_config: Dict,
    /// How many calls have been made.
    pub(super) calls: u64,
    pub(super) has_trained: bool,
    /// The last `train`. It is recorded only when no more of its updates can be refused.
    pub(super) last_train: Option<Arc<SharedResults>>,
    pub(super) all_results: Vec<Weak<SharedResults>>,
    /// Each client's index in the roster, once one has been looked up.
    pub(super) indices: HashMap<String, usize>,
    /// Who was online when the round first asked, if the roster is open.
    pub(super) online: Option<Vec<usize>>,
    pub(super) is_last: bool,
    /// An error that is not the clients' or the hook's. A hook that catches it can't go on.
    pub(super) trouble: Option<String>,
}

/// Runs `work` on results whose round has not ended.
pub(super) fn with_results<T>(
    results: &SharedResults,
    work: impl FnOnce(&mut CallResults) -> Result<T>,
) -> Result<T> {
    let ended = "these replies are used after their round: keep what you need in server.state";
    let done = results.with(|it| work(it.as_mut().ok_or_else(|| Error::Invalid(ended.into()))?));
    done.map_err(|reentered| Error::Invalid(reentered.to_string()))?
}

impl ServerCore {
    pub(super) fn new(start: RoundStart, mut tools: ServerTools) -> Self {
        tools.strategies.start_round();
        Self {
            round: Round { number: start.number, ..Round::default() },
            first_config: start.config.clone(),
            start,
            tools,
            began: Instant::now(),
            calls: 0,
            has_trained: false,
            last_train: None,
            all_results: Vec::new(),
            indices: HashMap::new(),
            online: None,
            is_last: false,
            trouble: None,
        }
    }

    /// `model`, checked and independent of its sender's arrays. Without metadata or ties, it gets the last one's.
    pub(super) fn baseline_of(&self, model: &Model) -> Result<Baseline> {
        let known = self.tools.checked_model.as_ref();
        let mut model = model.clone();
        if let Some(known) = known.filter(|_| model.metadata().is_empty()) {
            model = model.with_metadata(known.model().metadata().clone());
        }
        if let Some(known) = known.filter(|_| model.layout().tied_names().is_empty()) {
            model = model.with_tied_names(&known.model().layout().tied_names());
        }
        match known {
            Some(known) if copies::are_equal(known.model(), &model)? => Ok(known.clone()),
            _ => Ok(Baseline::new(copies::copied(&model)?.sharing_ties())?),
        }
    }

    /// Makes the states that the clients of a `train` have saved those of their next calls.
    pub(super) fn accept_saves(&mut self, results: &mut CallResults) {
        let mut unstamped = Vec::new();
        for (index, save) in &results.policy.results().succeeded {
            let Some(save) = save.as_ref().filter(|_| !results.replaced_saves.contains_key(index))
            else {
                continue;
            };
            let client = &results.names[*index];
            unstamped.extend(save.stamp.is_none().then_some(client));
            let before = Arc::make_mut(&mut self.start.saves).insert(client.clone(), save.clone());
            results.replaced_saves.insert(*index, before);
        }
        if !unstamped.is_empty() && self.start.plan.is_new("unstamped saves") {
            self.round.warnings.push(format!(
                "upgrade Redpoll at {}: the first release keeps no ctx.state for backups, and may mix up the state of a run and its copy",
                clients_named(&unstamped)
            ));
        }
    }

    /// Undoes `accept_saves` for one client.
    pub(super) fn roll_back(&mut self, results: &mut CallResults, index: usize) {
        let Some(before) = results.replaced_saves.remove(&index) else { return };
        let (saves, client) = (Arc::make_mut(&mut self.start.saves), &results.names[index]);
        match before {
            Some(save) => saves.insert(client.clone(), save),
            None => saves.remove(client),
        };
    }

    /// Gives the round this `warning`, unless an earlier round has had it.
    pub(super) fn warn_once(&mut self, warning: &str) {
        if self.start.plan.is_new(warning) {
            self.round.warnings.push(format!("round {}: {warning}", self.start.number));
        }
    }

    /// Gives the warnings about the run's `buffers` that apply to `model`.
    pub(super) fn warn_of_buffers_in(&mut self, model: &Model) -> Result<()> {
        let (_, warnings) = buffers::find(model.layout(), &self.start.plan.settings.buffers)?;
        self.round.warnings.extend(warnings.into_iter().filter(|it| self.start.plan.is_new(it)));
        Ok(())
    }

    /// Records the failures of a `train` whose updates can no longer be refused.
    pub(super) fn close_train(&mut self, train: &mut CallResults, label: &str) -> Result<()> {
        let is_round = self.start.occasion == Occasion::Round;
        if is_round
            && train.sent_strategys_extra
            && !train.has_moved_control
            && !train.in_name_order().is_empty()
        {
            self.warn_once(
                "scaffold has sent its control with a train that it has not aggregated, so its control no longer follows the clients': give such a train an extra of its own",
            );
        }
        self.record_failures(train, label)
    }

    /// Records a call's failures, and its metrics that could not be pooled.
    pub(super) fn record_failures(&mut self, results: &mut CallResults, label: &str) -> Result<()> {
        for (client, cause) in results.failures() {
            let cause = if label.is_empty() { cause } else { format!("in {label}: {cause}") };
            self.round.add_failure(&client, cause);
        }
        for (index, why) in results.metrics()?.left_out.clone() {
            let clients = self.round.skipped.entry((results.phase.name(), why)).or_default();
            clients.push(results.names[index].clone());
        }
        Ok(())
    }

    /// Makes a call's metrics the round's.
    pub(super) fn record_metrics(&mut self, results: &mut CallResults) -> Result<()> {
        let (prefix, all) = (results.phase.name(), results.metrics()?.clone());
        self.round.add_metrics(prefix, all.metrics, all.pooled);
        for (index, score) in results.scores().iter().filter(|_| results.sum.is_none()) {
            let own = self.round.client_metrics.entry(results.names[*index].clone()).or_default();
            own.extend(prefixed(prefix, score.metrics.clone()));
        }
        Ok(())
    }

    /// Ends the round's function, which has made `model`. Its replies are of no more use. `compress_down`
    /// applies to the step from any `last` model.
    pub(super) fn end_function(&mut self, model: &Model, last: Option<&Model>) -> Result<Model> {
        if let Some(trouble) = &self.trouble {
            return Err(Error::Invalid(format!(
                "the hook can't go on after this error: {trouble}"
            )));
        }
        let train = self.last_train.take();
        let mut train = train.and_then(|results| results.with(Option::take).ok().flatten());
        self.close_replies();
        // A model that clients' updates are checked against must be fit for that in the next round too.
        let is_checked = train.as_ref().is_some_and(|train| train.baseline.is_some());
        self.tools.checked_model =
            match model.any_value().is_none().then(|| self.baseline_of(model)) {
                Some(Err(Error::Aggregate(AggregateError::Invalid(why)))) if is_checked => {
                    return Err(Error::Invalid(format!("the hook's result is refused: {why}")));
                }
                Some(Err(Error::Aggregate(AggregateError::Invalid(why)))) => {
                    self.warn_once(&why);
                    None
                }
                baseline => baseline.transpose()?,
            };
        let has_moved = last.map_or(Ok(false), |last| self.compress_step(last))?;
        if let Some(train) = &mut train {
            self.record_training(train)?;
            if has_moved && train.combined.is_some() {
                self.record_distances(train)?;
            }
        }
        match &self.tools.checked_model {
            Some(baseline) => Ok(baseline.model().clone()),
            None => Ok(model.copied()?),
        }
    }

    /// Under `compress_down`, replaces the round's model by what the compressed step from `last` gives.
    /// Gives whether it has.
    fn compress_step(&mut self, last: &Model) -> Result<bool> {
        let settings = self.start.plan.settings.clone();
        let Some(compression) = settings.compress_down else { return Ok(false) };
        let new = self.tools.checked_model.as_ref().map(Baseline::model);
        // An asynchronous run's calls hold their steps for many rounds.
        let in_memory = if settings.asynchronous.is_some() { SMALL_MODEL } else { usize::MAX };
        let retention = Retention::new(in_memory, Spool::new(self.start.scratch.clone()));
        let Some(model) = self.tools.downlink.compress_step(
            compression,
            &settings.buffers,
            last,
            new,
            retention,
        )?
        else {
            self.warn_once(
                "compress_down does not apply to a model that has other tensors than the last",
            );
            return Ok(false);
        };
        self.warn_of_buffers_in(model.model())?;
        self.tools.checked_model = Some(model);
        Ok(true)
    }

    /// Makes `train` the call that the round describes.
    fn record_training(&mut self, train: &mut CallResults) -> Result<()> {
        self.close_train(train, "")?;
        self.record_metrics(train)?;
        let name = |index: &usize| train.names[*index].clone();
        let Some(combined) = &train.combined else {
            self.round.clients = train.scores().keys().map(name).collect();
            self.round.samples = train.samples();
            return if train.sum.is_some() { Ok(()) } else { self.record_distances(train) };
        };
        self.round.clients = combined.keys().map(name).collect();
        self.round.samples = combined.values().map(|(samples, _)| samples).sum();
        self.round.distances = combined.iter().map(|(at, (_, far))| (name(at), *far)).collect();
        Ok(())
    }

    /// Measures updates that a hook has combined itself, if they have the layout of the round's model.
    fn record_distances(&mut self, train: &CallResults) -> Result<()> {
        let Some(centre) = train.baseline.as_ref().and(self.tools.checked_model.as_ref()) else {
            return Ok(());
        };
        let mut updates = Vec::new();
        for index in train.kept.keys() {
            let update = train.update(*index, false)?.model;
            let Ok(data) = update.paired_with(centre.model().layout()) else { return Ok(()) };
            updates.push(centre.model().with_data(data));
        }
        let distances = centre.distances(&updates.iter().collect::<Vec<_>>())?;
        let clients = train.kept.keys().map(|index| train.names[*index].clone());
        self.round.distances = clients.zip(distances).collect();
        Ok(())
    }

    fn close_replies(&mut self) {
        for results in self.all_results.drain(..).filter_map(|results| results.upgrade()) {
            let _ = results.with(Option::take);
        }
    }

    /// Whether `results` are those of a `train` that a later one has followed.
    pub(super) fn is_earlier_train(&self, results: &Arc<SharedResults>, phase: Phase) -> bool {
        phase == Phase::Train
            && !self.last_train.as_ref().is_some_and(|it| Arc::ptr_eq(it, results))
    }

    pub(super) fn finish(mut self) -> (RoundEnd, ServerTools) {
        self.close_replies();
        let (
            mut round,
            RoundStart { plan, occasion, config, state, clock, saves, mut privacy, .. },
        ) = (self.round, self.start);
        (round.seconds, round.clock) =
            (seconds(self.began.elapsed()), clock.map(|clock| clock.now));
        round.is_compressed = plan.settings.compress.or(plan.settings.compress_down).is_some();
        round.add_warnings(|warning| plan.is_new(warning));
        let own = plan.code.identity.digest.as_deref();
        round.warnings.extend(round.evidence.differences(own, |digest| plan.is_new(digest)));
        privacy.releases = self.tools.privacy.ledger.releases;
        if plan.terms.privacy.is_some() {
            let began = SystemTime::now().checked_sub(self.began.elapsed());
            privacy.began = began.and_then(|it| it.duration_since(UNIX_EPOCH).ok()).map(seconds);
            round.withhold();
        }
        let roster = plan.is_open.then(|| plan.names.to_vec());
        (
            RoundEnd {
                round,
                config,
                next_config: None,
                state,
                clock,
                saves,
                privacy,
                roster,
                is_last: self.is_last,
                is_init: occasion == Occasion::Init,
            },
            self.tools,
        )
    }
}
