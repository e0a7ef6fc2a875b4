//! A snapshot of values in a directory, which keeps their files open.

use redpoll_sys::IoContext;
use rustix::process::{Resource, getrlimit};

use super::file::ValueFile;
use super::folder::SpaceFolder;
use crate::store::{Part, Snapshot, Visit};
use crate::{Entry, Result, chunk};

pub(super) struct OpenFiles {
    folder: SpaceFolder,
    entries: Vec<Entry>,
    held: Vec<HeldValue>,
}

enum HeldValue {
    Chunk(Option<Vec<u8>>),
    File(ValueFile),
    /// The process may open no more files, so this one is opened for each read.
    Name,
}

impl OpenFiles {
    pub(super) fn open(folder: SpaceFolder, keys: &[&str], now: u64) -> Result<Self> {
        let mut spare_files = 0..getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4;
        let (mut entries, mut held) = (Vec::new(), Vec::new());
        folder.refresh_nfs_cache();
        for key in keys {
            let Some(file) = folder.open(key)?.filter(|file| file.is_live(now)) else { continue };
            entries.push(file.entry.clone());
            held.push(if file.entry.size <= chunk::SMALL {
                let chunk = file.chunk(0, &mut Vec::new()).map(|chunk| chunk.map(<[u8]>::to_vec));
                HeldValue::Chunk(chunk.cannot("read in", &folder.path)?)
            } else {
                spare_files.next().map_or(HeldValue::Name, |_| HeldValue::File(file))
            });
        }
        Ok(Self { folder, entries, held })
    }
}

impl Snapshot for OpenFiles {
    fn entries(&self) -> &[Entry] {
        &self.entries
    }

    fn read(&self, wanted: &[Part], visit: &mut Visit<'_>) -> Result<()> {
        let mut buffer = Vec::new();
        for &part in wanted {
            let entry = &self.entries[part.entry];
            let stored = match &self.held[part.entry] {
                HeldValue::Chunk(stored) => Ok(stored.as_deref()),
                HeldValue::File(file) => file.chunk(part.chunk, &mut buffer),
                HeldValue::Name => match self.folder.open(&entry.key)? {
                    Some(file) if file.entry == *entry => file.chunk(part.chunk, &mut buffer),
                    _ => Ok(None),
                },
            };
            visit(part, stored.cannot("read in", &self.folder.path)?)?;
        }
        Ok(())
    }
}
