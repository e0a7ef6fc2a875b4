//! A site's policy: the config, the queries and the replies that its worker allows, whatever a run says.

use redpoll_aggregate::pooled::Pooled;
use redpoll_sys::text;
use redpoll_tensor::Value;
use serde::{Deserialize, Serialize};

use crate::apps::shortened;
use crate::client::answer::Answer;
use crate::client::details::{QUERY, hook_of};
use crate::client::messages::{RoundInput, entry};
use crate::{Fault, Outcome, Worker};

/// The worker's flags of the same names.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct WorkerPolicy {
    pub allow_config: Option<Vec<String>>,
    pub allow_queries: Option<Vec<String>>,
    pub min_samples: Option<u64>,
    pub max_rounds: Option<u64>,
}

/// "allows only a, b".
fn allows(names: &[String]) -> String {
    match names {
        [] => "allows none".into(),
        _ => format!("allows only {}", text::first_of(names, 20)),
    }
}

impl WorkerPolicy {
    pub(crate) fn of(worker: &Worker) -> Self {
        let (allow_config, allow_queries) =
            (worker.allow_config.clone(), worker.allow_queries.clone());
        Self {
            allow_config,
            allow_queries,
            min_samples: worker.min_samples,
            max_rounds: worker.max_rounds,
        }
    }

    /// Checks the config in a run's opening, or in a call's shared value.
    pub(crate) fn check_config(&self, holder: &Value) -> Result<(), Fault> {
        let (Some(allowed), Some(Value::Dict(config))) =
            (&self.allow_config, entry(holder, "config"))
        else {
            return Ok(());
        };
        let keys = config.keys().map(ToString::to_string);
        let others = keys.filter(|key| !allowed.contains(key)).map(|key| shortened(&key));
        match &others.collect::<Vec<_>>()[..] {
            [] => Ok(()),
            others => Err(Fault::refusal(&format!(
                "the config has {}, and its --allow-config {}",
                text::some_of(others),
                allows(allowed)
            ))),
        }
    }

    /// Checks a call of `function` before its hook is called.
    pub(crate) fn check_call(&self, function: &str, shared: &Value) -> Result<(), Fault> {
        self.check_config(shared)?;
        let name = RoundInput::details_in(shared).query.unwrap_or_default();
        match &self.allow_queries {
            Some(allowed) if hook_of(function) == QUERY && !allowed.contains(&name) => {
                let (name, allows) = (text::line(&shortened(&name)), allows(allowed));
                Err(Fault::refusal(&format!(
                    "the query is {name}, and its --allow-queries {allows}"
                )))
            }
            _ => Ok(()),
        }
    }

    /// A hook's `outcome`, without what rests on too few samples. No text here gives their true count.
    /// A reply that `must_keep_layout` is refused whole.
    pub(crate) fn limit(&self, outcome: Outcome, must_keep_layout: bool) -> Outcome {
        let (Some(least), Outcome::Returned(value)) = (self.min_samples, &outcome) else {
            return outcome;
        };
        let too_few =
            |what: &str| format!("{what} rests on fewer samples than its --min-samples {least}");
        let is_small = |metric: &Pooled| metric.samples().is_some_and(|count| count < least);
        let limited = || {
            let mut answer = Answer::from_value(value.clone())?;
            if answer.score.as_ref().is_some_and(|score| score.samples < least) {
                return Err(Fault::refusal(&too_few("the reply")));
            }
            if [&answer.model, &answer.extra]
                .into_iter()
                .flatten()
                .any(|it| has_metric(it, &is_small))
            {
                return Err(Fault::refusal(&too_few("a metric in the reply")));
            }
            for pooled in answer.score.iter_mut().map(|score| &mut score.pooled) {
                let small = pooled.iter().filter(|(_, metric)| is_small(metric));
                let reasons: Vec<_> = small.map(|(name, _)| too_few(&text::line(name))).collect();
                if let Some(why) = reasons.first().filter(|_| must_keep_layout) {
                    return Err(Fault::refusal(why));
                }
                answer.skipped.extend(reasons);
                pooled.retain(|_, metric| !is_small(metric));
            }
            Ok(answer.into_value())
        };
        limited().into()
    }
}

/// Whether `value` holds a pooled metric that is `such`, or one that is damaged.
fn has_metric(value: &Value, such: &dyn Fn(&Pooled) -> bool) -> bool {
    match value {
        Value::Dict(entries) if Pooled::is_marked(entries) => {
            Pooled::from_value(value.clone()).map_or(true, |metric| such(&metric))
        }
        Value::Dict(entries) => entries.values().any(|inner| has_metric(inner, such)),
        Value::List(items) | Value::Tuple(items) => items.iter().any(|it| has_metric(it, such)),
        _ => false,
    }
}
