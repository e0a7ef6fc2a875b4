//! Models in files.

mod npy;
mod npy_header;
mod npz;
pub mod safetensors;
mod sharded;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use redpoll_sys::{Error, IoContext, Result, atomic};

use crate::{Data, Model, Spool};

/// PyTorch, which alone reads and writes its files.
pub trait Torch: Sync {
    /// Whether PyTorch is there, which this tells without loading it.
    fn is_installed(&self) -> bool;
    /// The tensors in the file at `path`, or `None` if PyTorch is not installed.
    fn load(&self, path: &Path) -> io::Result<Option<Model>>;

    /// Writes `model` into `file`, or gives `None` if PyTorch is not installed.
    fn save(&self, model: &Model, file: &File) -> io::Result<Option<()>>;
}

/// Opens and saves checkpoints.
///
/// Tensors that are stored as they are used stay in their file. Others (compressed, big-endian, in
/// Fortran order, PyTorch's) are converted into one temporary file, so memory does not grow with the
/// files.
#[derive(Default)]
pub struct Files {
    spool: Spool,
    torch: Option<&'static dyn Torch>,
}

#[derive(Clone, Copy, PartialEq)]
enum Format {
    Safetensors,
    Npz,
    Npy,
    Torch,
    Index,
}

impl Format {
    fn of_name(path: &Path) -> Option<Self> {
        match path.extension()?.to_str()?.to_ascii_lowercase().as_str() {
            "safetensors" => Some(Self::Safetensors),
            "npz" => Some(Self::Npz),
            "npy" => Some(Self::Npy),
            "pt" | "pth" | "bin" | "ckpt" => Some(Self::Torch),
            "json" => Some(Self::Index),
            _ => None,
        }
    }

    /// Goes by the content before the name.
    fn of_file(data: &Data, path: &Path) -> Result<Self> {
        let mut scratch = Vec::new();
        match data.view(0..data.len().min(64), &mut scratch)? {
            [] => Err(Error::invalid("the file is empty")),
            start if start.starts_with(npy_header::MAGIC) => Ok(Self::Npy),
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => {
                Ok(if npz::is_of_torch(data)? { Self::Torch } else { Self::Npz })
            }
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Ok(Self::Safetensors),
            // A pickle, as PyTorch wrote before 1.6.
            [0x80, 2, 0x8a, 0x0a, ..] => Ok(Self::Torch),
            start if start.starts_with(b"version https://git-lfs") => Err(Error::invalid(
                "a Git LFS pointer, not the checkpoint itself: run `git lfs pull` in its repository",
            )),
            start
                if start.trim_ascii_start().to_ascii_lowercase().starts_with(b"<!doctype html") =>
            {
                Err(Error::invalid("a web page, not a checkpoint: download the raw file"))
            }
            _ => Self::of_name(path)
                .ok_or_else(|| Error::invalid("not a safetensors, npz, npy or PyTorch file")),
        }
    }

    fn for_output(path: &Path) -> Result<Self> {
        let reason =
            "cannot tell which format to write: end the name in .safetensors, .npz, .npy or .pt";
        let format = Self::of_name(path).filter(|format| *format != Self::Index);
        format.ok_or_else(|| Error::invalid(reason).in_file(path))
    }
}

const NO_TORCH: &str =
    "PyTorch's files need Redpoll's Python package and PyTorch (pip install torch)";

fn cannot_write_torch() -> Error {
    Error::invalid(format!("{NO_TORCH}: write .safetensors instead"))
}

impl Files {
    /// Files that use `torch`, and convert into `spill_dir` or the system's temporary folder.
    pub fn new(torch: Option<&'static dyn Torch>, spill_dir: Option<PathBuf>) -> Self {
        Self { spool: spill_dir.map_or_else(Spool::default, Spool::new), torch }
    }

    /// Opens the checkpoint at `path`: a file, or a Hugging Face folder or index.
    pub fn open(&mut self, path: &Path) -> Result<Model> {
        let path = &if path.is_dir() { sharded::find_in(path)? } else { path.to_owned() };
        self.read(path, true)
    }

    fn read(&mut self, path: &Path, may_be_index: bool) -> Result<Model> {
        let data = Data::open(path)?;
        let model = Format::of_file(&data, path).and_then(|format| match format {
            Format::Safetensors => safetensors::read(&data),
            Format::Npz => npz::read(&data, &mut self.spool),
            Format::Npy => Model::from_value(npy::read(&data, &mut self.spool)?.into()),
            Format::Torch => self.read_torch(path),
            Format::Index if may_be_index => {
                sharded::read(&data, atomic::folder_of(path), |shard| self.read(shard, false))
            }
            Format::Index => Err(Error::invalid("an index can't be a shard")),
        });
        model.map_err(|error| error.in_file(path))
    }

    fn read_torch(&mut self, path: &Path) -> Result<Model> {
        let loaded = self.torch.map(|torch| torch.load(path)).transpose().cannot("read", path)?;
        let Some(model) = loaded.flatten() else {
            return Err(Error::invalid(format!(
                "{NO_TORCH}. Or convert it where PyTorch is:\n  \
                 safetensors.torch.save_file(torch.load(PATH, weights_only=True), \"model.safetensors\")"
            )));
        };
        Ok(model.with_data(self.spool.append_all(model.data())?))
    }

    /// Fails if `path` is no place for a checkpoint, so that a caller can say so before its work.
    pub fn check_output(&self, path: &Path) -> Result<()> {
        if Format::for_output(path)? == Format::Torch
            && !self.torch.is_some_and(Torch::is_installed)
        {
            return Err(cannot_write_torch().in_file(path));
        }
        std::fs::metadata(atomic::folder_of(path)).map(drop).cannot("write", path)
    }

    /// Writes `model` in the format of the path's extension. A failure leaves the old file.
    pub fn save(&self, model: &Model, path: &Path) -> Result<()> {
        let format = Format::for_output(path)?;
        let saved = atomic::write(path, |writer| match format {
            Format::Safetensors | Format::Index => safetensors::write(model, writer),
            Format::Npz => npz::write(model, writer),
            Format::Npy => match model.iter().collect::<Vec<_>>().as_slice() {
                [(_, tensor)] => npy::write(tensor, writer),
                tensors => Err(Error::invalid(format!(
                    "an npy file holds one array, and the model has {}: use .safetensors or .npz",
                    tensors.len()
                ))
                .into()),
            },
            Format::Torch => {
                let saved = self.torch.map(|torch| torch.save(model, writer.get_ref()));
                saved.transpose()?.flatten().ok_or_else(|| cannot_write_torch().into())
            }
        });
        saved.map_err(|error| error.in_file(path))
    }
}

/// Says that a problem is in the tensor `name`.
fn in_tensor(name: &str) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::Invalid(reason) => {
            Error::Invalid(format!("tensor {}: {reason}", redpoll_sys::text::line(name)))
        }
        other => other,
    }
}

fn truncated(needed: impl std::fmt::Display, len: impl std::fmt::Display) -> Error {
    Error::invalid(format!(
        "truncated: it needs {needed} bytes and has {len}; copy or download it again"
    ))
}
