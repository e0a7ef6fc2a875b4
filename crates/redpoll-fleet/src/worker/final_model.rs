//! Writes a run's last model where `--save-model` says, without losing the model that is there.

use std::path::{Path, PathBuf};
use std::{fs, io};

use redpoll_sys::{IoContext, Result, atomic, text};
use redpoll_tensor::checkpoint::Files;
use redpoll_tensor::codec::sealed::{Format, checksum};
use redpoll_tensor::{Data, Model, Value, record};
use serde::{Deserialize, Serialize};

const FORMAT: Format = Format { name: "record of the saved model", version: 1 };
/// The record's file in the worker's folder.
const RECORD: &str = "saved-model";

/// Where a model comes from.
#[derive(Serialize, Deserialize)]
struct Origin {
    /// The run's id, and which copy of the run it is.
    run: String,
    round: u64,
    finished: bool,
    /// The checksum of the file that the model was saved as.
    checksum: u32,
}

impl Origin {
    /// The origin of the file with `checksum`, if this worker wrote that file last.
    fn recorded(dir: &Path, checksum: u32) -> Option<Self> {
        let origin: Self = record::from_value(FORMAT.open(&dir.join(RECORD)).ok()?).ok()?;
        (origin.checksum == checksum).then_some(origin)
    }
}

/// Saves the model in the `result` of `run`, for the worker whose folder is `dir`. Gives a line for the log.
pub(super) fn save(
    run: &str,
    mut result: Value,
    path: &Path,
    dir: &Path,
    files: &Files,
) -> Result<String> {
    // A coordinator of the first release sends the model alone.
    let round = result.take::<Option<u64>>("round")?.unwrap_or(0);
    let last = result.take::<Option<u64>>("last")?.unwrap_or(round);
    let branch = result.take::<Option<String>>("branch")?.unwrap_or_default();
    let origin =
        Origin { run: format!("{run}{branch}"), round, finished: round >= last, checksum: 0 };
    let model = Model::from_record(result)?;
    let is_in = |path: &Path| match origin.finished {
        true => format!("its model is in {}", text::path(path)),
        false => format!(
            "it stopped after round {round} of {last}; its unfinished model is in {}",
            text::path(path)
        ),
    };

    let old = path.exists().then(|| checksum_of(path)).transpose()?;
    let old_origin = old.and_then(|old| Origin::recorded(dir, old));
    if !origin.finished && old.is_some() && old_origin.as_ref().is_none_or(|it| it.finished) {
        let beside = tagged(path, &format!("unfinished-{}", short_hash(&origin.run)));
        return files.save(&model, &beside).map(|()| is_in(&beside));
    }
    // Only a run's own earlier model is replaced.
    let is_earlier = old_origin.is_some_and(|old| old.run == origin.run && old.round <= round);
    let kept = old.filter(|_| !is_earlier).map(|old| tagged(path, &format!("{old:08x}")));
    if let Some(kept) = &kept {
        atomic::write(kept, |writer| io::copy(&mut fs::File::open(path)?, writer))?;
    }
    files.save(&model, path)?;
    let new = checksum_of(path)?;
    FORMAT.save(
        record::to_value(&Origin { checksum: new, run: origin.run.clone(), ..origin }),
        &dir.join(RECORD),
    )?;
    match kept {
        Some(kept) if old == Some(new) => fs::remove_file(&kept).cannot("remove", &kept)?,
        Some(kept) => {
            return Ok(format!(
                "{}, and the one that was there in {}",
                is_in(path),
                text::path(&kept)
            ));
        }
        None => {}
    }
    Ok(is_in(path))
}

fn checksum_of(path: &Path) -> Result<u32> {
    checksum(&Data::open(path)?)
}

/// Eight hexadecimal digits that stand for `text`, which a coordinator has chosen.
fn short_hash(text: &str) -> String {
    hex::encode(&ring::digest::digest(&ring::digest::SHA256, text.as_bytes()).as_ref()[..4])
}

/// `final.TAG.pt` for `final.pt`.
fn tagged(path: &Path, tag: &str) -> PathBuf {
    path.with_extension(format!("{tag}.{}", path.extension().unwrap_or_default().display()))
}
