//! A lease's files. The folder is made when it is first needed, and goes with the lease.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use redpoll_sys::{IoContext, text};
use redpoll_tensor::Data;
use tempfile::{NamedTempFile, TempDir};

use crate::checks::check_name;
use crate::{Error, Result};

/// What a file or a folder counts as at least, so that empty ones are limited too.
const BLOCK: u64 = 4096;

pub(super) struct Scratch {
    home: PathBuf,
    /// A private folder, and the one inside it that the user sees.
    made: Option<(TempDir, PathBuf)>,
    /// What each upload that is still there counts as.
    uploads: HashMap<PathBuf, u64>,
    room: u64,
    limit: u64,
}

/// Converts an I/O error to one that names none of the worker's own paths.
fn trouble(action: &str, name: &str) -> impl Fn(io::Error) -> Error {
    let (action, name) = (action.to_owned(), text::line(name));
    move |error| match error.kind() {
        io::ErrorKind::NotFound => Error::NoSuchFile(format!("the scratch folder has no {name}")),
        kind => Error::Other(format!("the worker cannot {action} {name}: {kind}")),
    }
}

impl Scratch {
    pub(super) fn new(home: &Path, limit: u64) -> Self {
        Self { home: home.into(), made: None, uploads: HashMap::new(), room: limit, limit }
    }

    pub(super) fn folder(&mut self) -> Result<PathBuf> {
        if let Some((_, folder)) = &self.made {
            return Ok(folder.clone());
        }
        let make = || {
            let outer = TempDir::with_prefix_in("lease-", self.home.canonicalize()?)?;
            let folder = outer.path().join("files");
            fs::create_dir(&folder).map(|()| (outer, folder))
        };
        Ok(self.made.insert(make().cannot("make a folder in", &self.home)?).1.clone())
    }

    /// Where `name` is. It may not lead out of the folder, by `..` or by a link that a function made.
    fn path(&mut self, name: &str, may_be_a_link: bool) -> Result<PathBuf> {
        check_name("a path", name)?;
        let (folder, mut path) = (self.folder()?, PathBuf::new());
        let outside =
            || Error::Invalid(format!("{} is not within the scratch folder", text::line(name)));
        for component in Path::new(name).components() {
            match component {
                Component::Normal(part) if !name.contains('\0') => path.push(part),
                Component::CurDir => {}
                _ => return Err(outside()),
            }
        }
        let path = folder.join(path);
        let mut ways = path.ancestors().skip(usize::from(may_be_a_link && path != folder));
        let real =
            ways.find(|way| way.symlink_metadata().is_ok()).and_then(|way| way.canonicalize().ok());
        if real.is_some_and(|real| real.starts_with(&folder)) { Ok(path) } else { Err(outside()) }
    }

    /// Checks that `size` bytes may be written to `name`, and gives a file to write them to.
    pub(super) fn begin_upload(&mut self, name: &str, size: u64) -> Result<Upload> {
        let path = self.path(name, true)?;
        let cost = size.saturating_add(BLOCK * Path::new(name).components().count() as u64);
        if cost > self.room.saturating_add(self.uploads.get(&path).copied().unwrap_or(0)) {
            return Err(Error::Invalid(format!(
                "{} takes {size} bytes, and the worker's --max-upload of {} leaves {}",
                text::line(name),
                self.limit,
                self.room
            )));
        }
        let draft = NamedTempFile::new_in(&self.home).map_err(trouble("write", name))?;
        Ok(Upload { name: name.into(), path, cost, draft })
    }

    pub(super) fn end_upload(&mut self, upload: Upload) -> Result<()> {
        let Upload { name, path, cost, draft } = upload;
        let put_in_place = || {
            path.parent().map(fs::create_dir_all).transpose()?;
            // Renaming over a file makes some file systems write the new one out at once.
            redpoll_sys::atomic::remove(&path);
            draft.persist(&path).map_err(io::Error::from)
        };
        put_in_place().map_err(trouble("write", &name))?;
        self.room = self.room.saturating_add(self.uploads.insert(path, cost).unwrap_or(0)) - cost;
        Ok(())
    }

    fn file(&mut self, name: &str) -> Result<PathBuf> {
        let path = self.path(name, false)?;
        match fs::metadata(&path).map_err(trouble("read", name))?.is_file() {
            true => Ok(path),
            false => Err(Error::Invalid(format!("{} is not a regular file", text::line(name)))),
        }
    }

    pub(super) fn read(&mut self, name: &str) -> Result<Data> {
        let file = fs::File::open(self.file(name)?).map_err(trouble("read", name))?;
        // If a process is still adding to the file, only the bytes so far are sent.
        Ok(Data::of_temporary(file, Path::new(name))?)
    }

    pub(super) fn list(&mut self, name: &str) -> Result<Vec<String>> {
        let entries = fs::read_dir(self.path(name, false)?).map_err(trouble("list", name))?;
        let mut names: Vec<_> = entries
            .flatten()
            .map(|entry| entry.file_name().to_string_lossy().into_owned())
            .collect();
        names.sort_unstable();
        Ok(names)
    }

    pub(super) fn remove(&mut self, name: &str) -> Result<()> {
        let path = self.path(name, true)?;
        if path == self.folder()? {
            return Err(Error::Invalid("the scratch folder itself can't be removed".into()));
        }
        let is_a_folder = path.symlink_metadata().is_ok_and(|found| found.is_dir());
        if is_a_folder { fs::remove_dir_all(&path) } else { fs::remove_file(&path) }
            .map_err(trouble("remove", name))?;
        self.room += self
            .uploads
            .extract_if(|upload, _| upload.starts_with(&path))
            .map(|(_, cost)| cost)
            .sum::<u64>();
        Ok(())
    }

    /// A copy of `name` for module `number`: the system knows a library by its path, and the user may
    /// upload another under the same name.
    pub(super) fn set_aside(&mut self, name: &str, number: usize) -> Result<PathBuf> {
        let (file, folder) =
            (self.file(name)?, self.folder()?.with_file_name(format!("module-{number}")));
        let copy = folder.join(file.file_name().unwrap_or_default());
        fs::create_dir_all(&folder)
            .and_then(|()| fs::copy(&file, &copy))
            .map_err(trouble("copy", name))?;
        Ok(copy)
    }
}

/// A file that takes its name only when it is whole.
pub(super) struct Upload {
    name: String,
    path: PathBuf,
    cost: u64,
    draft: NamedTempFile,
}

impl Upload {
    pub(super) fn write(&mut self, piece: &[u8]) -> Result<()> {
        io::Write::write_all(self.draft.as_file_mut(), piece)
            .map_err(|error| trouble("write", &self.name)(error))
    }
}
