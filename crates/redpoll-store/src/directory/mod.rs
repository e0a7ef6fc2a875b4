//! A store in a directory: a folder for each space, and a file for each value.
//!
//! A value is written as a draft and renamed into place, and an open file keeps its bytes when it
//! is replaced. Only what NFS offers is used: renames, locks and polling.

mod clock;
mod draft;
mod file;
mod folder;
mod snapshot;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use redpoll_sys::names::file_name;
use redpoll_sys::{IoContext, atomic};
use redpoll_tensor::codec::Encoded;

use crate::store::{Snapshot, Store};
use crate::{Condition, Entry, Error, Id, Listing, Result, Terms};
use clock::Clock;
use folder::{SpaceFolder, names_in};

pub(crate) struct Directory {
    values: PathBuf,
    clock: Clock,
}

impl Directory {
    pub(crate) fn new(root: PathBuf) -> Self {
        let values = root.join("values");
        Self { clock: Clock::new(values.clone()), values }
    }

    fn folder(&self, space: &str) -> SpaceFolder {
        SpaceFolder::new(self.values.join(file_name(space)))
    }

    /// Whether `condition` holds for `key`. An expired value counts as absent.
    fn holds(&self, folder: &SpaceFolder, key: &str, condition: Condition) -> Result<bool> {
        if condition == Condition::Always {
            return Ok(true);
        }
        let found = folder.open(key)?.filter(|file| file.is_live(self.clock.now()));
        Ok(condition == Condition::unchanged(found.map(|file| file.entry.id)))
    }

    /// The live entries of `folder`. Expired values are removed, if the lock is free and the folder
    /// is writable.
    fn entries(&self, folder: &SpaceFolder, now: u64) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for file in folder.files()? {
            match file? {
                file if file.is_live(now) => entries.push(file.entry),
                file => drop(folder.locked_within(Duration::ZERO, || {
                    match folder.open(&file.entry.key)? {
                        Some(found) if !found.is_live(now) => folder.remove(&found.entry.key),
                        _ => Ok(false),
                    }
                })),
            }
        }
        Ok(entries)
    }
}

impl Store for Directory {
    fn spaces(&self) -> Result<Vec<String>> {
        let (mut spaces, now) = (Vec::new(), self.clock.now());
        for name in names_in(&self.values)? {
            let folder = SpaceFolder::new(self.values.join(name));
            if folder.path.is_dir() {
                let live = folder.files()?.flatten().find(|file| file.is_live(now));
                spaces.extend(live.map(|file| file.space));
            }
        }
        Ok(spaces)
    }

    fn list(&self, space: &str) -> Result<Listing> {
        let now = self.clock.now();
        Ok(Listing { now, entries: self.entries(&self.folder(space), now)? })
    }

    fn open(&self, space: &str, keys: &[&str]) -> Result<Box<dyn Snapshot + '_>> {
        Ok(Box::new(snapshot::OpenFiles::open(self.folder(space), keys, self.clock.now())?))
    }

    fn put(&self, space: &str, key: &str, value: &Encoded<'_>, terms: Terms) -> Result<Option<Id>> {
        let (folder, id) = (self.folder(space), Id::new()?);
        let draft = folder.draft(id)?;
        folder.remove_drafts(self.clock.now().saturating_sub(folder::ABANDONED_MS));
        file::write(&draft, space, value, id, key.len())?;
        let written = self.clock.now();
        let expires = terms.ttl_ms().map(|ttl| written + ttl);
        file::write_header(
            &draft,
            space,
            &Entry { key: key.into(), id, size: value.size(), written, expires },
        )?;
        let path = folder.path_of(key);
        let done = folder.locked(|| {
            if !self.holds(&folder, key, terms.condition)? {
                return Ok(false);
            }
            match fs::rename(&draft.path, &path) {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
                    Err(Error::Contended("its draft was cleared away".into()))
                }
                other => Ok(other.map(|()| true).cannot("write", &path)?),
            }
        })?;
        atomic::sync_folder(&folder.path).cannot("write", &path)?;
        Ok(done.then_some(id))
    }

    fn remove(&self, space: &str, keys: &[(&str, Condition)]) -> Result<usize> {
        let folder = self.folder(space);
        if !folder.path.exists() {
            return Ok(0);
        }
        folder.locked(|| {
            keys.iter().try_fold(0, |count, &(key, condition)| {
                // A damaged value can be removed too.
                let is_there = !matches!(self.holds(&folder, key, Condition::Absent), Ok(true));
                let goes = is_there && self.holds(&folder, key, condition)?;
                Ok(count + usize::from(goes && folder.remove(key)?))
            })
        })
    }

    fn clear(&self, space: &str) -> Result<()> {
        self.folder(space).clear()
    }

    fn sweep(&self, space: &str) -> Result<()> {
        let (folder, now) = (self.folder(space), self.clock.now());
        folder.remove_drafts(now.saturating_sub(folder::ABANDONED_MS));
        self.entries(&folder, now).map(drop)
    }
}
