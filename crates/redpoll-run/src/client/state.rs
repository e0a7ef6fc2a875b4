//! The files in which a client keeps its state between rounds. `saves.rs` says how they are chosen.

use std::io::ErrorKind;
use std::path::Path;

use redpoll_runner::Fault;
use redpoll_sys::{Error, IoContext, Result, text};
use redpoll_tensor::codec::sealed::Format;
use redpoll_tensor::{Dict, Value};

use super::loss::Loss;
use crate::saves::Save;

const FORMAT: Format = Format { name: "client state", version: 2 };
/// For a coordinator of the first release, whose saves have no stamp.
const UNSTAMPED: Format = Format { version: 1, ..FORMAT };

/// A hash stands for the client's name, which may be any text.
pub(crate) fn file_name(client: &str, save: &Save) -> String {
    format!("{}.{}", &blake3::hash(client.as_bytes()).to_hex()[..32], save.slot)
}

/// The state of the client's save `wanted`. Unless the run `knows_losses`, they are all of one kind.
pub(crate) fn load(
    dir: &Path,
    client: &str,
    wanted: &Save,
    knows_losses: bool,
) -> Result<Dict, Fault> {
    let path = dir.join(file_name(client, wanted));
    let read = || {
        let mut saved = FORMAT.open(&path)?.copied()?;
        Ok((saved.take::<String>("client")?, saved.take::<Save>("saves")?, saved.take("state")?))
    };
    let (loss, what) = match read() {
        Ok((owner, found, state)) if owner == client && found == *wanted => return Ok(state),
        Ok((_, found, _)) if is_older(&found, wanted) => {
            (Loss::Outdated, "holds an earlier one".into())
        }
        Ok(_) => (Loss::Overwritten, "holds that of later rounds, or of a copy of the run".into()),
        Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::NotFound => {
            (Loss::Missing, "is not there".into())
        }
        Err(Error::BadFile { reason, .. } | Error::Invalid(reason)) => {
            (Loss::Damaged, format!("can't be read: {reason}"))
        }
        Err(other) => return Err(other.into()),
    };
    let kind = if knows_losses { loss } else { Loss::Unknown }.kind();
    Err(Fault::new(kind, &format!("ctx.state is lost: {} {what}", text::path(&path))))
}

fn is_older(found: &Save, wanted: &Save) -> bool {
    match (found.stamp, wanted.stamp) {
        (Some(found), Some(wanted)) => found.round < wanted.round,
        (Some(_), None) => false,
        (None, _) => found.number < wanted.number,
    }
}

/// The states in `dir` that can be read, accepted or not.
pub(crate) fn all(dir: &Path) -> impl Iterator<Item = Value> {
    let entries = std::fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter_map(|entry| FORMAT.open(&entry.path()).ok()?.take("state").ok())
}

pub(super) fn save(dir: &Path, client: &str, save: &Save, state: Dict) -> Result<()> {
    std::fs::create_dir_all(dir).cannot("make", dir)?;
    let content = [("client", client.into()), ("saves", save.to_value()), ("state", state.into())];
    let format = if save.stamp.is_some() { FORMAT } else { UNSTAMPED };
    format.save(Value::dict(content), &dir.join(file_name(client, save)))
}
