//! A worker's audit: a line for each message that it sends, written before it is sent.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use redpoll_sys::seconds::unix_now;
use redpoll_sys::{IoContext, Result, atomic, sha256};
use redpoll_tensor::checkpoint::safetensors;
use redpoll_tensor::codec::outline;
use redpoll_tensor::json::{count_items, to_json};
use redpoll_tensor::{Data, Model, Value};
use serde_json::{Value as Json, json};

use crate::apps::shortened;
use crate::client::messages::{RoundInput, entry};
use crate::{RunInfo, Worker};

/// The version of the audit's line format.
pub const FORMAT: u64 = 1;

/// The audit's file, if the worker keeps one. Clones add to the same file.
#[derive(Clone)]
pub struct Audit {
    file: Option<(Arc<File>, PathBuf)>,
    worker: String,
}

/// `value` as JSON with its tensors and bytes only described, unless the run has made it very long.
pub(crate) fn bounded_json(value: &Value) -> Json {
    const MAX_ITEMS: usize = 1 << 14;
    fn items(value: &Value) -> usize {
        match value {
            Value::Tensor(_) => 1,
            Value::List(all) | Value::Tuple(all) => 1 + all.iter().map(items).sum::<usize>(),
            Value::Dict(all) => {
                all.iter().map(|(key, it)| 1 + key.to_string().len() / 8 + items(it)).sum()
            }
            other => count_items(other),
        }
    }
    match items(value) {
        ..=MAX_ITEMS => to_json(value),
        count => format!("<{} of {count} items>", value.kind()).into(),
    }
}

impl Audit {
    /// Opens the file that `worker` names, if any.
    pub fn open(worker: &Worker) -> Result<Self> {
        let open = |path: &Path| {
            let file = File::options().append(true).create(true).open(path).cannot("open", path)?;
            Ok((file.into(), path.into()))
        };
        Ok(Self {
            file: worker.audit.as_deref().map(open).transpose()?,
            worker: worker.name.clone(),
        })
    }

    /// Whether the worker keeps an audit.
    pub fn is_kept(&self) -> bool {
        self.file.is_some()
    }

    /// Adds to a line's `subject` what `run` has asked: with a call's `argument` and `shared` value, or
    /// else with its opening.
    pub fn add_request(
        &self,
        subject: &mut Json,
        run: &RunInfo,
        argument: &Value,
        shared: Option<&Value>,
    ) -> Result<()> {
        if !self.is_kept() {
            return Ok(());
        }
        let (mut asked, holder) = (json!({}), shared.unwrap_or(&run.opening));
        let given = |holder, name| entry(holder, name).filter(|it| !matches!(it, Value::None));
        for name in ["config", "extra", "seed", "terms"] {
            if let Some(value) =
                given(argument, name).filter(|_| name == "extra").or(given(holder, name))
            {
                asked[name] = bounded_json(value);
            }
        }
        let query = RoundInput::details_in(holder).query;
        // The message at a run's end has the final model's entries beside its own.
        let final_model = given(holder, "tensors").map(|_| holder);
        if let Some(model) = given(holder, "model").or(final_model).filter(|_| query.is_none()) {
            asked["model_sha256"] =
                safetensors::sha256(&Model::from_record(model.clone())?)?.into();
        }
        if shared.is_none() {
            asked["app"] = json!(run.header.app.shortened());
        }
        (subject["run"], subject["worker"]) =
            (shortened(&run.id).into(), self.worker.as_str().into());
        given(holder, "round").into_iter().for_each(|round| subject["round"] = bounded_json(round));
        query.into_iter().for_each(|query| subject["query"] = shortened(&query).into());
        subject["asked"] = asked;
        Ok(())
    }

    /// Records an answer, whose body has these `parts`, or the type and the text of a `failure`. A
    /// value is shown whole, but for the elements of tensors and bytes.
    pub fn answer(
        &mut self,
        mut subject: Json,
        parts: &[Data],
        failure: Option<(&str, &str)>,
    ) -> Result<()> {
        if !self.is_kept() {
            return Ok(());
        }
        let hash = sha256::of_written(|hash| parts.iter().try_for_each(|part| part.write_to(hash)));
        let size: usize = parts.iter().map(Data::len).sum();
        (subject["bytes"], subject["sha256"]) =
            (size.into(), hash.cannot("read", "a reply".as_ref())?.into());
        if let Some((kind, text)) = failure {
            subject["failure"] = json!({"type": kind, "text": text});
        }
        if let Some(structure) = parts.first().and_then(|part| part.in_memory()) {
            subject["content"] = to_json(&outline(structure, size)?);
        }
        self.record(|| subject)
    }

    /// Writes a line with these `fields`, and waits until it is on the disk.
    pub fn record(&mut self, fields: impl FnOnce() -> Json) -> Result<()> {
        let Some((file, path)) = &self.file else { return Ok(()) };
        let mut line = json!({"format": FORMAT, "time": unix_now()});
        if let (Json::Object(line), Json::Object(fields)) = (&mut line, fields()) {
            line.extend(fields);
        }
        (&**file).write_all(format!("{line}\n").as_bytes()).cannot("write", path)?;
        atomic::sync(file).cannot("write", path)
    }
}
