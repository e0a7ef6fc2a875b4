//! A worker's journal: the replies of each run's current round, and what it has opened.
//!
//! A repeated request is answered from here, so that it gets the same bytes and costs nothing.

use std::fs;
use std::path::{Path, PathBuf};

use redpoll_privacy::Digest;
use redpoll_privacy::masking::{CallId, HeldTicket, Openings};
use redpoll_sys::names::file_name;
use redpoll_sys::{IoContext, Result, atomic};
use redpoll_tensor::codec::sealed::Format;
use redpoll_tensor::{Data, Dict, Value, record};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const ENTRY: Format = Format { name: "journal entry", version: 1 };
const OPENINGS: Format = Format { name: "record of openings", version: 1 };
/// The journal's name in the worker's folder.
pub(super) const JOURNAL: &str = "journal";
/// The entry that waits for its charge.
const PENDING: &str = "pending";
const OPENED: &str = "opened";

/// A reply that is ready to leave.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct JournalEntry {
    /// Its `number` is 0 for a call that is not protected.
    pub(super) id: CallId,
    pub(super) request: Digest,
    /// Its index among the ledger's releases, if it is charged.
    pub(super) place: Option<u64>,
    pub(super) ticket: Option<HeldTicket>,
    #[serde(with = "record::raw")]
    pub(super) layout: Value,
    /// With their noise, and without masks.
    #[serde(with = "record::raw")]
    pub(super) words: Option<Data>,
    /// The answer to a call that is not protected.
    #[serde(with = "record::raw")]
    pub(super) answer: Value,
    /// The client's state after the call, if that is to be saved.
    #[serde(with = "record::raw")]
    pub(super) state: Option<Dict>,
    /// That state's history.
    pub(super) history: Option<Digest>,
}

pub(super) struct Journal(PathBuf);

fn read<T: DeserializeOwned>(format: &Format, path: &Path) -> Result<Option<T>> {
    if !path.try_exists().cannot("open", path)? {
        return Ok(None);
    }
    record::from_value(format.open(path)?).map_err(|error| error.in_file(path))
}

fn branch_name(id: &CallId) -> String {
    if id.branch.is_empty() { "original".into() } else { file_name(&id.branch) }
}

/// Makes `folder`, so that its name survives a power cut too.
fn make_folder(folder: &Path) -> Result<()> {
    if !folder.is_dir() {
        atomic::make_private_folder(folder)?;
        atomic::sync_folder(atomic::folder_of(folder)).cannot("write", folder)?;
    }
    Ok(())
}

impl Journal {
    /// The journal of the worker whose folder is `dir`.
    pub(super) fn of(dir: &Path) -> Self {
        Self(dir.join(JOURNAL))
    }

    fn folder_of(&self, run: &str) -> PathBuf {
        self.0.join(file_name(run))
    }

    /// Whether the worker has ever journalled a call of `run`.
    pub(super) fn knows(&self, run: &str) -> bool {
        self.folder_of(run).exists()
    }

    /// Each copy of a run counts its own calls.
    fn file_of(&self, id: &CallId, name: &str) -> PathBuf {
        self.folder_of(&id.run).join(format!("{}.{name}", branch_name(id)))
    }

    /// The file of a call's entry. A call without a number is identified by its request's hash.
    fn entry_of(&self, id: &CallId, request: &Digest) -> PathBuf {
        let call = if id.number == 0 { request.to_hex() } else { id.number.to_string() };
        self.file_of(id, &format!("{}.{call}", id.round))
    }

    /// The entry of a call. The `request` matters only if the call has no number.
    pub(super) fn find(&self, id: &CallId, request: &Digest) -> Result<Option<JournalEntry>> {
        read(&ENTRY, &self.entry_of(id, request))
    }

    /// Adds `entry`, in place of its run's earlier rounds. One that has a place is only pending, until
    /// [`Journal::settle`] sees that the ledger has charged it.
    pub(super) fn add(&self, entry: &JournalEntry) -> Result<()> {
        let (folder, branch) = (self.folder_of(&entry.id.run), branch_name(&entry.id));
        make_folder(&self.0).and_then(|()| make_folder(&folder))?;
        atomic::remove_in(&folder, |name| {
            let round =
                name.strip_prefix(&branch).and_then(|rest| rest.split('.').nth(1)?.parse().ok());
            name.starts_with(atomic::DRAFT)
                || round.is_some_and(|round: u64| round < entry.id.round)
        });
        let path = match entry.place {
            Some(_) => self.0.join(PENDING),
            None => self.entry_of(&entry.id, &entry.request),
        };
        ENTRY.save_private(record::to_value(entry), &path)
    }

    /// Keeps a pending entry if its index is below the ledger's count of `releases`, and else drops it. So one
    /// write of the ledger commits both the charge and the release.
    pub(super) fn settle(&self, releases: u64) -> Result<()> {
        let pending = self.0.join(PENDING);
        match read::<JournalEntry>(&ENTRY, &pending)? {
            Some(entry) if entry.place < Some(releases) => {
                let path = self.entry_of(&entry.id, &entry.request);
                let moved = fs::rename(&pending, &path);
                moved
                    .and_then(|()| atomic::sync_folder(atomic::folder_of(&path)))
                    .cannot("write", &path)
            }
            Some(_) => fs::remove_file(&pending)
                .and_then(|()| atomic::sync_folder(&self.0))
                .cannot("remove", &pending),
            None => Ok(()),
        }
    }

    /// Removes what a killed worker had half written.
    pub(super) fn remove_drafts(&self) {
        atomic::remove_drafts(&self.0);
    }

    /// What has been opened in the run of a call.
    pub(super) fn openings(&self, id: &CallId) -> Result<Openings> {
        read(&OPENINGS, &self.file_of(id, OPENED)).map(Option::unwrap_or_default)
    }

    pub(super) fn save_openings(&self, id: &CallId, openings: &Openings) -> Result<()> {
        OPENINGS.save_private(record::to_value(openings), &self.file_of(id, OPENED))
    }
}
