//! Writes a run's last model where `--save-model` says, without losing the model that is there.

use std::path::{Path, PathBuf};
use std::{fs, io};

use redpoll_sys::{IoContext, Result, atomic, sha256, text};
use redpoll_tensor::checkpoint::{Files, safetensors};
use redpoll_tensor::codec::sealed::{Format, checksum};
use redpoll_tensor::{Data, Model, Value, record};
use serde::{Deserialize, Serialize};

use crate::RunInfo;
use crate::client::messages::RunEnding;
use crate::served_runs::{DeliveredModel, ServedRun};

const FORMAT: Format = Format { name: "record of the saved model", version: 1 };
/// The record's file in the worker's folder.
const RECORD: &str = "saved-model";

/// Where a model comes from.
#[derive(Serialize, Deserialize)]
struct ModelOrigin {
    /// The run's id, and which copy of the run it is.
    run: String,
    round: u64,
    finished: bool,
    /// The checksum of the file that the model was saved as.
    checksum: u32,
}

impl ModelOrigin {
    /// The origin of the file with `checksum`, if this worker wrote that file last.
    fn recorded(dir: &Path, checksum: u32) -> Option<Self> {
        let origin: Self = record::from_value(FORMAT.open(&dir.join(RECORD)).ok()?).ok()?;
        (origin.checksum == checksum).then_some(origin)
    }
}

/// `template` with its `{run}`, `{app}` and `{round}` filled in. The run chooses those, so each keeps
/// only letters, digits, `-` and `_`.
fn fill(template: &Path, run: &str, app: &str, round: u64) -> PathBuf {
    let plain = |text: &str| -> String {
        let each =
            text.chars().take(40).map(|c| if c.is_alphanumeric() || c == '-' { c } else { '_' });
        Some(each.collect()).filter(|_| !text.is_empty()).unwrap_or("_".into())
    };
    template.to_str().map_or(template.into(), |text| {
        let text = text.replace("{run}", &plain(run)).replace("{app}", &plain(app));
        text.replace("{round}", &round.to_string()).into()
    })
}

/// Fails unless a model could be saved at `template`, whose folders with fields are made later.
pub(super) fn check(template: &Path, files: &Files) -> Result<()> {
    let has_no_field = |folder: &&Path| fill(folder, "", "", 0) == *folder;
    let folder = atomic::folder_of(template).ancestors().find(has_no_field).unwrap_or("".as_ref());
    files.check_output(&folder.join(template.file_name().unwrap_or_default()))
}

/// A warning if `template` seems to have a misspelt field. Such a name may be meant as it is.
pub(super) fn unknown_field(template: &Path) -> Option<String> {
    let warning = format!(
        "{} keeps its braces: the only fields are {{run}}, {{app}} and {{round}}",
        text::path(template)
    );
    fill(template, "", "", 0).to_string_lossy().contains('{').then_some(warning)
}

/// Saves the model in the `result` of `run`, for the worker whose folder is `dir`. Gives a line for the log.
pub(super) fn save(
    run: &RunInfo,
    result: &Value,
    template: &Path,
    files: &Files,
    dir: &Path,
) -> Result<String> {
    let RunEnding { round, last, branch, model_round } = record::from_value(result.clone())?;
    let (model, model_round) = (Model::from_record(result.clone())?, model_round.unwrap_or(round));
    let app = run.header.app.name.as_deref().unwrap_or("app");
    let path = fill(template, &run.id, app, model_round);
    let folder = atomic::folder_of(&path);
    if folder != atomic::folder_of(template) {
        fs::create_dir_all(folder).cannot("make the folder", folder)?;
    }
    let origin = ModelOrigin {
        run: format!("{}{branch}", run.id),
        round,
        finished: round >= last,
        checksum: 0,
    };
    let (path, report) = replace(&model, origin, last, &path, dir, files)?;
    let mut served = ServedRun::of(dir, &run.id)?;
    let (sha256, path) = (safetensors::sha256(&model)?, text::path(&path));
    served.delivered = Some(DeliveredModel { round: model_round, sha256, path });
    served.save(dir).map(|()| report)
}

/// Writes `model` at `path`, or beside it. Gives where, and a line for the log.
fn replace(
    model: &Model,
    origin: ModelOrigin,
    last: u64,
    path: &Path,
    dir: &Path,
    files: &Files,
) -> Result<(PathBuf, String)> {
    let round = origin.round;
    let is_in = |path: &Path| match origin.finished {
        true => format!("its model is in {}", text::path(path)),
        false => format!(
            "it stopped after round {round} of {last}; its unfinished model is in {}",
            text::path(path)
        ),
    };

    let old = path.exists().then(|| checksum_of(path)).transpose()?;
    let old_origin = old.and_then(|old| ModelOrigin::recorded(dir, old));
    if !origin.finished && old.is_some() && old_origin.as_ref().is_none_or(|it| it.finished) {
        let beside = tagged(path, &format!("unfinished-{}", short_hash(&origin.run)));
        return files.save(model, &beside).map(|()| (beside.clone(), is_in(&beside)));
    }
    // Only a run's own earlier model is replaced.
    let is_earlier = old_origin.is_some_and(|old| old.run == origin.run && old.round <= round);
    let kept = old.filter(|_| !is_earlier).map(|old| tagged(path, &format!("{old:08x}")));
    if let Some(kept) = &kept {
        atomic::write(kept, |writer| io::copy(&mut fs::File::open(path)?, writer))?;
    }
    files.save(model, path)?;
    let new = checksum_of(path)?;
    FORMAT.save(
        record::to_value(&ModelOrigin { checksum: new, run: origin.run.clone(), ..origin }),
        &dir.join(RECORD),
    )?;
    match kept {
        Some(kept) if old == Some(new) => fs::remove_file(&kept).cannot("remove", &kept)?,
        Some(kept) => {
            let kept = text::path(&kept);
            return Ok((
                path.into(),
                format!("{}, and the one that was there in {kept}", is_in(path)),
            ));
        }
        None => {}
    }
    Ok((path.into(), is_in(path)))
}

fn checksum_of(path: &Path) -> Result<u32> {
    checksum(&Data::open(path)?)
}

/// Eight hexadecimal digits that stand for `text`, which a coordinator has chosen.
fn short_hash(text: &str) -> String {
    sha256::of(text.as_bytes())[..8].into()
}

/// `final.TAG.pt` for `final.pt`.
fn tagged(path: &Path, tag: &str) -> PathBuf {
    path.with_extension(format!("{tag}.{}", path.extension().unwrap_or_default().display()))
}
