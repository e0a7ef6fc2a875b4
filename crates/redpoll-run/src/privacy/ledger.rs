//! `resume/ledger`: what a run has released, and the calls of the round under way. No crash rolls it back.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use redpoll_aggregate::{Metrics, Update};
use redpoll_privacy::masking::{CallId, CallLists, Peers};
use redpoll_privacy::noise::{ClientRelease, PrivacyKey};
use redpoll_privacy::{ByteArray, Digest};
use redpoll_sys::{Error as DataError, IoContext, Result, atomic, text};
use redpoll_tensor::codec::sealed::Format;
use redpoll_tensor::{Dict, Model, Value, record};
use redpoll_worker::client::save::Save;
use redpoll_worker::guard::keys::{PRIVACY_KEY, ledgers_key, read_privacy_key, write_privacy_key};
use serde::{Deserialize, Serialize};

use super::progress::{PrivacyProgress, RecordCharges};

const FORMAT: Format = Format { name: "run's ledger", version: 1 };
const RELEASE: Format = Format { name: "release", version: 1 };
pub(crate) const LEDGER: &str = "ledger";
/// What the file of a noised result is called, before its place in the ledger.
const RELEASE_PREFIX: &str = "release-";

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct RunLedger {
    /// The fingerprint of the run's privacy key.
    key: Digest,
    /// How many noised results there have been, which is the place of the next.
    pub(crate) releases: u64,
    /// The round and the number in the id of the last call.
    last_call: (u64, u64),
    /// The round that `calls` belong to, with the config that it began with and its open roster.
    pub(crate) round: u64,
    #[serde(with = "record::raw")]
    pub(crate) config: Dict,
    pub(crate) roster: Vec<String>,
    pub(crate) calls: Vec<CallRecord>,
    /// The keys that have signed tickets, for the report. Under privacy it stays empty, since the report
    /// names no site.
    pub(crate) peers: Peers,
}

/// One call of the round under way.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct CallRecord {
    /// The hash by which a replay of the round finds it.
    pub(crate) call: Digest,
    pub(crate) request: Digest,
    pub(crate) id: CallId,
    /// How many names of the roster the request had.
    pub(crate) roster: usize,
    /// Its place in the ledger, once it has been charged.
    pub(crate) place: Option<u64>,
    pub(crate) lists: Option<SavedLists>,
    /// Whether its sum has been opened or, under privacy, its result has been stored.
    pub(crate) is_done: bool,
}

/// The lists of a call, and what its first phase has brought.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SavedLists {
    pub(crate) lists: CallLists,
    #[serde(with = "record::raw")]
    pub(crate) layout: Value,
    pub(crate) picked: usize,
    pub(crate) succeeded: BTreeMap<String, Option<Save>>,
    pub(crate) failures: BTreeMap<String, String>,
}

/// A noised result, with what else its call has changed.
#[derive(Serialize, Deserialize)]
struct StoredRelease {
    #[serde(with = "record::raw")]
    model: Value,
    metrics: Metrics,
    clip: f64,
    succeeded: BTreeMap<String, Option<Save>>,
    records: std::sync::Arc<BTreeMap<String, RecordCharges>>,
}

impl CallRecord {
    pub(crate) fn is_opening(&self) -> bool {
        self.lists.as_ref().is_some_and(|saved| saved.lists.is_opening())
    }

    /// Whether a replay must make the same request, to finish it or to pay for it only once.
    pub(crate) fn is_fixed(&self) -> bool {
        self.lists.is_some() || self.place.is_some()
    }
}

impl RunLedger {
    /// The ledger in `dir`, if there is one.
    fn read(dir: &Path) -> Result<Option<Self>> {
        let path = dir.join(LEDGER);
        if !path.try_exists().cannot("open", &path)? {
            return Ok(None);
        }
        record::from_value(FORMAT.open(&path)?.copied()?).map_err(|error| error.in_file(&path))
    }

    /// The ledger in `dir`, or a new one. Fails if it has lost what a checkpoint's `progress` knows of.
    pub(crate) fn of(dir: &Path, progress: Option<&PrivacyProgress>) -> Result<Self> {
        let how = match (Self::read(dir)?, progress) {
            (None, _) if progress.is_some() || dir.join(PRIVACY_KEY).exists() => "is missing",
            (Some(ledger), Some(progress)) if ledger.releases < progress.releases => {
                "is older than the checkpoint"
            }
            (found, _) => return Ok(found.unwrap_or_default()),
        };
        let why = format!(
            "it {how}, so what the run has spent is unknown: restore the folder from a backup"
        );
        Err(DataError::invalid(why).in_file(&dir.join(LEDGER)))
    }

    /// Whether anything has been released, or any site asked to open.
    pub(crate) fn is_binding(&self) -> bool {
        self.releases > 0 || self.calls.iter().any(CallRecord::is_opening)
    }

    /// Whether no call has been numbered since this one, so that sites still issue tickets for it.
    pub(crate) fn is_latest(&self, id: &CallId) -> bool {
        self.last_call == (id.round, id.number)
    }
}

/// A run's ledger and key. One without terms keeps its key in memory, until a client uses it.
pub(crate) struct RunPrivacy {
    dir: PathBuf,
    pub(crate) ledger: RunLedger,
    key: PrivacyKey,
    is_stored: bool,
    /// The run's id, and the branch of its folder.
    run: (String, String),
}

impl RunPrivacy {
    /// Reads the files in `dir`, for a checkpoint that has this `progress`. Fails if one is lost or
    /// damaged. A new run takes its key from the file `given_key`, which is made if it is not there.
    pub(crate) fn open(
        dir: &Path,
        progress: Option<&PrivacyProgress>,
        given_key: Option<&Path>,
    ) -> Result<Self> {
        let (path, has_key_file) = (dir.join(LEDGER), dir.join(PRIVACY_KEY).exists());
        let mut ledger = RunLedger::of(dir, progress)?;
        let is_used = ledger.releases > 0 || progress.is_some_and(|it| !it.records.is_empty());
        // The ledger is written first, so a kill may have left a new one without its key.
        let stored =
            (has_key_file || is_used).then(|| ledgers_key(&path, &ledger.key)).transpose()?;
        let given = given_key.map(key_in).transpose()?;
        if let Some(file) = given_key.filter(|_| is_used && given != stored) {
            let why = format!(
                "it is not the key that the run in {} began with",
                text::path(atomic::folder_of(dir))
            );
            return Err(DataError::invalid(why).in_file(file));
        }
        let key =
            given.or(stored.clone()).map_or_else(|| ByteArray::random().map(PrivacyKey), Ok)?;
        ledger.key = key.fingerprint();
        Ok(Self {
            dir: dir.into(),
            ledger,
            is_stored: stored.as_ref() == Some(&key),
            key,
            run: <_>::default(),
        })
    }

    /// Says which run, and which copy of its folder, makes the calls from now on.
    pub(crate) fn set_run(&mut self, id: &str, branch: &str) {
        // Drops the calls of an earlier start that had another id, and never committed anything.
        self.ledger.calls.retain(|call| call.id.run == id);
        self.run = (id.into(), branch.into());
    }

    /// The key of this copy of the run.
    pub(crate) fn key(&self) -> PrivacyKey {
        self.key.of_branch(&self.run.1)
    }

    /// Makes sure that the ledger and the key are on disk.
    pub(crate) fn store(&mut self) -> Result<()> {
        if self.is_stored { Ok(()) } else { self.save() }
    }

    /// Writes the ledger. What depends on a change must wait for this.
    pub(crate) fn save(&mut self) -> Result<()> {
        let key_file = self.dir.join(PRIVACY_KEY);
        if !self.is_stored {
            atomic::make_private_folder(&self.dir)?;
            atomic::remove(&key_file);
        }
        FORMAT.save_private(record::to_value(&self.ledger), &self.dir.join(LEDGER))?;
        if !self.is_stored {
            write_privacy_key(&self.key, &key_file)?;
        }
        self.is_stored = true;
        Ok(())
    }

    /// Writes the key and all that has been spent to `dir`, without the round under way.
    pub(crate) fn copy_to(mut self, dir: &Path) -> Result<()> {
        (self.dir, self.is_stored) = (dir.into(), false);
        self.drop_calls();
        self.save()
    }

    /// Writes all that has been spent to a fork's `dir`, with a key of the fork's own: the one in the file
    /// `given_key`, or a new one. Gives the count of releases.
    pub(crate) fn fork_to(mut self, dir: &Path, given_key: Option<&Path>) -> Result<u64> {
        self.key = given_key.map_or_else(|| ByteArray::random().map(PrivacyKey), key_in)?;
        self.ledger.key = self.key.fingerprint();
        // The fork has an id of its own, and goes on from an earlier round.
        (self.ledger.last_call, self.ledger.round) = ((0, 0), 0);
        let releases = self.ledger.releases;
        self.copy_to(dir).map(|()| releases)
    }

    /// The id of a new call in `round`.
    pub(crate) fn next_id(&mut self, round: u64) -> CallId {
        let (last, (run, branch)) = (&mut self.ledger.last_call, self.run.clone());
        *last = (last.0.max(round), last.1 + 1);
        CallId { run, branch, round: last.0, number: last.1 }
    }

    /// Notes that the sum of `record` is open. That needs no write of its own, since a replay can open it again.
    pub(crate) fn mark_done(&mut self, record: &CallRecord) {
        self.ledger
            .calls
            .iter_mut()
            .filter(|it| it.id == record.id)
            .for_each(|it| it.is_done = true);
    }

    /// Forgets the calls of the round under way. What they have spent stays spent.
    pub(crate) fn drop_calls(&mut self) {
        self.ledger.calls.clear();
        self.ledger.roster.clear();
    }

    /// Removes the stored results that the saved ledger no longer names.
    pub(crate) fn tidy(&self) {
        let is_named = |place: u64| self.ledger.calls.iter().any(|call| call.place == Some(place));
        atomic::remove_in(&self.dir, |name| {
            name.strip_prefix(RELEASE_PREFIX)
                .and_then(|it| it.parse().ok())
                .is_some_and(|it| !is_named(it))
        });
    }

    fn release_at(&self, place: u64) -> PathBuf {
        self.dir.join(format!("{RELEASE_PREFIX}{place}"))
    }

    /// Stores the result at `place`, with the clients that `succeeded` and the `progress` after it.
    pub(crate) fn save_release(
        &self,
        place: u64,
        ClientRelease { update, clip }: &ClientRelease,
        succeeded: BTreeMap<String, Option<Save>>,
        progress: &PrivacyProgress,
    ) -> Result<()> {
        let (model, metrics, records) =
            (update.model.to_record(), update.metrics.clone(), progress.records.clone());
        let stored = StoredRelease { model, metrics, clip: *clip, succeeded, records };
        RELEASE.save_private(record::to_value(&stored), &self.release_at(place))
    }

    /// What [`RunPrivacy::save_release`] has stored. It brings `progress` up to that.
    pub(crate) fn release(
        &self,
        place: u64,
        progress: &mut PrivacyProgress,
    ) -> Result<(ClientRelease, BTreeMap<String, Option<Save>>)> {
        let stored: StoredRelease =
            record::from_value(RELEASE.open(&self.release_at(place))?.copied()?)?;
        let mut update = Update::new(Model::from_record(stored.model)?, 1);
        (update.metrics, progress.records) = (stored.metrics, stored.records);
        Ok((ClientRelease { update, clip: stored.clip }, stored.succeeded))
    }
}

fn key_in(file: &Path) -> Result<PrivacyKey> {
    if !file.try_exists().cannot("open", file)? {
        write_privacy_key(&PrivacyKey(ByteArray::random()?), file)?;
    }
    read_privacy_key(file)
}
