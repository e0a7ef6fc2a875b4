//! Writes a run's last model where `--save-model` says, without losing the model that is there.

use std::path::{Path, PathBuf};
use std::{fs, io};

use redpoll_sys::folder::DraftFolder;
use redpoll_sys::{Error, IoContext, Result, atomic, sha256, text};
use redpoll_tensor::checkpoint::{Files, names_a_file, safetensors};
use redpoll_tensor::codec::sealed::{Format, checksum_of_path};
use redpoll_tensor::kept_folders::{free_place, keep_folder};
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
    /// The checksum of the file or the folder that the model was saved as.
    checksum: u32,
}

impl ModelOrigin {
    /// The origin of what is at `path`, if the worker whose folder is `dir` wrote that last.
    fn of(path: &Path, dir: &Path) -> Result<Option<Self>> {
        let recorded = FORMAT.open(&dir.join(RECORD)).and_then(record::from_value::<Self>);
        let Ok(origin) = recorded else { return Ok(None) };
        Ok((origin.checksum == checksum_of_path(path)?).then_some(origin))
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
    let path = folder.join(template.file_name().unwrap_or_default());
    match template.file_name() {
        _ if names_a_file(template) => files.check_output(&path),
        Some(_) if !template.is_file() => {
            fs::metadata(atomic::folder_of(&path)).map(drop).cannot("write", &path)
        }
        _ => Err(Error::invalid("an export needs a folder of its own").in_file(template)),
    }
}

/// Fails unless `template` names a checkpoint, for a worker whose apps can't export.
pub(super) fn check_is_a_file(template: &Path) -> Result<()> {
    let reason = "cannot tell which format to write: end the name in .safetensors, .npz, .npy or .pt. A folder needs an app with an export hook";
    if names_a_file(template) { Ok(()) } else { Err(Error::invalid(reason).in_file(template)) }
}

/// A warning if `template` seems to have a misspelt field. Such a name may be meant as it is.
pub(super) fn unknown_field(template: &Path) -> Option<String> {
    let warning = format!(
        "{} keeps its braces: the only fields are {{run}}, {{app}} and {{round}}",
        text::path(template)
    );
    fill(template, "", "", 0).to_string_lossy().contains('{').then_some(warning)
}

/// How the model gets to its place.
pub(super) enum ModelWriter<'a> {
    File(&'a Files),
    /// A folder that the app's `export` has filled.
    Folder(DraftFolder),
}

impl ModelWriter<'_> {
    /// The path with this `tag` beside `path`. A folder that is there is not replaced, since somebody may have
    /// added to it.
    fn beside(&self, path: &Path, tag: &str) -> Result<PathBuf> {
        match self {
            Self::File(_) => Ok(tagged(path, tag)),
            Self::Folder(draft) => free_place(&tagged(path, tag), checksum_of_path(draft.path())?),
        }
    }
}

/// A run's final model, and where it is to go.
pub(super) struct FinalModel<'a> {
    run: &'a RunInfo,
    model: Model,
    ending: RunEnding,
    path: PathBuf,
}

impl<'a> FinalModel<'a> {
    /// Reads the `result` of `run`, and makes the folders that the fields of `template` stand for.
    pub(super) fn new(run: &'a RunInfo, result: &Value, template: &Path) -> Result<Self> {
        let ending: RunEnding = record::from_value(result.clone())?;
        let app = run.header.app.name.as_deref().unwrap_or("app");
        let path = fill(template, &run.id, app, ending.model_round.unwrap_or(ending.round));
        let folder = atomic::folder_of(&path);
        if folder != atomic::folder_of(template) {
            fs::create_dir_all(folder).cannot("make the folder", folder)?;
        }
        // Without a slash at its end, so that a name beside it can be made.
        let mut path: PathBuf = path.components().collect();
        if path.is_symlink() && path.is_dir() {
            path = path.canonicalize().cannot("open", &path)?;
        }
        Ok(Self { run, model: Model::from_record(result.clone())?, ending, path })
    }

    pub(super) fn model(&self) -> &Model {
        &self.model
    }

    pub(super) fn round(&self) -> u64 {
        self.ending.model_round.unwrap_or(self.ending.round)
    }

    /// A folder for the export, unless the path names a checkpoint.
    pub(super) fn draft_folder(&self) -> Result<Option<DraftFolder>> {
        (!names_a_file(&self.path))
            .then(|| DraftFolder::within(atomic::folder_of(&self.path)))
            .transpose()
    }

    /// Saves the model for the worker whose folder is `dir`. Gives a line for the log.
    pub(super) fn save(&self, output: ModelWriter<'_>, dir: &Path) -> Result<String> {
        let (path, report) = self.place(output, dir)?;
        let mut served = ServedRun::of(dir, &self.run.id)?;
        let (sha256, path) = (safetensors::sha256(&self.model)?, text::path(&path));
        served.delivered = Some(DeliveredModel { round: self.round(), sha256, path });
        served.save(dir).map(|()| report)
    }

    fn write(&self, output: ModelWriter<'_>, path: &Path) -> Result<()> {
        match output {
            ModelWriter::File(files) => files.save(&self.model, path),
            ModelWriter::Folder(draft) => draft.replace(path),
        }
    }

    /// Saves the plain model beside its path, after its export or its format has failed. Gives where.
    pub(super) fn save_unexported(&self) -> Result<PathBuf> {
        let mut path = tagged(&self.path, &short_hash(&self.run_copy()));
        path.as_mut_os_string().push(".safetensors");
        self.model.save(&path).map(|()| path)
    }

    /// The run's id, and which copy of the run it is.
    fn run_copy(&self) -> String {
        format!("{}{}", self.run.id, self.ending.branch)
    }

    fn is_finished(&self) -> bool {
        self.ending.round >= self.ending.last
    }

    /// The log's line for the model at `path`.
    fn log_line(&self, path: &Path) -> String {
        let (RunEnding { round, last, .. }, path) = (&self.ending, text::path(path));
        match self.is_finished() {
            true => format!("its model is in {path}"),
            false => {
                format!(
                    "it stopped after round {round} of {last}; its unfinished model is in {path}"
                )
            }
        }
    }

    /// Writes the model at its path, or beside it. Gives where, and a line for the log.
    fn place(&self, output: ModelWriter<'_>, dir: &Path) -> Result<(PathBuf, String)> {
        let path = &self.path;
        if !path.exists() || path.read_dir().is_ok_and(|mut entries| entries.next().is_none()) {
            return self.replace(output, dir).map(|_| (path.clone(), self.log_line(path)));
        }
        let origin = ModelOrigin::of(path, dir)?;
        if !self.is_finished() && origin.as_ref().is_none_or(|it| it.finished) {
            let beside =
                output.beside(path, &format!("unfinished-{}", short_hash(&self.run_copy())))?;
            return self.write(output, &beside).map(|()| (beside.clone(), self.log_line(&beside)));
        }
        let old = match (&origin, &output) {
            // Only a run's own earlier model is replaced.
            (Some(old), _) if old.run == self.run_copy() && old.round <= self.ending.round => {
                return self.replace(output, dir).map(|_| (path.clone(), self.log_line(path)));
            }
            (Some(old), _) => old.checksum,
            (None, ModelWriter::File(_)) => checksum_of_path(path)?,
            // The folder may be anything, such as the site's data, so it is not even renamed.
            (None, ModelWriter::Folder(draft)) => {
                let checksum = checksum_of_path(draft.path())?;
                let beside = free_place(&tagged(path, &format!("{checksum:08x}")), checksum)?;
                let report = format!(
                    "{}, since {} holds other files",
                    self.log_line(&beside),
                    text::path(path)
                );
                return self.write(output, &beside).map(|()| (beside, report));
            }
        };
        let kept = keep(path, old)?;
        if self.replace(output, dir)? != old {
            // Both models are safe by now, so a damaged record must not fail the delivery.
            let _ = record_move(dir, origin.as_ref(), path, &kept);
            let kept = text::path(&kept);
            let report = format!("{}, and the one that was there in {kept}", self.log_line(path));
            return Ok((path.clone(), report));
        }
        let remove = if kept.is_dir() { fs::remove_dir_all } else { fs::remove_file };
        remove(kept.clone()).cannot("remove", &kept).map(|()| (path.clone(), self.log_line(path)))
    }

    /// Writes the model at its path, and records its origin. Gives its checksum.
    fn replace(&self, output: ModelWriter<'_>, dir: &Path) -> Result<u32> {
        self.write(output, &self.path)?;
        let (run, round, finished) = (self.run_copy(), self.ending.round, self.is_finished());
        let origin = ModelOrigin { run, round, finished, checksum: checksum_of_path(&self.path)? };
        FORMAT.save(record::to_value(&origin), &dir.join(RECORD)).map(|_| origin.checksum)
    }
}

/// Keeps the model at `path`, which has this `checksum`, under another name. Gives that name.
fn keep(path: &Path, checksum: u32) -> Result<PathBuf> {
    let kept = tagged(path, &format!("{checksum:08x}"));
    if path.is_dir() {
        return keep_folder(path, checksum, &kept);
    }
    atomic::write(&kept, |to| io::copy(&mut fs::File::open(path)?, to).map(drop))?;
    Ok(kept)
}

/// Updates the records in the worker's folder `dir` for a model that has moved `from` one path `to`
/// another, so that `redpoll report` names the new one.
fn record_move(dir: &Path, origin: Option<&ModelOrigin>, from: &Path, to: &Path) -> Result<()> {
    let (from, mut runs) = (text::path(from), ServedRun::all(dir)?);
    runs.retain(|run| run.delivered.as_ref().is_some_and(|model| model.path == from));
    // Earlier models may have had the same path and been taken away, so the hash must match too.
    let moved = match origin {
        _ if runs.is_empty() => None,
        Some(origin) => {
            let run = runs.iter().find(|run| origin.run.starts_with(&run.id));
            run.and_then(|run| Some(run.delivered.as_ref()?.sha256.clone()))
        }
        // A record has the hash of its model as safetensors, so this finds no file of another format.
        None => {
            let data = Data::open(to)?;
            Some(sha256::of_written(|hash| data.write_to(hash)).cannot("read", to)?)
        }
    };
    for run in &mut runs {
        if let Some(model) = run.delivered.as_mut().filter(|it| Some(&it.sha256) == moved.as_ref())
        {
            model.path = text::path(to);
            run.save(dir)?;
        }
    }
    Ok(())
}

/// Eight hexadecimal digits that stand for `text`, which a coordinator has chosen.
fn short_hash(text: &str) -> String {
    sha256::of(text.as_bytes())[..8].into()
}

/// `final.TAG.pt` for `final.pt`, and `final.TAG` for the folder `final`.
fn tagged(path: &Path, tag: &str) -> PathBuf {
    match path.extension().filter(|_| names_a_file(path)) {
        Some(extension) => path.with_extension(format!("{tag}.{}", extension.display())),
        None => {
            path.with_file_name(format!("{}.{tag}", path.file_name().unwrap_or_default().display()))
        }
    }
}
