//! Checks one client's answer on the coordinator, which trusts no worker, and keeps its reply.

use redpoll_aggregate::compression::CodedDifference;
use redpoll_aggregate::pooled::Pooled;
use redpoll_aggregate::{Baseline, Error as AggregateError, samples_from_value};
use redpoll_sys::Error as DataError;
use redpoll_tensor::{Model, Retention, Value, record};
use redpoll_worker::client::answer::Answer;
use redpoll_worker::client::details::ReplyLimit;
use redpoll_worker::client::save::Save;
use redpoll_worker::{Score, stages};

use super::input::CallInput;
use super::results::{CallResults, KeptModel, KeptReply};
use super::state::ServerCore;
use crate::policy::Success;
use crate::{Phase, Result};

/// The start of the cause for a client whose reply to a call of `phase` does not count.
pub(super) fn refusal(phase: Phase) -> &'static str {
    if phase == Phase::Train { "its update is refused" } else { "its reply is refused" }
}

impl ServerCore {
    /// Takes the answer of the client at `index`, which was told to make the save `next`. The inner
    /// error is the client's failure.
    pub(super) fn accept(
        &mut self,
        input: &CallInput,
        results: &mut CallResults,
        index: usize,
        next: Save,
        limit: ReplyLimit,
        answer: Value,
    ) -> Result<Result<Success, String>> {
        let mut answer = match self.read(answer, limit) {
            Ok(answer) => answer,
            Err(cause) => return Ok(Err(cause)),
        };
        let (phase, noted) = (input.phase, self.note_answer(results, index, &mut answer));
        let client = &results.names[index];
        let refused = |cause: &str| Ok(Err(format!("{}: {cause}", refusal(phase))));
        if let Some(how) = noted.as_ref().err().or(answer.misfit.as_ref()) {
            return refused(how);
        }
        let save = answer.save(next).filter(|_| phase == Phase::Train);
        let score = match phase {
            Phase::Query => answer.extra.is_some().then(|| Score::new(0)),
            _ => answer.score,
        };
        let Some(mut score) = score else { return Ok(Ok(Success { score: None, save })) };

        let (model, retention) = (answer.model.unwrap_or_default(), &mut results.retention);
        let checked = match (input.baseline.as_ref().map(|it| it.of(client)), answer.compressed) {
            (None, None) => Ok(KeptModel::Unchecked(retention.keep(model)?)),
            (Some(baseline), None) => {
                baseline.check(client, Model::of_value(model)).and_then(|model| {
                    Ok(KeptModel::Checked(model.with_data(retention.keep_all(model.data())?)))
                })
            }
            // Only the compressed bytes are kept, and a strategy decodes them a block at a time.
            (baseline, Some(compressed)) => {
                match self.decompress(baseline.map(|it| &**it), compressed, retention) {
                    Err(DataError::Invalid(why)) => return refused(&why),
                    decoded => decoded
                        .map_err(Into::into)
                        .and_then(|(sent, model)| sent.check(client, model))
                        .map(KeptModel::Checked),
                }
            }
        };
        let model = match checked {
            Err(AggregateError::BadUpdate(bad)) => return refused(bad.cause()),
            other => other?,
        };
        let pooled = std::mem::take(&mut score.pooled);
        score.metrics.extend(pooled.iter().map(|(name, metric)| (name.clone(), metric.headline())));
        let kept = KeptReply {
            model,
            extra: retention.keep(answer.extra.unwrap_or_default())?,
            pooled: retention.keep(Pooled::all_to_value(&pooled))?,
            site_clients: answer
                .site_clients
                .unwrap_or(1)
                .clamp(1, crate::settings::MAX_CLIENTS as u64),
        };
        results.kept.insert(index, kept);
        Ok(Ok(Success { score: Some(score), save }))
    }

    /// The update whose difference from the model that was `sent` is `compressed`, and that model.
    pub(super) fn decompress<'a>(
        &self,
        sent: Option<&'a Baseline>,
        compressed: Value,
        retention: &mut Retention,
    ) -> Result<(&'a Baseline, Model), DataError> {
        let (sent, compression) = sent.zip(self.start.plan.settings.compress).ok_or_else(|| {
            DataError::invalid("it is compressed, which the call has not asked for")
        })?;
        let difference = CodedDifference::from_value(compression, compressed)?;
        let (found, most) = (difference.bytes(), sent.model().layout().bytes());
        if found > most {
            return Err(DataError::invalid(format!(
                "it takes {found} bytes when compressed, and the model only {most}"
            )));
        }
        Ok((
            sent,
            difference.copied_by(|parts| retention.keep_all(parts))?.applied_to(sent.model())?,
        ))
    }

    /// Records the metrics that the client at `index` has left out, and its private steps.
    pub(super) fn note_answer(
        &mut self,
        results: &CallResults,
        index: usize,
        answer: &mut Answer,
    ) -> Result<(), String> {
        let (phase, client) = (results.phase, &results.names[index]);
        for reason in std::mem::take(&mut answer.skipped) {
            self.round.skipped.entry((phase.name(), reason)).or_default().push(client.clone());
        }
        self.start.privacy.add_uses(client, &answer.record_uses)
    }

    /// The answer in `value`, within the run's limits.
    pub(super) fn read(&self, value: Value, limit: ReplyLimit) -> Result<Answer, String> {
        let mut answer = Answer::from_value(value).map_err(|error| error.to_string())?;
        // The worker's stages have done this too, unless it is an old or a dishonest one.
        stages::limit_reply(&mut answer, limit).map_err(|error| error.to_string())?;
        stages::limit_answer(&mut answer);
        if let Some(score) = &mut answer.score {
            let claimed = samples_from_value(&record::to_value(&score.samples))?;
            score.samples = claimed.min(self.start.plan.settings.max_samples.unwrap_or(u64::MAX));
        }
        Ok(answer)
    }
}
