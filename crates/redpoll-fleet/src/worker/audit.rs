//! A line for each message that a worker sends, written before it is sent.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use redpoll_sys::{IoContext, atomic};
use redpoll_tensor::codec::outline;
use redpoll_tensor::json::to_json;
use redpoll_worker::client::details::hook_of;
use ring::digest::{Context, SHA256};
use serde_json::{Value as Json, json};

use crate::Result;
use crate::body::Body;
use crate::wire::frame::Head;
use crate::wire::hook::Step;

/// The version of a line.
const FORMAT: u64 = 1;

pub(super) struct Audit(Option<(File, PathBuf)>);

impl Audit {
    pub(super) fn open(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self(None)) };
        let file = File::options().append(true).create(true).open(path).cannot("open", path)?;
        Ok(Self(Some((file, path.into()))))
    }

    /// The fields that say what an answer to `request` is about.
    pub(super) fn subject(&self, request: &Head) -> Json {
        match request {
            _ if self.0.is_none() => Json::Null,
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

    pub(super) fn is_kept(&self) -> bool {
        self.0.is_some()
    }

    /// Records an answer. Its value is shown whole, but for the elements of tensors and bytes.
    pub(super) fn answer(&mut self, mut subject: Json, head: &Head, body: &Body) -> Result<()> {
        if self.0.is_none() {
            return Ok(());
        }
        let mut hash = Context::new(&SHA256);
        for part in &body.0 {
            part.for_each_chunk(|_, chunk| {
                hash.update(chunk);
                Ok::<_, redpoll_sys::Error>(())
            })?;
        }
        (subject["bytes"], subject["sha256"]) =
            (body.size().into(), hex::encode(hash.finish()).into());
        if let Head::Failure(failure) = head {
            subject["failure"] = json!({"type": failure.kind, "text": failure.message});
        }
        if let Some(structure) = body.0.first().and_then(|part| part.in_memory()) {
            subject["content"] = to_json(&outline(structure, body.size())?);
        }
        self.record(|| subject)
    }

    pub(super) fn record(&mut self, fields: impl FnOnce() -> Json) -> Result<()> {
        let Some((file, path)) = &mut self.0 else { return Ok(()) };
        let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let mut line = json!({"format": FORMAT, "time": time.as_millis() as f64 / 1e3});
        if let (Json::Object(line), Json::Object(fields)) = (&mut line, fields()) {
            line.extend(fields);
        }
        file.write_all(format!("{line}\n").as_bytes()).cannot("write", path)?;
        Ok(atomic::sync(file).cannot("write", path)?)
    }
}
