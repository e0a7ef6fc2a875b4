//! What a round asks of its server: `train`, `evaluate`, and combining the updates that `train` brought.

use redpoll_aggregate::Error as AggregateError;
use redpoll_tensor::Model;

use super::Server;
use crate::{Phase, Result};

/// The accepted updates of one `train`. They wait in the aggregator, in the order of their clients' names.
pub(crate) struct Replies<'s, 'a> {
    server: &'s mut Server<'a>,
    /// The model that the clients were sent.
    model: Model,
}

impl<'a> Server<'a> {
    /// Has the picked clients train `model` until there is a quorum.
    pub(crate) fn train(&mut self, model: Model) -> Result<Replies<'_, 'a>> {
        self.record_training();
        if self.aggregator.is_none() {
            let scratch = Some(self.start.scratch.into());
            *self.aggregator = Some(self.start.plan.aggregator(model.clone(), scratch)?);
        }
        let mut policy = self.policy(Phase::Train);
        self.collect(&mut policy, Phase::Train, &model)?;
        self.training = Some(policy);
        Ok(Replies { server: self, model })
    }

    /// Has the picked clients score `model`, and gives the samples of all scores together. A client's
    /// failure here is recorded, and costs the round nothing.
    pub(crate) fn evaluate(&mut self, model: &Model) -> Result<u64> {
        self.record_training();
        let plan = self.start.plan;
        if plan.settings.evaluate_fraction == 0.0 || plan.hooks.app.evaluate.is_none() {
            return Ok(0);
        }
        let mut policy = self.policy(Phase::Evaluate);
        self.collect(&mut policy, Phase::Evaluate, model)?;
        let results = policy.into_results();
        let (succeeded, picked, quorum) =
            (results.succeeded.len(), results.picked, results.count());
        if succeeded < quorum && picked > 0 {
            self.round.evaluation_shortfall = Some(format!(
                "{succeeded} of {picked} clients evaluated, and the quorum is {quorum}"
            ));
        }
        self.round.add_scores(Phase::Evaluate, &self.names, &results.scores);
        for (index, cause) in results.failures {
            self.round.add_failure(&self.names[index], format!("in evaluate: {cause}"));
        }
        Ok(results.scores.values().fold(0, |sum, score| score.samples.saturating_add(sum)))
    }
}

impl Replies<'_, '_> {
    /// The new model, by the run's strategy. If all clients sat out, the model that they were sent.
    ///
    /// One huge update can make the result infinite. Such updates are refused, and if the rest are
    /// then too few, `train` goes on with the tries that it has left.
    pub(crate) fn aggregate(self) -> Result<Model> {
        let Self { server, model } = self;
        loop {
            let (Some(policy), Some(aggregator)) = (&mut server.training, &mut *server.aggregator)
            else {
                return Ok(model);
            };
            if policy.results().scores.is_empty() {
                return Ok(model);
            }
            let error = match aggregator.aggregate_and_measure() {
                Ok((result, distances)) => {
                    (server.round.samples, server.round.distances) = (result.samples, distances);
                    return Ok(result.model);
                }
                Err(error @ AggregateError::Round(_)) => error,
                Err(error) => return Err(error.into()),
            };
            let outliers = aggregator.drop_outliers()?;
            if outliers.is_empty() {
                return Err(error.into());
            }
            let cause =
                format!("its update is refused: it lies far from the rest, and with it {error}");
            for (index, name) in server.names.iter().enumerate() {
                if outliers.binary_search(name).is_ok() {
                    policy.on_result(index, Err(cause.clone()));
                }
            }
            if let Some(mut policy) = server.training.take() {
                server.collect(&mut policy, Phase::Train, &model)?;
                server.training = Some(policy);
            }
        }
    }
}
