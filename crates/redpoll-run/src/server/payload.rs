//! The bytes of a call and of its answer that a round counts: those of models, steps, extras and values.

use redpoll_runner::Call;
use redpoll_tensor::Value;
use redpoll_worker::Origin;
use redpoll_worker::client::messages::entry;
use redpoll_worker::sent_model::SentModel;

/// The bytes of the extras or values that `call` carries.
pub(super) fn extra_bytes(call: &Call) -> u64 {
    let extras = [&*call.shared, &call.argument].into_iter().filter_map(|it| entry(it, "extra"));
    extras.map(Value::payload_bytes).sum::<usize>() as u64
}

/// The bytes of `model` that a worker is sent which holds the model with the hash `held`.
pub(super) fn model_bytes(model: &SentModel, held: Option<&str>) -> u64 {
    model.bytes_of(model.transfer_for(held)) as u64
}

/// The bytes that a real worker has been sent for `call`.
pub(super) fn bytes_sent_for(call: &Call, origin: &Origin) -> u64 {
    let of_model =
        call.model.as_ref().map(|model| model_bytes(model, origin.held_model.as_deref()));
    of_model.unwrap_or(0) + extra_bytes(call)
}

/// The bytes of a client's `answer`. A masked upload is plain bytes.
pub(super) fn answer_bytes(answer: &Value) -> u64 {
    let parts = ["model", "compressed", "extra", "words"].map(|name| entry(answer, name));
    let masked = Some(answer).filter(|it| matches!(it, Value::Bytes(_)));
    parts.into_iter().chain([masked]).flatten().map(Value::payload_bytes).sum::<usize>() as u64
}
