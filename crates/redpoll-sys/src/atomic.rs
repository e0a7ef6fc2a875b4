//! Replaces files whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use rustix::io::Errno;

use crate::eager_writer::EagerWriter;
use crate::{IoContext, Result};

/// The prefix of a temporary file's name. A killed process leaves such a file behind.
pub const DRAFT: &str = ".redpoll-";

/// Writes `path` through `fill`. After a failure, a crash or a power cut, `path` holds either the
/// old file or the whole new one.
pub fn write<T>(
    path: &Path,
    fill: impl FnOnce(&mut BufWriter<EagerWriter<'_>>) -> io::Result<T>,
) -> Result<T> {
    replace(path, false, fill).cannot("write", path)
}

/// As [`write()`], for a file that only its owner may read.
pub fn write_private(
    path: &Path,
    fill: impl FnOnce(&mut BufWriter<EagerWriter<'_>>) -> io::Result<()>,
) -> Result<()> {
    replace(path, true, fill).cannot("write", path)
}

/// Makes the new `target` a second name for `source` or, where there are no links, a private copy.
/// Writing either name later replaces only that one. The caller syncs the folder.
pub fn link_or_copy(source: &Path, target: &Path) -> Result<()> {
    fs::hard_link(source, target).or_else(|_| {
        let mut source = File::open(source).cannot("read", source)?;
        write_private(target, |writer| io::copy(&mut source, writer).map(drop))
    })
}

/// Makes the folder `path` and its missing parents, accessible only to their owner.
pub fn make_private_folder(path: &Path) -> Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path).cannot("make the folder", path)
}

fn replace<T>(
    path: &Path,
    is_private: bool,
    fill: impl FnOnce(&mut BufWriter<EagerWriter<'_>>) -> io::Result<T>,
) -> io::Result<T> {
    // Replaces the file that a symbolic link points at, and not the link.
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let old = fs::metadata(&path).ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    let folder = folder_of(&path);
    // Checked first, so that the error for a missing folder doesn't name a temporary file.
    fs::metadata(folder)?;
    let kept = old.filter(|_| !is_private).map(|old| old.permissions());
    let mode = if is_private { 0o600 } else { kept.as_ref().map_or(0o666, Permissions::mode) };
    let draft = tempfile::Builder::new()
        .prefix(DRAFT)
        .permissions(Permissions::from_mode(mode & 0o777))
        .tempfile_in(folder)?;
    if let Some(kept) = kept {
        // This only restores the bits that the umask removed. On a mount that refuses it (CIFS,
        // exFAT), the file is no more accessible than it was.
        let _ = draft.as_file().set_permissions(kept);
    }
    let mut writer = BufWriter::with_capacity(64 << 10, EagerWriter::new(draft.as_file()));
    let result = fill(&mut writer)?;
    writer.flush()?;
    drop(writer);
    sync(draft.as_file())?;
    draft.persist(&path)?;
    sync_folder(folder)?;
    Ok(result)
}

/// Removes the temporary files that killed writers have left. Nobody may be writing in `folder`.
pub fn remove_drafts(folder: &Path) {
    remove_in(folder, |name| name.starts_with(DRAFT));
}

/// Removes the files in `folder` whose names are `stale`. A failure only wastes space.
pub fn remove_in(folder: &Path, stale: impl Fn(&str) -> bool) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_str().is_some_and(&stale) {
            remove(&entry.path());
        }
    }
}

/// Removes the file at `path`, if it can. Freeing a large file's blocks takes about as long as
/// writing them, and happens when the file is last closed, so another thread closes it.
pub fn remove(path: &Path) {
    const LARGE: u64 = 8 << 20;
    let is_large = fs::symlink_metadata(path).is_ok_and(|it| it.is_file() && it.len() >= LARGE);
    let open = is_large.then(|| File::open(path));
    if fs::remove_file(path).is_ok() && is_large {
        let _ = std::thread::Builder::new().spawn(move || drop(open));
    }
}

/// The folder that holds `path`.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Makes what has been written to `file` survive a power cut, on file systems that can.
pub fn sync(file: &File) -> io::Result<()> {
    let is_unsupported = |error: &io::Error| {
        let codes = [Errno::NOTSUP, Errno::OPNOTSUPP, Errno::NOSYS, Errno::NOTTY, Errno::INVAL];
        Errno::from_io_error(error).is_some_and(|code| codes.contains(&code))
    };
    let synced = match file.sync_all() {
        // On macOS `sync_all` is F_FULLFSYNC, which SMB and other mounts refuse though they have
        // fsync.
        Err(error) if is_unsupported(&error) => {
            rustix::io::retry_on_intr(|| rustix::fs::fsync(file)).map_err(io::Error::from)
        }
        other => other,
    };
    synced.or_else(|error| if is_unsupported(&error) { Ok(()) } else { Err(error) })
}

/// Makes the names in `folder` survive a power cut, on file systems that can.
pub fn sync_folder(folder: &Path) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
    match File::open(folder).and_then(|folder| sync(&folder)) {
        Err(error) if matches!(error.kind(), InvalidInput | Unsupported | PermissionDenied) => {
            Ok(())
        }
        other => other,
    }
}
