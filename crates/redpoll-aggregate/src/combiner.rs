//! Runs a strategy over a round's updates, and keeps its state between rounds.

use std::num::NonZero;
use std::path::PathBuf;

use redpoll_tensor::{Dict, Model, Value};

use crate::distances::DistanceTable;
use crate::folders::SeenFolders;
use crate::kernel::{self, Backend};
use crate::pass::Pass;
use crate::reference::Reference;
use crate::strategies::{self, RoundContext};
use crate::sums::MetricPool;
use crate::update::Peer;
use crate::{
    BadUpdate, Baseline, Error, Label, Result, Strategy, Update, buffers, threads, weighted_metrics,
};

/// How updates are combined. Start from the default, which is FedAvg, and set what you need.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The rule that combines the updates.
    pub strategy: Strategy,
    /// The model that updates must match, and that a server optimiser starts from.
    pub model: Option<Model>,
    /// Globs of more tensors that get the plain mean under a server optimiser or FedNova.
    pub buffers: Vec<String>,
    /// How many threads work; by default, one for each core. The result is the same.
    pub threads: Option<NonZero<usize>>,
    /// The bytes of updates that an aggregator keeps in memory; the rest go to disk.
    pub memory: usize,
    /// The folder for the updates that go to disk; by default, the system's temporary one.
    pub spill_dir: Option<PathBuf>,
}

impl Default for Options {
    fn default() -> Self {
        Strategy::default().into()
    }
}

impl From<Strategy> for Options {
    fn from(strategy: Strategy) -> Self {
        let (buffers, memory) = (Vec::new(), 128 << 20);
        Self { strategy, model: None, buffers, threads: None, memory, spill_dir: None }
    }
}

/// Combines `updates` in their order, without copying them. `options` may be just a [`Strategy`].
pub fn aggregate(updates: &[Update], options: impl Into<Options>) -> Result<Update> {
    let labelled = updates.iter().enumerate().map(|(index, update)| (Label::Index(index), update));
    Combiner::new(options.into())?.combine(labelled)
}

/// A strategy, with all that it carries from round to round.
pub struct Combiner {
    pub(crate) strategy: Strategy,
    pub(crate) reference: Option<Reference>,
    pub(crate) patterns: Vec<String>,
    pub(crate) backend: &'static dyn Backend,
    threads: Option<NonZero<usize>>,
    buffers: Vec<bool>,
    warnings: Vec<String>,
    doubts: Vec<String>,
    /// How many rounds have ended.
    rounds: u64,
    state: Dict,
    spare: Dict,
}

/// What differs between an aggregator's step and a run's.
struct StepInputs<'a> {
    checked: bool,
    distances: Option<&'a DistanceTable>,
    round: u64,
    roster: Option<usize>,
}

impl Combiner {
    /// Fails if the strategy needs a model and has none.
    pub fn new(options: Options) -> Result<Self> {
        let Options { strategy, model, buffers, threads, .. } = options;
        let mut combiner = Self { threads, ..Self::for_run(strategy, buffers) };
        match model {
            Some(model) => {
                combiner.fit_to(&model)?;
                combiner.reference = Some(Reference::new(Label::Model, model));
            }
            None if combiner.strategy.steps_from_model() => {
                return Err(Error::Invalid(format!(
                    "{} steps from the current model: give that as model= or --model",
                    combiner.strategy.name()
                )));
            }
            None => {}
        }
        Ok(combiner)
    }

    /// A combiner that is given the model anew at each [`Combiner::step_from`].
    pub fn for_run(strategy: Strategy, patterns: Vec<String>) -> Self {
        Self {
            strategy,
            reference: None,
            patterns,
            backend: kernel::fastest(),
            threads: None,
            buffers: Vec::new(),
            warnings: Vec::new(),
            doubts: Vec::new(),
            rounds: 0,
            state: Dict::new(),
            spare: Dict::new(),
        }
    }

    /// Finds the buffers of `model`. Fails if the strategy's state is of another model.
    pub fn fit_to(&mut self, model: &Model) -> Result<()> {
        model.check_tensors()?;
        if self.strategy.steps_from_model() {
            (self.buffers, self.warnings) = buffers::find(model.layout(), &self.patterns)?;
        }
        strategies::check_state(&self.strategy, model, &self.buffers, &self.state)
    }

    /// Whether the next round depends on those before it.
    pub fn holds_state(&self) -> bool {
        !self.state.is_empty()
    }

    /// What the strategy sends to clients beside `model`, if anything.
    pub fn extra_for(&self, model: &Model) -> Result<Option<Value>> {
        strategies::extra_for(&self.strategy, model, &self.state)
    }

    /// Runs `work` with the options of `strategy`, which must have the same name as the combiner's
    /// own.
    pub fn with_options_of<T>(
        &mut self,
        strategy: &Strategy,
        work: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let own = std::mem::replace(&mut self.strategy, strategy.clone());
        let result = work(self);
        self.strategy = own;
        result
    }

    /// Warnings about the options.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Warnings about the updates that [`Combiner::combine`] was last given.
    pub fn doubts(&self) -> &[String] {
        &self.doubts
    }

    /// Combines a round's `updates`, whose values are checked in the pass that combines them.
    pub fn combine<'a>(
        &mut self,
        updates: impl IntoIterator<Item = (Label, &'a Update)>,
    ) -> Result<Update> {
        let updates: Vec<_> = updates.into_iter().collect();
        let as_reference = |(label, update): &(Label, &Update)| {
            Reference::new(label.clone(), update.model.clone())
        };
        let reference = self.reference.clone().or_else(|| updates.first().map(as_reference));
        let mut reference = reference.ok_or_else(empty_round)?;
        reference.picks_one_update =
            self.strategy.name() == "krum" && self.strategy.option("keep") == Some(1.0);
        // A bare file as the reference names no base model and no quantisation, so the first folder does.
        let is_folder = |model: &Model| model.folder_settings().is_some();
        let first_folder = (updates.iter().find(|(_, update)| is_folder(&update.model)))
            .filter(|_| !is_folder(&reference.model) && !reference.picks_one_update)
            .map(as_reference);
        let known = &first_folder.as_ref().unwrap_or(&reference).model;
        let doubt = |(label, update): &(Label, &Update)| {
            Some(format!("{label} {}", update.model.doubt_about(known)?))
        };
        self.doubts = updates.iter().filter_map(doubt).collect();
        let mut folders = SeenFolders::default();
        let peers = updates.into_iter().map(|(label, update)| {
            if !reference.picks_one_update {
                folders.check(&label, &update.model)?;
                folders.add(&label, &update.model);
            }
            if let Some(folder) = first_folder.as_ref().filter(|_| is_folder(&update.model)) {
                folder.pair(label.clone(), update)?;
            }
            reference.pair(label, update)
        });
        let peers = peers.collect::<Result<Vec<_>>>()?;
        self.end_round(&reference, &peers.iter().collect::<Vec<_>>(), false)
    }

    pub(crate) fn end_round(
        &mut self,
        reference: &Reference,
        peers: &[&Peer],
        checked: bool,
    ) -> Result<Update> {
        let mut pool = MetricPool::default();
        (0..).zip(peers).for_each(|(number, peer)| pool.add(number, peer.pooled.clone()));
        let (pooled, left_out) = pool.finish();
        if let Some((number, why)) = left_out.first() {
            return Err(BadUpdate::new(&peers[*number].label, why).into());
        }
        let inputs = StepInputs { checked, distances: None, round: self.rounds + 1, roster: None };
        let model = self.step(reference, peers, inputs)?;
        self.reference = self.reference.as_ref().map(|old| old.with_model(model.clone()));
        let metrics = weighted_metrics(peers.iter().map(|peer| (peer.samples, &peer.metrics)));
        let samples = peers.iter().map(|peer| peer.samples).sum();
        Ok(Update { metrics, pooled, ..Update::new(model, samples) })
    }

    /// Steps from `baseline`, against which `updates` have been checked, in this `round` of a run
    /// that has `roster` clients. Gives the new model, and each update's distance from the new
    /// model.
    pub fn step_from(
        &mut self,
        baseline: &Baseline,
        updates: &[Update],
        (round, roster): (u64, usize),
    ) -> Result<(Baseline, Vec<f64>)> {
        let reference = &baseline.0;
        self.fit_to(&reference.model)?;
        let peers = reference.pair_clients(updates)?;
        let table = (self.strategy.takes_one_pass())
            .then(|| DistanceTable::new(&reference.model, peers.len()))
            .flatten();
        // An optimiser counts its own steps, which a run's rounds need not equal.
        let round = if self.strategy.is_optimiser() { self.rounds + 1 } else { round };
        let inputs =
            StepInputs { checked: true, distances: table.as_ref(), round, roster: Some(roster) };
        let model = self.step(reference, &peers.iter().collect::<Vec<_>>(), inputs)?;
        let result = Baseline(reference.with_model(model));
        // The table's sums of squares overflow long before a distance does.
        let distances = match table
            .map(DistanceTable::finish)
            .filter(|all| all.iter().all(|it| it.is_finite()))
        {
            Some(distances) => distances,
            None => result.distances(&updates.iter().map(|it| &it.model).collect::<Vec<_>>())?,
        };
        Ok((result, distances))
    }

    fn step(
        &mut self,
        reference: &Reference,
        peers: &[&Peer],
        StepInputs { checked, distances, round, roster }: StepInputs<'_>,
    ) -> Result<Model> {
        if peers.is_empty() {
            return Err(empty_round());
        }
        self.strategy.check_count(peers.len())?;
        let total =
            peers.iter().try_fold(0_i64, |total, peer| total.checked_add(peer.samples as i64));
        total.ok_or_else(|| Error::Round("the samples add up to over 2^63".into()))?;

        let bytes = reference.model.layout().bytes().saturating_mul(peers.len());
        let threads = threads::count(self.threads, bytes);
        // The binding hands a tensor to NumPy without a copy only if it has its own allocation and
        // no other owner. A result that is kept as the next model is copied in any case.
        let one_allocation = checked && matches!(reference.label, Label::Model);
        let pass = Pass {
            reference,
            peers,
            checked,
            backend: self.backend,
            threads,
            one_allocation,
            distances,
        };
        let spare = std::mem::take(&mut self.spare);
        let context =
            RoundContext { round, roster, state: &self.state, spare, buffers: &self.buffers };
        let (data, state) = strategies::step(&self.strategy, pass, context)?;

        self.rounds += 1;
        let old = std::mem::replace(&mut self.state, state);
        if self.strategy.is_optimiser() {
            self.spare = old;
        }
        Ok(reference.model.with_data(data).sharing_ties())
    }

    /// What the next round needs beside the model.
    pub fn state(&self) -> Value {
        Value::dict([
            ("strategy", self.strategy.to_string().into()),
            ("rounds", Value::Int(self.rounds as i64)),
            ("state", self.state.clone().into()),
        ])
    }

    /// Goes on from what [`Combiner::state`] gave. Fails if the state is of another strategy or
    /// model.
    pub fn set_state(&mut self, mut saved: Value) -> Result<()> {
        let strategy = saved.take::<String>("strategy")?;
        if strategy != self.strategy.to_string() {
            let (saved, ours) = (redpoll_sys::text::line(&strategy), &self.strategy);
            return Err(Error::Invalid(format!("the saved state is of {saved}, not of {ours}")));
        }
        self.take_over(saved)
    }

    /// As [`Combiner::set_state`], for the state of this strategy under any options.
    pub fn take_over(&mut self, mut saved: Value) -> Result<()> {
        let (rounds, state) = (saved.take("rounds")?, Value::copied_dict(saved.take("state")?)?);
        if let Some(reference) = &self.reference {
            strategies::check_state(&self.strategy, &reference.model, &self.buffers, &state)?;
        }
        (self.rounds, self.state) = (rounds, state);
        Ok(())
    }
}

pub(crate) fn empty_round() -> Error {
    Error::Round("there are no updates to aggregate".into())
}
