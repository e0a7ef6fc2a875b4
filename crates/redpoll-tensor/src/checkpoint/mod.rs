//! Opens and saves checkpoints, in any of the formats beside this file.

mod any_value;
mod errors;
mod form;
mod format;
mod npy;
mod npy_header;
mod npz;
mod pretrained;
pub mod safetensors;
pub(crate) mod settings;
mod sharded;

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use redpoll_sys::{Error, IoContext, Result, atomic};

use crate::{Data, Model, Spool};
use format::FileFormat;
pub use pretrained::PretrainedFolder;
#[doc(hidden)]
pub use settings::FolderSettings;

/// Reads and writes PyTorch's files, which takes Python with PyTorch.
pub trait Torch: Sync {
    /// Whether PyTorch is installed. This does not import it.
    fn is_installed(&self) -> bool;
    /// The model in the file at `path`, or `None` if PyTorch is not installed. `entry` says where
    /// in the file the model is, by keys with dots between them. Without an entry, the reader looks
    /// for the weights.
    fn load(&self, path: &Path, entry: Option<&str>) -> io::Result<Option<Model>>;

    /// Writes `model` into `file`, or gives `None` if PyTorch is not installed.
    fn save(&self, model: &Model, file: &File) -> io::Result<Option<()>>;
}

/// Opens and saves checkpoints.
///
/// Tensors that need no conversion stay in their file. Others (compressed, big-endian, in Fortran
/// order, PyTorch's) are converted into one temporary file, so memory does not grow with the files.
#[derive(Default)]
pub struct Files {
    spool: Spool,
    torch: Option<&'static dyn Torch>,
    /// The entry to read from PyTorch's files whose paths name none.
    entry: Option<String>,
}

/// Whether `path` ends in the extension of a format that can be written.
pub fn names_a_file(path: &Path) -> bool {
    FileFormat::for_output(path).is_ok()
}

/// Splits `FILE#ENTRY`. A path may contain a `#`, so a file with the whole name wins.
pub fn split_entry(path: &Path) -> (&Path, Option<&str>) {
    let bytes = path.as_os_str().as_bytes();
    let split = bytes.iter().rposition(|byte| *byte == b'#').and_then(|at| {
        let file = Path::new(OsStr::from_bytes(&bytes[..at]));
        let entry = str::from_utf8(&bytes[at + 1..]).ok()?;
        (!path.exists() && file.is_file()).then_some((file, Some(entry)))
    });
    split.unwrap_or((path, None))
}

const NO_TORCH: &str =
    "PyTorch's files need Redpoll's Python package and PyTorch (pip install torch)";

fn cannot_write_torch() -> Error {
    Error::invalid(format!("{NO_TORCH}: write .safetensors instead"))
}

impl Files {
    /// Files that use `torch`, and convert into `spill_dir` or the system's temporary folder.
    pub fn new(torch: Option<&'static dyn Torch>, spill_dir: Option<PathBuf>) -> Self {
        Self { spool: spill_dir.map_or_else(Spool::default, Spool::new), torch, entry: None }
    }

    /// Sets the `entry` to read from PyTorch's files whose paths name none.
    pub fn with_entry(self, entry: Option<String>) -> Self {
        Self { entry, ..self }
    }

    /// Opens the checkpoint at `path`: a file, `FILE#ENTRY`, or a Hugging Face folder or index.
    pub fn open(&mut self, path: &Path) -> Result<Model> {
        let path = &sharded::file_at(path)?;
        self.read(path, true)
    }

    /// As [`Files::open`], with what the config beside the weights says about combining them.
    pub fn open_update(&mut self, path: &Path) -> Result<Model> {
        let path = &sharded::file_at(path)?;
        let mut model = self.read(path, true)?;
        let folder = pretrained::folder_and_stem(path).map(|(folder, _)| folder);
        model.settings = folder.map(FolderSettings::read).transpose()?.map(Into::into);
        Ok(model)
    }

    fn read(&mut self, path: &Path, may_be_index: bool) -> Result<Model> {
        let (path, entry) = split_entry(path);
        let data = Data::open(path)?;
        let model = FileFormat::of_file(&data, path).and_then(|format| match format {
            FileFormat::Torch => self.read_torch(path, entry, npz::form_in(&data)),
            _ if entry.is_some() => {
                Err(Error::invalid("only PyTorch's files have entries to name"))
            }
            FileFormat::Safetensors => safetensors::read(&data),
            FileFormat::Npz => npz::read(&data, &mut self.spool),
            FileFormat::Npy => Model::from_value(npy::read(&data, &mut self.spool)?.into()),
            FileFormat::Index if may_be_index => {
                sharded::read(&data, atomic::folder_of(path), |shard| self.read(shard, false))
            }
            FileFormat::Index => Err(Error::invalid("an index can't be a shard")),
        });
        model.map_err(|error| error.in_file(path))
    }

    fn read_torch(
        &mut self,
        path: &Path,
        entry: Option<&str>,
        form: Option<Vec<u8>>,
    ) -> Result<Model> {
        let entry = entry.or(self.entry.as_deref());
        // A nested model that Redpoll has written is the whole file, whatever its keys are called.
        let form = form.filter(|_| entry.is_none_or(str::is_empty));
        let entry = if form.is_some() { Some("") } else { entry };
        let loaded = self.torch.map(|torch| torch.load(path, entry));
        let loaded = loaded.transpose().cannot("read", path)?;
        let Some(model) = loaded.flatten() else {
            return Err(Error::invalid(format!(
                "{NO_TORCH}. Or convert it where PyTorch is:\n  \
                 safetensors.torch.save_file(torch.load(PATH, weights_only=True), \"model.safetensors\")"
            )));
        };
        let model = model.with_data(self.spool.append_all(model.data())?);
        form.into_iter().try_fold(model, |model, text| form::restore_from_comment(model, &text))
    }

    /// Fails if a checkpoint can't be saved at `path`, so that a caller can say so before its work.
    pub fn check_output(&self, path: &Path) -> Result<()> {
        if FileFormat::for_output(path)? == FileFormat::Torch
            && !self.torch.is_some_and(Torch::is_installed)
        {
            return Err(cannot_write_torch().in_file(path));
        }
        std::fs::metadata(atomic::folder_of(path)).map(drop).cannot("write", path)
    }

    /// Writes `model` in the format of the path's extension. A failure leaves the old file.
    pub fn save(&self, model: &Model, path: &Path) -> Result<()> {
        let format = FileFormat::for_output(path)?;
        if model.any_value().is_some() && format != FileFormat::Safetensors {
            let reason = "the model is not named tensors, so only a .safetensors file can hold it";
            return Err(Error::invalid(reason).in_file(path));
        }
        let saved = atomic::write(path, |writer| match format {
            FileFormat::Safetensors | FileFormat::Index => safetensors::write(model, writer),
            FileFormat::Npz => npz::write(model, writer),
            FileFormat::Npy => match model.iter().collect::<Vec<_>>().as_slice() {
                [(_, tensor)] if model.layout().constants().is_empty() => {
                    npy::write(tensor, writer)
                }
                tensors => Err(Error::invalid(format!(
                    "an npy file holds one array, and the model has {}: use .safetensors or .npz",
                    tensors.len() + model.layout().constants().len()
                ))
                .into()),
            },
            FileFormat::Torch => {
                let saved = self.torch.map(|torch| torch.save(model, writer.get_ref().file));
                saved.transpose()?.flatten().ok_or_else(cannot_write_torch)?;
                form::add_comment(model, writer)
            }
        });
        saved.map_err(|error| error.in_file(path))
    }
}

impl Model {
    /// Opens a safetensors, npz or npy file, or a Hugging Face folder or index. Its tensors are read when they are used.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Files::default().open(path.as_ref())
    }

    /// Writes the model in the format of the path's extension. A failure leaves the old file.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        Files::default().save(self, path.as_ref())
    }
}
