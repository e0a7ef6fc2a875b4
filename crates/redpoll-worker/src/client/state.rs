//! The files in which a client keeps its state between rounds. The run chooses the file of each save.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use redpoll_aggregate::compression::{Feedback, feedback_from_value, feedback_to_value};
use redpoll_privacy::Digest;
use redpoll_sys::{Error, IoContext, Result, atomic, text};
use redpoll_tensor::codec::sealed::Format;
use redpoll_tensor::{Dict, Value, record};
use serde::{Deserialize, Serialize};

use super::loss::StateLoss;
use super::save::Save;
use crate::Fault;

const FORMAT: Format = Format { name: "client state", version: 3 };
const WITHOUT_FEEDBACK: Format = Format { version: 2, ..FORMAT };
/// For a coordinator of the first release, whose saves have no stamp.
const UNSTAMPED: Format = Format { version: 1, ..FORMAT };

#[derive(Serialize, Deserialize)]
struct StateFile {
    client: String,
    saves: Save,
    #[serde(with = "record::raw")]
    state: Dict,
    /// Under `min=all`, the hash of the requests that have made it.
    #[serde(skip_serializing_if = "Option::is_none")]
    history: Option<Digest>,
    /// What the compression of its updates has lost so far.
    #[serde(with = "record::raw", default, skip_serializing_if = "Option::is_none")]
    feedback: Option<Value>,
}

/// The name of the file of `save`. A hash stands for the client's name, which may be any text.
pub fn file_name(client: &str, save: &Save) -> String {
    format!("{}.{}", &blake3::hash(client.as_bytes()).to_hex()[..32], save.slot)
}

/// The state of the client's save `wanted`. Without `knows_losses`, as for a run of the first release, every
/// loss is reported as one kind.
pub fn load(dir: &Path, client: &str, wanted: &Save, knows_losses: bool) -> Result<Dict, Fault> {
    load_with_history(dir, client, wanted, knows_losses).map(|(state, _)| state)
}

pub(crate) fn load_with_history(
    dir: &Path,
    client: &str,
    wanted: &Save,
    knows_losses: bool,
) -> Result<(Dict, Option<Digest>), Fault> {
    let StateFile { state, history, .. } = open(dir, client, wanted, knows_losses)?;
    Ok((Value::copied_dict(state)?, history))
}

/// The error feedback in the client's save `wanted`. Its bytes stay in the file.
pub(crate) fn load_feedback(dir: &Path, client: &str, wanted: &Save) -> Result<Feedback, Fault> {
    Ok(feedback_from_value(open(dir, client, wanted, true)?.feedback.unwrap_or_default())?)
}

/// Makes the save `next`, with `feedback` and with the state of the save `from`, which may be `next` too.
pub(crate) fn save_feedback(
    dir: &Path,
    client: &str,
    (from, next): (Option<&Save>, &Save),
    feedback: Feedback,
) -> Result<(), Fault> {
    let old = from.map(|save| open(dir, client, save, true)).transpose()?;
    let (state, history) = old.map(|old| (old.state, old.history)).unwrap_or_default();
    let feedback = Some(feedback_to_value(&feedback));
    Ok(write(
        dir,
        &StateFile { client: client.into(), saves: next.clone(), state, history, feedback },
    )?)
}

/// Opens the client's save `wanted`, whose tensors stay in the file.
fn open(dir: &Path, client: &str, wanted: &Save, knows_losses: bool) -> Result<StateFile, Fault> {
    let path = dir.join(file_name(client, wanted));
    let (loss, what) = match FORMAT.open(&path).and_then(record::from_value::<StateFile>) {
        Ok(found) if found.client == client && found.saves == *wanted => return Ok(found),
        Ok(found) if is_older(&found.saves, wanted) => {
            (StateLoss::Outdated, "holds an earlier one".into())
        }
        Ok(_) => {
            (StateLoss::Overwritten, "holds that of later rounds, or of a copy of the run".into())
        }
        Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::NotFound => {
            (StateLoss::Missing, "is not there".into())
        }
        Err(Error::BadFile { reason, .. } | Error::Invalid(reason)) => {
            (StateLoss::Damaged, format!("can't be read: {reason}"))
        }
        Err(other) => return Err(other.into()),
    };
    let kind = if knows_losses { loss } else { StateLoss::Unknown }.kind();
    Err(Fault::new(kind, &format!("ctx.state is lost: {} {what}", text::path(&path))))
}

fn is_older(found: &Save, wanted: &Save) -> bool {
    match (found.stamp, wanted.stamp) {
        (Some(found), Some(wanted)) => found.round < wanted.round,
        (Some(_), None) => false,
        (None, _) => found.number < wanted.number,
    }
}

/// For a fork: gives `dir` the file of the client's `save`, from the first of `earlier` that has one.
pub fn inherit(
    dir: &Path,
    earlier: impl IntoIterator<Item = PathBuf>,
    client: &str,
    save: &Save,
) -> Result<()> {
    let name = file_name(client, save);
    let is_the_one = |folder: &PathBuf| load(folder, client, save, true).is_ok();
    if !dir.join(&name).exists()
        && let Some(folder) = earlier.into_iter().find(is_the_one)
    {
        std::fs::create_dir_all(dir).cannot("make", dir)?;
        atomic::link_or_copy(&folder.join(&name), &dir.join(name))?;
    }
    Ok(())
}

/// The states in `dir` that can be read, accepted or not.
pub fn all(dir: &Path) -> impl Iterator<Item = Value> {
    let entries = std::fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| FORMAT.open(&entry.path()).ok()?.take("state").ok())
}

pub(crate) fn save(
    dir: &Path,
    client: &str,
    save: &Save,
    (state, history): (Dict, Option<Digest>),
) -> Result<()> {
    write(
        dir,
        &StateFile { client: client.into(), saves: save.clone(), state, history, feedback: None },
    )
}

fn write(dir: &Path, content: &StateFile) -> Result<()> {
    std::fs::create_dir_all(dir).cannot("make", dir)?;
    let format = match (&content.feedback, content.saves.stamp) {
        (Some(_), _) => FORMAT,
        (None, Some(_)) => WITHOUT_FEEDBACK,
        (None, None) => UNSTAMPED,
    };
    format.save_private(
        record::to_value(content),
        &dir.join(file_name(&content.client, &content.saves)),
    )
}
