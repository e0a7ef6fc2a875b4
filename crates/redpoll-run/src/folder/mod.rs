//! A run's folder, as `docs/formats.md` describes it.
//!
//! Renaming `resume/checkpoint` into place commits a round. The files that users read follow from
//! it, and are brought up to date after each commit and again whenever the folder is opened.

pub(crate) mod backup;
mod calls_record;
mod checkpoint;
mod client_table;
mod feedback;
pub(crate) mod fork;
pub(crate) mod history;
pub(crate) mod kept;
mod last_round;
mod model_form;
mod publish;
mod server_state;
pub(crate) mod status;

use std::cell::RefCell;
use std::fs;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use redpoll_aggregate::compression::Feedback;
use redpoll_privacy::terms::PrivacyTerms;
use redpoll_sys::lock::Lock;
use redpoll_sys::notice::QUIET;
use redpoll_sys::wait::Wait;
use redpoll_sys::{Error as DataError, IoContext, atomic, text};
use redpoll_tensor::checkpoint::safetensors;
use redpoll_tensor::codec::sealed::{Checksummed, Format, checksum};
use redpoll_tensor::{Data, Model, record};

use crate::privacy::{RunLedger, RunPrivacy};
use crate::{Error, Result};
use client_table::ClientTable;

pub(crate) use calls_record::{CallsRecord, RecordedCall, RecordedStart};
pub(crate) use checkpoint::{Best, Checkpoint};
pub(crate) use last_round::BeyondTheLine;
pub(crate) use model_form::ModelForm;
pub(crate) use server_state::ServerState;

pub(crate) const MODEL: &str = "model.safetensors";
pub(crate) const BEST: &str = "best.safetensors";
pub(crate) const HISTORY: &str = "rounds.jsonl";
pub(crate) const RESUME: &str = "resume";
pub(crate) const SCRATCH: &str = "scratch";
pub(crate) const CHECKPOINT: &str = "checkpoint";
const FIRST_ID: &str = "first-id";
const FIRST_ID_FORMAT: Format = Format { name: "run's first id", version: 1 };
/// The lock that a commit and a backup each hold, so that neither sees half of the other.
const COMMIT_LOCK: &str = "commit-lock";

const TORN: &str = "If this folder was copied while its run was in progress, the copy is torn: `redpoll backup` makes whole ones.";

/// A run's folder. If it is locked, no other run can use it until this is dropped or its process ends.
pub(crate) struct RunFolder {
    out: PathBuf,
    resume: PathBuf,
    lock: Option<Lock>,
    /// The table that the checkpoint named when it was last read or written.
    table: RefCell<Option<ClientTable>>,
}

impl RunFolder {
    pub(crate) fn lock(out: &Path) -> Result<Self> {
        let resume = out.join(RESUME);
        fs::create_dir_all(&resume).cannot("make the folder", &resume)?;
        let lock =
            Lock::try_take(&resume.join("lock"))?.ok_or_else(|| Error::InUse(out.to_owned()))?;
        let folder = Self { out: out.to_owned(), resume, lock: Some(lock), table: None.into() };
        Lock::try_take(&folder.resume.join(COMMIT_LOCK))?;
        // Removes the temporary files that a killed run has left.
        let _ = fs::remove_dir_all(folder.scratch());
        atomic::remove_drafts(&folder.clients());
        fs::create_dir_all(folder.scratch()).cannot("make the folder", &folder.scratch())?;
        Ok(folder)
    }

    /// The folder, for reading only.
    pub(crate) fn unlocked(out: &Path) -> Self {
        Self { out: out.to_owned(), resume: out.join(RESUME), lock: None, table: None.into() }
    }

    /// The folder, locked unless it may only be read.
    pub(crate) fn lock_if_writable(out: &Path) -> Result<Self> {
        match Self::lock(out) {
            Err(Error::Data(error)) if is_read_only(&error) && out.join(RESUME).is_dir() => {
                Ok(Self::unlocked(out))
            }
            other => other,
        }
    }

    pub(crate) fn is_locked(&self) -> bool {
        self.lock.is_some()
    }

    /// Waits until no commit or backup is under way, and keeps others from starting one.
    pub(crate) fn lock_commits(&self, mut on_long_wait: impl FnMut()) -> Result<Lock> {
        let wait = Wait::start();
        loop {
            if let Some(lock) = Lock::try_take(&self.resume.join(COMMIT_LOCK))? {
                return Ok(lock);
            }
            if wait.elapsed() > QUIET {
                on_long_wait();
            }
            wait.pause_at_most(std::time::Duration::from_millis(5))?;
        }
    }

    /// A hash of the folder's path, by which a checkpoint tells that it has been copied.
    pub(crate) fn home(&self) -> Result<String> {
        let path = self.out.canonicalize().cannot("use the folder", &self.out)?;
        Ok(blake3::hash(path.as_os_str().as_encoded_bytes()).to_hex()[..32].to_owned())
    }

    pub(crate) fn scratch(&self) -> PathBuf {
        self.resume.join(SCRATCH)
    }

    /// Where simulated clients keep their state.
    pub(crate) fn clients(&self) -> PathBuf {
        self.resume.join("clients")
    }

    pub(crate) fn strategy_state(&self, round: u64) -> PathBuf {
        self.resume.join(format!("strategy-{round}"))
    }

    pub(crate) fn server_state_of(&self, round: u64) -> PathBuf {
        self.resume.join(format!("{}{round}", server_state::PREFIX))
    }

    /// The server's state that `checkpoint` names.
    pub(crate) fn server_state(&self, checkpoint: &Checkpoint) -> Result<ServerState> {
        self.open_if(
            checkpoint.has_server_state,
            self.server_state_of(checkpoint.round),
            ServerState::open,
        )
    }

    pub(crate) fn calls_of(&self, round: u64) -> PathBuf {
        self.resume.join(format!("{}{round}", calls_record::PREFIX))
    }

    /// The calls that were under way at `checkpoint`.
    pub(crate) fn calls(&self, checkpoint: &Checkpoint) -> Result<CallsRecord> {
        self.open_if(checkpoint.has_calls, self.calls_of(checkpoint.round), CallsRecord::open)
    }

    fn feedback_of(&self, round: u64) -> PathBuf {
        self.resume.join(format!("{}{round}", feedback::PREFIX))
    }

    /// The error feedback of `compress_down` at `checkpoint`.
    pub(crate) fn feedback(&self, checkpoint: &Checkpoint) -> Result<Feedback> {
        self.open_if(checkpoint.has_feedback, self.feedback_of(checkpoint.round), feedback::open)
    }

    /// What `open` reads from `path` if the checkpoint says that there `is_a_file`, and else the default.
    fn open_if<T: Default>(
        &self,
        is_a_file: bool,
        path: PathBuf,
        open: fn(&Path) -> redpoll_sys::Result<T>,
    ) -> Result<T> {
        Ok(if is_a_file { open(&self.present(path)?)? } else { T::default() })
    }

    pub(crate) fn write_feedback(&self, round: u64, feedback: &Feedback) -> Result<()> {
        Ok(feedback::save(feedback, &self.feedback_of(round))?)
    }

    fn model_of(&self, round: u64) -> PathBuf {
        self.resume.join(format!("model-{round}"))
    }

    pub(crate) fn cannot_resume(&self, reason: impl Into<String>) -> Error {
        Error::CannotResume { out: self.out.clone(), reason: reason.into() }
    }

    /// The last commit, if there is one.
    pub(crate) fn checkpoint(&self) -> Result<Option<Checkpoint>> {
        let path = self.resume.join(CHECKPOINT);
        if path.try_exists().cannot("open", &path)? {
            let (stored, mut table) = (Checkpoint::open(&path)?, self.table.borrow_mut());
            let Some(id) = stored.table else { return Ok(Some(stored)) };
            let path = self.present(ClientTable::path(&self.resume, id))?;
            return Ok(Some(table.insert(ClientTable::open(&path, id)?).add_to(stored)));
        }
        match [MODEL, BEST, HISTORY].into_iter().find(|name| self.out.join(name).exists()) {
            Some(name) => Err(self.cannot_resume(format!(
                "it holds {name} but no resume/checkpoint, and a new run would overwrite that: choose another folder\n  {TORN}"
            ))),
            None => Ok(None),
        }
    }

    /// Whether its run began with an `init` that used its server. If the checkpoint does not open, it
    /// counts as if not: `checkpoint` says why.
    pub(crate) fn has_committed_init(&self) -> bool {
        Checkpoint::open(&self.resume.join(CHECKPOINT)).is_ok_and(|stored| stored.has_init)
    }

    /// Whether its history begins with round 0, or is lost.
    pub(crate) fn has_scored_first(&self) -> bool {
        history::first_round(&self.out.join(HISTORY)).is_none_or(|round| round == 0)
    }

    /// Whether the run of `checkpoint` has gone so far that it must keep its seed, strategy and terms.
    pub(crate) fn is_bound_by(&self, checkpoint: &Checkpoint) -> Result<bool> {
        Ok(checkpoint.is_committed()
            || RunLedger::of(&self.resume, checkpoint.privacy.as_ref())?.is_binding())
    }

    /// The terms that its run must keep. If the folder does not open, it has none: `checkpoint` says why.
    pub(crate) fn binding_terms(&self) -> PrivacyTerms {
        let stored = Checkpoint::open(&self.resume.join(CHECKPOINT)).ok();
        stored
            .filter(|it| self.is_bound_by(it).unwrap_or(true))
            .map(|it| it.terms())
            .unwrap_or_default()
    }

    /// The id that a run without a checkpoint has begun with in this folder, or else `new`. A worker
    /// knows a repeated round by it, and does not pay for its private steps again.
    pub(crate) fn first_id(&self, new: String) -> Result<String> {
        let (path, home) = (self.resume.join(FIRST_ID), self.home()?);
        match FIRST_ID_FORMAT.open(&path).and_then(record::from_value::<(String, String)>) {
            Ok((id, then)) if then == home => Ok(id),
            _ => Ok(FIRST_ID_FORMAT.save(record::to_value(&(&new, home)), &path).map(|()| new)?),
        }
    }

    /// The ledger and the key that go with `checkpoint`.
    pub(crate) fn privacy(
        &self,
        checkpoint: &Checkpoint,
        given_key: Option<&Path>,
    ) -> Result<RunPrivacy> {
        Ok(RunPrivacy::open(&self.resume, checkpoint.privacy.as_ref(), given_key)?)
    }

    /// Keeps other users out of `resume/`, whose files tell who has drawn a lot.
    pub(crate) fn make_secret(&self) {
        // A mount that refuses this has its own rules of access.
        let _ = fs::set_permissions(&self.resume, fs::Permissions::from_mode(0o700));
    }

    pub(crate) fn save(&self, checkpoint: &Checkpoint) -> Result<()> {
        let (path, mut table) = (self.resume.join(CHECKPOINT), self.table.borrow_mut());
        if !ClientTable::is_needed_for(checkpoint) {
            checkpoint.save(&path)?;
            *table = None;
        } else if let Some(changes) = table.as_mut().and_then(|it| it.subtract_from(checkpoint)) {
            changes.save(&path)?;
        } else {
            let new = ClientTable::write(checkpoint, &self.resume)?;
            new.named_by(checkpoint).save(&path)?;
            *table = Some(new);
        }
        Ok(())
    }

    /// Returns `path`, which the checkpoint names, or fails if the file is missing.
    pub(crate) fn present(&self, path: PathBuf) -> Result<PathBuf> {
        if path.try_exists().cannot("open", &path)? {
            return Ok(path);
        }
        let name = text::path(path.strip_prefix(&self.out).unwrap_or(&path));
        Err(self.cannot_resume(format!("{name} is missing\n  {TORN}")))
    }

    /// The model that `checkpoint` names.
    pub(crate) fn model(&self, checkpoint: &Checkpoint) -> Result<Model> {
        let path = self.present(self.model_of(checkpoint.round))?;
        self.read_model(Data::open(&path)?, checkpoint.round, Some(checkpoint.checksum))
    }

    /// The model of `round`, which calls start from, in the form of the run's `own`. It stays in its file,
    /// which stays open: a call may outlast the checkpoints that name its model.
    pub(crate) fn starting_model(
        &self,
        checkpoint: &Checkpoint,
        round: u64,
        own: &Model,
    ) -> Result<Model> {
        let path = self.present(self.model_of(round))?;
        let data = Data::of_temporary(fs::File::open(&path).cannot("open", &path)?, &path)?;
        let stored = self.read_model(data, round, checkpoint.checksum_of(round))?;
        let data = stored.paired_with(own.layout()).map_err(|how| {
            self.cannot_resume(format!("the model of round {round} has another layout\n  {how}"))
        })?;
        Ok(own.with_data(data).sharing_ties())
    }

    fn read_model(&self, data: Data, round: u64, expected: Option<u32>) -> Result<Model> {
        let path = self.model_of(round);
        if Some(checksum(&data)?) != expected {
            return Err(self.cannot_resume(format!(
                "the model of round {round} is damaged, or was edited in place"
            )));
        }
        Ok(safetensors::read(&data).map_err(|error| error.in_file(&path))?)
    }

    /// The best model that `checkpoint` names, if it has one.
    pub(crate) fn best_model(&self, checkpoint: &Checkpoint) -> Result<Option<Model>> {
        let Some(best) = &checkpoint.best else { return Ok(None) };
        let path = Some(self.model_of(best.round)).filter(|it| it.exists());
        let path = path.unwrap_or(self.out.join(BEST));
        let data = Data::open(&path)?;
        if best.checksum.is_some_and(|sum| checksum(&data).is_ok_and(|found| found != sum)) {
            return Err(DataError::invalid("it is damaged").in_file(&path).into());
        }
        Ok(Some(safetensors::read(&data).map_err(|error| error.in_file(&path))?))
    }

    /// Writes the model of a round that is yet to be committed, and gives the file's checksum and SHA-256.
    pub(crate) fn write_model(&self, round: u64, model: &Model) -> Result<(u32, String)> {
        /// Hashing a larger model takes longer than starting a thread for it.
        const SMALL: usize = 256 << 10;
        let write = || {
            atomic::write(&self.model_of(round), |writer| {
                let mut writer = Checksummed::new(writer);
                safetensors::write(model, &mut writer).map(|()| writer.checksum())
            })
        };
        let hash = || safetensors::sha256(model);
        std::thread::scope(|scope| {
            let is_large = model.layout().bytes() > SMALL;
            let thread = is_large.then(|| std::thread::Builder::new().spawn_scoped(scope, hash));
            let checksum = write()?;
            let hashed = thread.and_then(|thread| thread.ok()?.join().ok());
            Ok((checksum, hashed.unwrap_or_else(hash)?))
        })
    }
}

fn is_read_only(error: &DataError) -> bool {
    use io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
    matches!(error, DataError::Io { cause, .. } if matches!(cause.kind(), PermissionDenied | ReadOnlyFilesystem))
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        if self.lock.as_ref().is_some_and(Lock::is_own) {
            let _ = fs::remove_dir_all(self.scratch());
        }
    }
}
