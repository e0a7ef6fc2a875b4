//! The stage that codes an update as its difference from the model that the client was sent.
//!
//! It comes last, so it sees only what may leave. Its error feedback is saved in the file of the client's
//! state, and so is committed, rolled back and backed up with the state.

use redpoll_aggregate::buffers;
use redpoll_aggregate::compression::{CodedDifference, Compression, Feedback, encode};
use redpoll_sys::Error;
use redpoll_tensor::{Model, Value, record};

use super::stage::HookCall;
use crate::client::answer::Answer;
use crate::client::messages::{ClientInput, CompressionRequest, RoundInput, entry};
use crate::client::save::Save;
use crate::client::state;
use crate::{Fault, Outcome};

/// Compresses the update in `outcome`, if its `call` asks for that.
pub(crate) fn compress(call: &HookCall<'_>, outcome: Outcome) -> Outcome {
    match (entry(call.shared, "compress"), outcome) {
        (Some(request), Outcome::Returned(answer)) => compressed(call, request, answer).into(),
        (_, outcome) => outcome,
    }
}

fn compressed(call: &HookCall<'_>, request: &Value, answer: Value) -> Result<Value, Fault> {
    let CompressionRequest { scheme, buffers, since } = record::from_value(request.clone())?;
    let compression: Compression = scheme.parse().map_err(invalid)?;
    let ClientInput { accepted, next, .. } = ClientInput::from_value(call.argument.clone())?;
    let (dir, client, mut answer) = (call.state_dir, call.client, Answer::from_value(answer)?);

    let is_recent = |save: &&Save| save.stamp.is_some_and(|stamp| stamp.round >= since);
    let with_feedback = accepted.as_ref().filter(is_recent).filter(|_| compression.has_feedback());
    let feedback = with_feedback.map(|save| state::load_feedback(dir, client, save)).transpose()?;
    let mut feedback = feedback.unwrap_or_default();
    let coded =
        answer.model.as_ref().map(|update| code(call, update, (compression, &buffers), &feedback));
    if let Some((difference, lost)) = coded.transpose()?.flatten() {
        (answer.model, answer.compressed, feedback) = (None, Some(difference.to_value()), lost);
    }
    // The app's process has saved its state without the feedback, so even an unchanged one is saved again.
    if !feedback.is_empty() && (answer.saved || answer.compressed.is_some()) {
        let from = if answer.saved { Some(&next) } else { accepted.as_ref() };
        state::save_feedback(dir, client, (from, &next), feedback)?;
        (answer.saved, answer.stamped) = (true, true);
    }
    Ok(answer.into_value())
}

/// `None` if `update` has no difference from the model. It then travels as it is, and unless the call
/// allows any value, the run refuses it and says why.
fn code(
    call: &HookCall<'_>,
    update: &Value,
    (compression, patterns): (Compression, &[String]),
    feedback: &Feedback,
) -> Result<Option<(CodedDifference, Feedback)>, Fault> {
    let RoundInput { model: sent, call: details, .. } =
        RoundInput::from_value(call.shared.clone())?;
    let update = Model::from_value(update.clone()).ok().filter(|_| !details.unchecked);
    let Some(data) = update.and_then(|update| update.paired_with(sent.layout()).ok()) else {
        return Ok(None);
    };
    let (is_buffer, _) = buffers::find(sent.layout(), patterns).map_err(invalid)?;
    Ok(Some(encode(compression, &sent, &data, &is_buffer, feedback)?))
}

fn invalid(error: redpoll_aggregate::Error) -> Error {
    Error::Invalid(error.to_string())
}
