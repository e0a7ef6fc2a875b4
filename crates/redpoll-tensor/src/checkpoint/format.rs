//! Tells a checkpoint's format from its first bytes, or from its name.

use std::path::Path;

use redpoll_sys::{Error, Result};

use super::{npy_header, npz};
use crate::Data;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum FileFormat {
    Safetensors,
    Npz,
    Npy,
    Torch,
    Index,
}

impl FileFormat {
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

    /// The first bytes decide. The extension counts only if they match no format.
    pub(super) fn of_file(data: &Data, path: &Path) -> Result<Self> {
        let mut scratch = Vec::new();
        match data.view(0..data.len().min(64), &mut scratch)? {
            [] => Err(Error::invalid("the file is empty")),
            start if start.starts_with(npy_header::MAGIC) => Ok(Self::Npy),
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => {
                Ok(if npz::is_of_torch(data)? { Self::Torch } else { Self::Npz })
            }
            [_, _, _, _, 0, 0, 0, 0, b'{', ..] => Ok(Self::Safetensors),
            // A pickle, as PyTorch wrote before 1.6.
            [0x80, 2 | 3, 0x8a, 0x0a, ..]
            | [0x80, 4 | 5, 0x95, _, _, _, _, _, _, _, _, 0x8a, 0x0a, ..] => Ok(Self::Torch),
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

    pub(super) fn for_output(path: &Path) -> Result<Self> {
        let reason =
            "cannot tell which format to write: end the name in .safetensors, .npz, .npy or .pt";
        let format = Self::of_name(path).filter(|format| *format != Self::Index);
        format.ok_or_else(|| Error::invalid(reason).in_file(path))
    }
}
