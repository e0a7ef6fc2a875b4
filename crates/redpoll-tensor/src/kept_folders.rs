//! Finds a name for an exported folder at which it replaces nobody's files.

use std::fs;
use std::path::{Path, PathBuf};

use redpoll_sys::{IoContext, Result};

use crate::codec::sealed::checksum_of_path;

/// The first of `wanted`, `wanted-2`, `wanted-3` and so on that either does not exist, or holds a
/// folder with this `checksum` already.
pub fn free_place(wanted: &Path, checksum: u32) -> Result<PathBuf> {
    let (mut place, mut number) = (wanted.to_owned(), 1);
    while place.exists() && checksum_of_path(&place)? != checksum {
        number += 1;
        place = wanted.to_owned();
        place.as_mut_os_string().push(format!("-{number}"));
    }
    Ok(place)
}

/// Moves `folder`, which has this `checksum`, to the [`free_place`] for `wanted`, and gives that place.
/// If a copy is there already, nothing is moved.
pub fn keep_folder(folder: &Path, checksum: u32, wanted: &Path) -> Result<PathBuf> {
    let kept = free_place(wanted, checksum)?;
    if !kept.exists() {
        fs::rename(folder, &kept).cannot("write", &kept)?;
    }
    Ok(kept)
}
