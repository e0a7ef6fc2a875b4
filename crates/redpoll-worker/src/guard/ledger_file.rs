//! A worker's `ledger` on disk, with its privacy key. A lost ledger never means a fresh budget.

use std::path::{Path, PathBuf};

use redpoll_privacy::ByteArray;
use redpoll_privacy::accounting::WorkerLedger;
use redpoll_privacy::noise::PrivacyKey;
use redpoll_sys::{Error, IoContext, Result};
use redpoll_tensor::codec::sealed::Format;
use redpoll_tensor::record;
use serde::{Deserialize, Serialize};

use super::journal::JOURNAL;
use super::keys::{PRIVACY_KEY, ledgers_key, write_privacy_key};

const FORMAT: Format = Format { name: "worker's ledger", version: 1 };
const LEDGER: &str = "ledger";

/// The flags with which a worker last started, for its report.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct RecordedPolicy {
    pub name: String,
    /// The text of its peers.
    pub peers: Option<String>,
    /// The weakest terms that it allows.
    pub require_secure: Option<String>,
    pub budget: Option<String>,
    pub allow_unnoised: bool,
}

/// What the file holds.
#[derive(Clone, Default, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct StoredLedger {
    pub spent: WorkerLedger,
    pub policy: RecordedPolicy,
}

impl StoredLedger {
    /// The ledger in the worker's folder `dir`, if it has ever had one.
    pub fn read(dir: &Path) -> Result<Option<Self>> {
        let path = dir.join(LEDGER);
        if path.try_exists().cannot("open", &path)? {
            return record::from_value(FORMAT.open(&path)?).map_err(|error| error.in_file(&path));
        }
        match [PRIVACY_KEY, JOURNAL].into_iter().find(|name| dir.join(name).exists()) {
            Some(name) => Err(Error::invalid(format!(
                "it is missing, though {name} shows that the worker has had one. What it has spent is unknown: restore the ledger from a backup"
            ))
            .in_file(&path)),
            None => Ok(None),
        }
    }
}

/// The ledger and its key. A worker that has no privacy flags and has released nothing keeps both only in
/// memory.
pub(super) struct LedgerFile {
    path: PathBuf,
    pub(super) key: PrivacyKey,
    pub(super) ledger: StoredLedger,
    has_key_file: bool,
}

impl LedgerFile {
    pub(super) fn open(dir: &Path) -> Result<Self> {
        let (path, mut ledger) = (dir.join(LEDGER), StoredLedger::read(dir)?);
        // The ledger is written first, so a kill may have left a new one without its key.
        let has_key_file = ledger
            .as_ref()
            .is_some_and(|it| it.spent.releases > 0 || dir.join(PRIVACY_KEY).exists());
        let ledger = ledger.get_or_insert_default();
        let key = match has_key_file {
            true => ledgers_key(&path, &ledger.spent.key)?,
            false => PrivacyKey(ByteArray::random()?),
        };
        ledger.spent.key = key.fingerprint();
        Ok(Self { path, key, ledger: ledger.clone(), has_key_file })
    }

    pub(super) fn is_stored(&self) -> bool {
        self.has_key_file
    }

    /// Makes sure that the files are there.
    pub(super) fn store(&mut self) -> Result<()> {
        if !self.has_key_file {
            FORMAT.save_private(record::to_value(&self.ledger), &self.path)?;
            write_privacy_key(&self.key, &self.path.with_file_name(PRIVACY_KEY))?;
            self.has_key_file = true;
        }
        Ok(())
    }

    /// Replaces the ledger. After a failure the file may hold the old or the new one, so it is read again.
    pub(super) fn replace(&mut self, ledger: StoredLedger) -> Result<()> {
        self.store()?;
        let saved = FORMAT.save_private(record::to_value(&ledger), &self.path);
        self.ledger = match saved {
            Ok(()) => ledger,
            Err(_) => FORMAT.open(&self.path).and_then(record::from_value).unwrap_or(ledger),
        };
        saved
    }
}
