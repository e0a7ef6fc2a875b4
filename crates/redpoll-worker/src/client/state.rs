//! The files in which a client keeps its state between rounds. The run chooses the file of each save.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use redpoll_privacy::Digest;
use redpoll_sys::{Error, IoContext, Result, atomic, text};
use redpoll_tensor::codec::sealed::Format;
use redpoll_tensor::{Dict, Value, record};
use serde::{Deserialize, Serialize};

use super::loss::StateLoss;
use super::save::Save;
use crate::Fault;

const FORMAT: Format = Format { name: "client state", version: 2 };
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
}

/// The name of the file of `save`. A hash stands for the client's name, which may be any text.
pub fn file_name(client: &str, save: &Save) -> String {
    format!("{}.{}", &blake3::hash(client.as_bytes()).to_hex()[..32], save.slot)
}

/// The state of the client's save `wanted`. A run of the first release, which never
/// `knows_losses`, hears of every loss as one kind.
pub fn load(dir: &Path, client: &str, wanted: &Save, knows_losses: bool) -> Result<Dict, Fault> {
    load_with_history(dir, client, wanted, knows_losses).map(|(state, _)| state)
}

pub(crate) fn load_with_history(
    dir: &Path,
    client: &str,
    wanted: &Save,
    knows_losses: bool,
) -> Result<(Dict, Option<Digest>), Fault> {
    let path = dir.join(file_name(client, wanted));
    let read = || {
        let StateFile { client, saves, state, history } =
            record::from_value(FORMAT.open(&path)?.copied()?)?;
        Ok((client, saves, (state, history)))
    };
    let (loss, what) = match read() {
        Ok((owner, found, state)) if owner == client && found == *wanted => return Ok(state),
        Ok((_, found, _)) if is_older(&found, wanted) => {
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
    std::fs::create_dir_all(dir).cannot("make", dir)?;
    let content = StateFile { client: client.into(), saves: save.clone(), state, history };
    let format = if save.stamp.is_some() { FORMAT } else { UNSTAMPED };
    format.save_private(record::to_value(&content), &dir.join(file_name(client, save)))
}
