//! Models in files.

mod npy;
mod npy_header;
mod npz;
pub mod safetensors;

use std::path::Path;

use crate::{Data, Error, Model, Result, Spool, atomic};

/// Opens and saves checkpoints.
///
/// Tensors that are stored as they are used stay in their file. Others (compressed, big-endian, in
/// Fortran order) are converted into one temporary file, so memory does not grow with the files.
#[derive(Default)]
pub struct Files {
    spool: Spool,
}

#[derive(Clone, Copy)]
enum Format {
    Safetensors,
    Npz,
    Npy,
}

impl Format {
    fn of_name(path: &Path) -> Option<Self> {
        match path.extension()?.to_str()?.to_ascii_lowercase().as_str() {
            "safetensors" => Some(Self::Safetensors),
            "npz" => Some(Self::Npz),
            "npy" => Some(Self::Npy),
            _ => None,
        }
    }

    fn of_content(start: &[u8]) -> Option<Self> {
        if start.starts_with(npy_header::MAGIC) {
            Some(Self::Npy)
        } else if start.starts_with(b"PK\x03\x04") || start.starts_with(b"PK\x05\x06") {
            Some(Self::Npz)
        } else {
            (start.get(7..9) == Some(b"\0{")).then_some(Self::Safetensors)
        }
    }

    fn for_output(path: &Path) -> Result<Self> {
        let reason =
            "cannot tell which format to write: end the name in .safetensors, .npz or .npy";
        Self::of_name(path).ok_or_else(|| Error::invalid(reason).in_file(path))
    }
}

impl Files {
    /// Opens the checkpoint at `path`, going by its content before its name.
    pub fn open(&mut self, path: &Path) -> Result<Model> {
        self.read(path).map_err(|error| error.in_file(path))
    }

    fn read(&mut self, path: &Path) -> Result<Model> {
        let data = Data::open(path)?;
        if data.is_empty() {
            return Err(Error::invalid("the file is empty"));
        }
        let mut scratch = Vec::new();
        let start = data.view(0..data.len().min(64), &mut scratch)?;
        match Format::of_content(start).or(Format::of_name(path)) {
            Some(Format::Safetensors) => safetensors::read(&data),
            Some(Format::Npz) => npz::read(&data, &mut self.spool),
            Some(Format::Npy) => Model::from_value(npy::read(&data, &mut self.spool)?.into()),
            None => Err(Error::invalid("not a safetensors, npz or npy file")),
        }
    }

    /// Fails if `path` is no place for a checkpoint, so that a caller can say so before its work.
    pub fn check_output(&self, path: &Path) -> Result<()> {
        use crate::IoContext;
        Format::for_output(path)?;
        std::fs::metadata(atomic::folder_of(path)).map(drop).cannot("write", path)
    }

    /// Writes `model` in the format of the path's extension. A failure leaves the old file.
    pub fn save(&self, model: &Model, path: &Path) -> Result<()> {
        let format = Format::for_output(path)?;
        let saved = atomic::write(path, |writer| match format {
            Format::Safetensors => safetensors::write(model, writer),
            Format::Npz => npz::write(model, writer),
            Format::Npy => match model.iter().collect::<Vec<_>>().as_slice() {
                [(_, tensor)] => npy::write(tensor, writer),
                tensors => Err(Error::invalid(format!(
                    "an npy file holds one array, and the model has {}: use .safetensors or .npz",
                    tensors.len()
                ))
                .into()),
            },
        });
        saved.map_err(|error| error.in_file(path))
    }
}

/// Says that a problem is in the tensor `name`.
fn in_tensor(name: &str) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::Invalid(reason) => {
            Error::Invalid(format!("tensor {}: {reason}", crate::text::line(name)))
        }
        other => other,
    }
}

fn truncated(needed: impl std::fmt::Display, len: impl std::fmt::Display) -> Error {
    Error::invalid(format!(
        "truncated: it needs {needed} bytes and has {len}; copy or download it again"
    ))
}
