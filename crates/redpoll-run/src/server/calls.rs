//! Turns what a round asks for into one call: its number, its input and its policy.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use redpoll_aggregate::{Baseline, Strategy};
use redpoll_sys::exclusive::Exclusive;
use redpoll_sys::text;
use redpoll_tensor::{Model, Retention, Spool, Value};
use redpoll_worker::client::details::CallDetails;
use redpoll_worker::client::messages::CompressionRequest;
use redpoll_worker::client::protected::BUDGET_SPENT;

use super::delivery::CallDelivery;
use super::input::CallInput;
use super::request::{ForClients, ServerCall};
use super::results::CallResults;
use super::state::{Occasion, ServerCore, SharedResults, with_results};
use crate::policy::{CallPolicy, CallRules, Goal};
use crate::{Error, Phase, Result};

/// The bytes of one call's replies that the coordinator keeps in memory.
const MEMORY: usize = 64 << 20;

impl ServerCore {
    /// Makes a call of `phase`, which needs the run's quorum. A query has a name.
    pub(super) fn call(
        &mut self,
        phase: Phase,
        query: Option<&str>,
        call: ServerCall,
    ) -> Result<Arc<SharedResults>> {
        self.check_hook(phase, query)?;
        self.check_terms(phase, &call)?;
        let named = call.named_clients()?.map(|names| self.indices_of(&names)).transpose()?;
        let is_train = phase == Phase::Train;
        let baseline =
            (is_train && call.is_checked).then(|| self.baselines(&call.model)).transpose()?;
        let has_own_value = !call.value.for_all().is_some_and(|it| matches!(**it, Value::None));
        let sent = baseline.as_ref().and_then(ForClients::for_all).map(|it| it.model().clone());
        let extra = sent.as_ref().filter(|_| !has_own_value);
        let extra =
            extra.map(|model| self.tools.strategies.own.extra_for(model)).transpose()?.flatten();
        let mut input = CallInput {
            phase,
            details: self.next_details(phase, query, is_train && !call.is_checked),
            model: sent.clone().map_or(call.model, |model| ForClients::All(model.into())),
            value: extra.clone().map_or(call.value, |extra| ForClients::All(extra.into())),
            baseline,
            named,
            waits: true,
            delivery: CallDelivery::Plain,
            compress: None,
        };
        if is_train {
            input.compress = self.compression_for(&input)?;
        }
        let goal = self.goal_of(&input);
        let (mut results, collected) = self.make_call(&mut input, goal)?;
        results.sent_strategys_extra = extra.is_some();
        // A round hook may catch the error and go on, so the failures are recorded now.
        if let Err(Error::RoundFailed(failed)) = &collected {
            let label = results.label.clone();
            self.record_failures(&mut results, &label)?;
            if failed.failures.values().any(|cause| cause.starts_with(BUDGET_SPENT)) {
                return Err(Error::BudgetSpent(failed.to_string()));
            }
        }
        collected?;
        if is_train && self.start.occasion != Occasion::Aside {
            self.accept_saves(&mut results);
            // A hook's own arrays may have changed by the time that an update is refused.
            results.repeatable =
                (sent.is_some() && !has_own_value && results.sum.is_none()).then_some(input);
        } else {
            let label = results.label.clone();
            self.record_failures(&mut results, &label)?;
            // In a round, the hook may intend every client to sit out, so only other calls get a
            // warning.
            if matches!(self.start.occasion, Occasion::Aside | Occasion::Init)
                && results.in_name_order().is_empty()
                && !results.policy.results().succeeded.is_empty()
            {
                let warning = format!("every client has sat out {label}, by returning None");
                self.round.warnings.push(warning);
            }
        }
        self.register(results)
    }

    /// Calls the clients of `input`. The results have their failures, also if the call itself fails.
    fn make_call(
        &mut self,
        input: &mut CallInput,
        goal: Goal,
    ) -> Result<(CallResults, Result<()>)> {
        if self.waits_for_training() {
            self.finish_open_training()?;
        }
        if self.start.plan.terms.any() {
            let (call, record) = self.begin_delivery(input)?;
            let mut results = self.new_results(input, goal);
            let outcome = self.call_protected(input, &call, record, &mut results);
            return Ok((results, outcome));
        }
        let mut results = self.new_results(input, goal);
        let is_for_nobody = input.named.as_ref().is_some_and(Vec::is_empty);
        let outcome = if is_for_nobody { Ok(()) } else { self.collect(input, &mut results) };
        Ok((results, outcome))
    }

    /// Has the picked clients score the round's `model`, and gives their samples. This waits for no
    /// absent client, and a failure costs the round nothing.
    pub(super) fn evaluate_round(&mut self, call: ServerCall) -> Result<u64> {
        let plan = &self.start.plan;
        if plan.settings.evaluate_fraction == 0.0 || plan.hooks.app.evaluate.is_none() {
            return Ok(0);
        }
        if plan.terms.privacy.is_some() {
            self.warn_once("under privacy the app's evaluate is not called, since its scores would get no noise");
            return Ok(0);
        }
        let details = match &self.start.occasion {
            Occasion::Site(details) => details.clone(),
            _ => CallDetails::default(),
        };
        let (phase, ServerCall { model, value, .. }) = (Phase::Evaluate, call);
        let (baseline, named, delivery) = Default::default();
        let mut input = CallInput {
            phase,
            details,
            model,
            value,
            baseline,
            named,
            waits: false,
            delivery,
            compress: None,
        };
        let (mut results, collected) = self.make_call(&mut input, Goal::Scores)?;
        collected?;
        let found = results.policy.results();
        let (succeeded, picked, quorum) = (found.succeeded.len(), found.picked, found.count());
        if results.sum.is_some() && results.in_name_order().is_empty() && !found.scores.is_empty() {
            let why =
                format!("{} clients evaluated, which is below secure's min", found.scores.len());
            self.round
                .warnings
                .push(format!("round {} has no evaluation: {why}", self.start.number));
            self.round.evaluation_shortfall = Some(why);
        } else if succeeded < quorum && picked > 0 {
            self.round.evaluation_shortfall = Some(format!(
                "{succeeded} of {picked} clients evaluated, and the quorum is {quorum}"
            ));
        }
        self.record_failures(&mut results, phase.name())?;
        self.record_metrics(&mut results).map(|()| results.samples())
    }

    fn check_hook(&self, phase: Phase, query: Option<&str>) -> Result<()> {
        let app = &self.start.plan.hooks.app;
        let lack = match (phase, query) {
            (Phase::Train, _) if app.train.is_none() => "train hook".into(),
            (Phase::Evaluate, _) if app.evaluate.is_none() => "evaluate hook".into(),
            (_, Some(name)) if !app.queries.contains_key(name) && app.any_query.is_none() => {
                let known: Vec<_> = app.queries.keys().collect();
                let known =
                    if known.is_empty() { "none".into() } else { text::first_of(&known, 10) };
                format!("query called {}; it has {known}", text::line(name))
            }
            _ => return Ok(()),
        };
        Err(Error::Invalid(format!("the app has no {lack}")))
    }

    /// How the clients of the `train` with this `input` are to compress their updates.
    pub(super) fn compression_for(
        &mut self,
        input: &CallInput,
    ) -> Result<Option<CompressionRequest>> {
        let settings = self.start.plan.settings.clone();
        let Some(compression) = settings.compress.filter(|_| !input.details.discards_state) else {
            return Ok(None);
        };
        if input.baseline.is_none() {
            self.warn_once(
                "compress does not apply to a train with check=False, whose updates travel exactly",
            );
        } else if let Some(model) = input.model.for_all() {
            self.warn_of_buffers_in(model)?;
        }
        Ok(Some(CompressionRequest {
            scheme: compression.to_string(),
            buffers: settings.buffers.clone(),
            since: self.start.feedback_since,
        }))
    }

    /// What the updates of a checked `train` must match.
    fn baselines(&self, models: &ForClients<Model>) -> Result<ForClients<Baseline>> {
        let check = |model: &Model| {
            let hint = "To send a model of any other shape, train with check=False";
            model.check_tensors().map_err(|why| Error::Invalid(format!("{why}\n  {hint}")))
        };
        match models {
            ForClients::All(model) => {
                check(model)?;
                Ok(ForClients::All(self.baseline_of(model)?.into()))
            }
            // No strategy steps from a client's own model, so these models need no copy.
            ForClients::Each(models) => {
                let (mut made, mut baselines) = (HashMap::new(), BTreeMap::new());
                for (client, model) in models {
                    if let std::collections::hash_map::Entry::Vacant(new) =
                        made.entry(Arc::as_ptr(model))
                    {
                        check(model)?;
                        new.insert(Arc::new(Baseline::new((**model).clone())?));
                    }
                    baselines.insert(client.clone(), made[&Arc::as_ptr(model)].clone());
                }
                Ok(ForClients::Each(baselines))
            }
        }
    }

    fn next_details(&mut self, phase: Phase, query: Option<&str>, unchecked: bool) -> CallDetails {
        let is_train = phase == Phase::Train;
        let is_first_train = is_train && !std::mem::replace(&mut self.has_trained, true);
        self.calls += 1;
        let is_aside = self.start.occasion == Occasion::Aside;
        match &self.start.occasion {
            // This must agree with how `SiteClients::train` chooses its strategy.
            Occasion::Site(details) if is_train && self.start.plan.terms.any() => {
                let own = &self.start.plan.settings.strategy;
                let fednova =
                    own.is_fednova() || details.fednova && own.name() == Strategy::default().name();
                CallDetails { fednova, ..details.clone() }
            }
            Occasion::Site(details) => details.clone(),
            _ => CallDetails {
                number: if is_first_train || is_aside { 0 } else { self.calls },
                unchecked,
                discards_state: is_train && is_aside,
                query: query.map(Into::into),
                fednova: is_train && self.start.plan.settings.strategy.is_fednova(),
            },
        }
    }

    /// The built-in round's `train` needs enough updates for the run's strategy. Any other call needs
    /// only the quorum, since its hook may use the replies in another way.
    fn goal_of(&self, input: &CallInput) -> Goal {
        let is_built_in = input.named.is_none() && input.baseline.is_some();
        let strategy = self.start.plan.settings.strategy.clone();
        match &self.start.occasion {
            Occasion::Round if is_built_in => Goal::Updates { strategy, may_be_empty: false },
            Occasion::Site(_) if is_built_in => Goal::Updates { strategy, may_be_empty: true },
            _ => Goal::Updates { strategy: Strategy::default(), may_be_empty: true },
        }
    }

    pub(super) fn new_results(&self, input: &CallInput, goal: Goal) -> CallResults {
        let (plan, number, phase) = (&self.start.plan, self.start.number, input.phase);
        let (settings, is_aside) = (&plan.settings, self.start.occasion == Occasion::Aside);
        let fraction = match phase {
            _ if input.named.is_some() || is_aside => 1.0,
            Phase::Train => settings.fraction,
            Phase::Evaluate if settings.evaluate_fraction > 0.0 => settings.evaluate_fraction,
            _ => 1.0,
        };
        let label = match &input.details.query {
            Some(name) => format!("query {}", text::line(name)),
            None => phase.name().into(),
        };
        let subject = match self.start.occasion {
            Occasion::Aside => label.clone(),
            Occasion::Init => format!("init's {label}"),
            _ if phase == Phase::Train => format!("round {number}"),
            _ => format!("round {number}'s {label}"),
        };
        let retention = Retention::new(MEMORY, Spool::new(self.start.scratch.clone()));
        CallResults {
            phase,
            round: number,
            subject,
            label,
            names: plan.names.clone(),
            policy: CallPolicy::new(CallRules {
                goal,
                seed: (settings.seed, number, phase.name()),
                fraction,
                // One client's lot must not decide whether others count, so each is waited for and tried again.
                quorum: if plan.lot_rate().is_some() { 1.0 } else { settings.quorum },
                deadline: settings.deadline.filter(|_| !plan.simulates),
                retries: settings.retries,
                is_open: plan.is_open && input.named.is_none() && !plan.terms.any(),
            }),
            retention: if is_aside { retention.copying_files() } else { retention },
            kept: BTreeMap::new(),
            baseline: input.baseline.clone(),
            sent_strategys_extra: false,
            has_moved_control: false,
            repeatable: None,
            replaced_saves: BTreeMap::new(),
            combined: None,
            is_summed: false,
            is_per_step: input.details.fednova,
            sum: None,
            metrics: None,
            order: Vec::new(),
        }
    }

    /// Shares `results` with the hook, until the round ends.
    pub(super) fn register(&mut self, results: CallResults) -> Result<Arc<SharedResults>> {
        let is_train = results.phase == Phase::Train;
        let results = Arc::new(Exclusive::new(Some(results)));
        if let Some(earlier) = is_train.then(|| self.last_train.replace(results.clone())).flatten()
        {
            with_results(&earlier, |earlier| {
                earlier.repeatable = None;
                self.close_train(earlier, "an earlier train")
            })?;
        }
        if self.start.occasion != Occasion::Aside {
            self.all_results.retain(|results| results.strong_count() > 0);
            self.all_results.push(Arc::downgrade(&results));
        }
        Ok(results)
    }
}
