//! What the audit says that an answer is about.

use redpoll_worker::client::details::hook_of;
use serde_json::{Value as Json, json};

use crate::wire::frame::Head;
use crate::wire::hook::Step;

/// The first fields of the line for an answer to `request`.
pub(super) fn subject_of(request: &Head) -> Json {
    match request {
        Head::Hook(hook) if hook.step() == Step::Call => {
            json!({"message": hook_of(&hook.function), "run": hook.run})
        }
        Head::Hook(hook) => {
            json!({"message": hook.step().as_str_name().to_lowercase(), "run": hook.run})
        }
        Head::Upload(path) => json!({"message": "upload", "path": path}),
        Head::Download(path) => json!({"message": "download", "path": path}),
        Head::Listdir(path) => json!({"message": "listdir", "path": path}),
        Head::Remove(path) => json!({"message": "remove", "path": path}),
        Head::LoadModule(path) => json!({"message": "load_module", "path": path}),
        Head::Find(function) => json!({"message": "find", "function": function.name}),
        Head::Call(call) => {
            json!({"message": "call", "function": call.function.as_ref().map(|it| &it.name)})
        }
        _ => json!({"message": "unknown"}),
    }
}

/// The kind and the message of `answer`, if it is a failure.
pub(super) fn failure_in(answer: &Head) -> Option<(&str, &str)> {
    if let Head::Failure(failure) = answer { Some((&failure.kind, &failure.message)) } else { None }
}
