//! Copies a run's last committed round, even while the run is in progress.
//!
//! Clients' state never leaves real workers, so a backup can't hold it. Instead the backup leaves its
//! checkpoint in the run's `resume/backups/`, and the run does not let those saves be overwritten.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use redpoll_aggregate::{Strategy, check_state};
use redpoll_sys::{IoContext, atomic, text};
use redpoll_worker::client::state;
use tempfile::TempDir;

use super::{BEST, COMMIT_LOCK, Checkpoint, HISTORY, RESUME, RunFolder, is_read_only, kept};
use crate::code::SHIPPED;
use crate::privacy::RunPrivacy;
use crate::saves::Saves;
use crate::{Error, Result};

/// How many of the last backups workers keep a state for.
const KEPT: usize = 3;
const RECORDS: &str = "backups";
/// What a run that listens, or shows a dashboard, has in its folder.
const OTHERS: [&str; 4] = ["manager", "join.url", "admin.url", "dashboard.token"];

/// A backup that has been made.
pub struct Backup {
    /// The round that it holds.
    pub round: u64,
    /// How many clients' state stays on their workers, which keep it for the backup.
    pub kept_by_workers: usize,
    /// What the user should hear.
    pub warnings: Vec<String>,
}

/// Makes `to` a whole copy of the run in `out`, or nothing at all. The run's next commit waits for it.
pub fn back_up(out: &Path, to: &Path) -> Result<Backup> {
    let source = RunFolder::unlocked(out);
    if fs::read_dir(to).map_or(to.exists(), |mut entries| entries.next().is_some()) {
        return Err(Error::Invalid(format!(
            "{} exists: give a new folder for the backup",
            text::path(to)
        )));
    }
    // The lock's file is not made here, since it might then belong to another user than the run's.
    let lock = source.resume.join(COMMIT_LOCK).exists().then(|| source.lock_commits(|| ()));
    let lock = match lock.transpose() {
        Err(Error::Data(error)) if is_read_only(&error) => None,
        other => other?,
    };
    let Some(checkpoint) = source.checkpoint()?.filter(Checkpoint::is_committed) else {
        return Err(Error::Invalid(format!(
            "{} holds no committed round of a run",
            text::path(out)
        )));
    };
    let parent = atomic::folder_of(to);
    fs::create_dir_all(parent).cannot("make the folder", parent)?;
    let draft =
        TempDir::with_prefix_in(atomic::DRAFT, parent).cannot("make a folder in", parent)?;
    let states = checkpoint
        .saves
        .iter()
        .map(|(client, save)| source.clients().join(state::file_name(client, save)));
    let (simulated, remote): (Vec<_>, Vec<_>) = states.partition(|path| path.exists());
    let mut paths = source.files_of(&checkpoint);
    paths.extend(simulated.into_iter().chain(
        [BEST, HISTORY, kept::KEPT, SHIPPED].into_iter().chain(OTHERS).map(|name| out.join(name)),
    ));
    let mut copies = Vec::new();
    if checkpoint.privacy.is_some() {
        RunPrivacy::open(&source.resume, checkpoint.privacy.as_ref(), None)?
            .copy_to(&draft.path().join(RESUME))?;
    }
    for path in paths {
        copy(&path, &draft.path().join(path.strip_prefix(out).unwrap_or(&path)), &mut copies)?;
    }
    let mut warnings = Vec::new();
    let was_recorded = source.record_of(checkpoint.round).exists();
    let record = (!remote.is_empty()).then(|| source.add_record(&checkpoint));
    if let Some(Err(error)) = &record {
        warnings.push(format!(
            "if the run goes on, its workers won't keep their state for this backup: {error}"
        ));
    }
    drop(lock);

    let round = checkpoint.round;
    let finish = || -> Result<Vec<String>> {
        for path in copies {
            File::open(&path).and_then(|file| atomic::sync(&file)).cannot("write", &path)?;
        }
        let warnings = complete(draft.path(), checkpoint).map_err(|error| match error {
            Error::CannotResume { reason, .. } => source.cannot_resume(reason),
            other => other,
        })?;
        fs::rename(draft.path(), to)
            .and_then(|()| atomic::sync_folder(parent))
            .cannot("write", to)?;
        Ok(warnings)
    };
    warnings.extend(finish().inspect_err(|_| {
        // A backup that has failed must not take the place of one of the last three.
        if !was_recorded {
            let _ = fs::remove_file(source.record_of(round));
        }
    })?);
    let is_kept = matches!(record, Some(Ok(())));
    if is_kept {
        source.drop_old_records()?;
    }
    let draft = text::path(draft.path());
    let warnings = warnings.iter().map(|it| it.replace(&draft, &text::path(to))).collect();
    Ok(Backup { round, kept_by_workers: if is_kept { remote.len() } else { 0 }, warnings })
}

/// Copies a file or a folder, if it is there, for no more readers than the original has.
pub(super) fn copy(from: &Path, to: &Path, copies: &mut Vec<PathBuf>) -> Result<()> {
    let found = match fs::metadata(from) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        other => other.cannot("read", from)?,
    };
    if found.is_dir() {
        atomic::make_private_folder(to)?;
        for entry in fs::read_dir(from).cannot("list", from)? {
            let name = entry.cannot("list", from)?.file_name();
            if !name.to_string_lossy().starts_with(atomic::DRAFT) {
                copy(&from.join(&name), &to.join(&name), copies)?;
            }
        }
        return Ok(());
    }
    let mut source = File::open(from).cannot("read", from)?;
    let mut write = || {
        fs::create_dir_all(atomic::folder_of(to))?;
        io::copy(
            &mut source,
            &mut File::options().write(true).create_new(true).mode(found.mode()).open(to)?,
        )
    };
    write().cannot("write", to)?;
    copies.push(to.to_owned());
    Ok(())
}

/// Checks the files that were copied to `out`, and makes a run's folder of them.
fn complete(out: &Path, checkpoint: Checkpoint) -> Result<Vec<String>> {
    let folder = RunFolder::lock(out)?;
    let model = folder.model(&checkpoint)?;
    for (round, _) in &checkpoint.starting_models {
        folder.starting_model(&checkpoint, *round, &model)?;
    }
    folder.server_state(&checkpoint)?;
    folder.calls(&checkpoint)?;
    folder.feedback(&checkpoint)?;
    // A name that is not known here is a user's own strategy, and those have state.
    if checkpoint.strategy.parse().ok().is_none_or(|strategy: Strategy| strategy.has_state()) {
        let state = folder.present(folder.strategy_state(checkpoint.round))?;
        check_state(&state).map_err(|_| folder.cannot_resume("its strategy's state is damaged"))?;
    }
    for (client, save) in checkpoint.saves.iter() {
        if folder.clients().join(state::file_name(client, save)).exists() {
            let lost = |_| {
                folder.cannot_resume(format!(
                    "the state of client {} is damaged or replaced",
                    text::line(client)
                ))
            };
            state::load(&folder.clients(), client, save, true).map_err(lost)?;
        }
    }
    // With no home, the copy goes on in a branch of its own wherever it is restored.
    let mut checkpoint = Checkpoint { home: None, ..checkpoint };
    let warnings = folder.mend(&mut checkpoint)?;
    folder.save(&checkpoint).map(|()| warnings)
}

impl RunFolder {
    fn record_of(&self, round: u64) -> PathBuf {
        self.resume.join(RECORDS).join(round.to_string())
    }

    /// The rounds that have been backed up, in order.
    fn recorded_rounds(&self) -> Result<Vec<u64>> {
        let records = self.resume.join(RECORDS);
        let entries = match fs::read_dir(&records) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            other => other.cannot("list", &records)?,
        };
        let mut rounds: Vec<_> =
            entries.flatten().filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
        rounds.sort_unstable();
        Ok(rounds)
    }

    fn add_record(&self, checkpoint: &Checkpoint) -> Result<()> {
        let records = self.resume.join(RECORDS);
        fs::create_dir_all(&records).cannot("make the folder", &records)?;
        Ok(checkpoint.save(&self.record_of(checkpoint.round))?)
    }

    /// Keeps only the newest records. Their files' times decide, since a restored run counts its rounds
    /// again.
    fn drop_old_records(&self) -> Result<()> {
        let mut records: Vec<_> =
            self.recorded_rounds()?.into_iter().map(|round| self.record_of(round)).collect();
        records.sort_by_cached_key(|path| fs::metadata(path).and_then(|file| file.modified()).ok());
        for path in &records[..records.len().saturating_sub(KEPT)] {
            fs::remove_file(path).cannot("remove", path)?;
        }
        Ok(())
    }
}

/// The saves that a run's recent backups need, by their rounds.
#[derive(Default)]
pub(crate) struct BackedUp(BTreeMap<u64, (Option<std::time::SystemTime>, Arc<Saves>)>);

impl BackedUp {
    /// Catches up with `folder`, and gives warnings. A record is read only when it is new.
    pub(crate) fn refresh(&mut self, folder: &RunFolder) -> Vec<String> {
        let (mut known, mut troubles) = (std::mem::take(&mut self.0), Vec::new());
        let rounds = folder.recorded_rounds().map_err(|error| troubles.push(error));
        for round in rounds.unwrap_or_default() {
            let path = folder.record_of(round);
            let written = fs::metadata(&path).and_then(|file| file.modified()).ok();
            let saves = match known.remove(&round).filter(|(then, _)| *then == written) {
                Some((_, saves)) => Ok(saves),
                None => Checkpoint::open(&path).map(|record| record.saves),
            };
            match saves {
                Ok(saves) => drop(self.0.insert(round, (written, saves))),
                // A backup has removed it since the listing.
                Err(_) if matches!(path.try_exists(), Ok(false)) => {}
                Err(error) => troubles.push(error.into()),
            }
        }
        let warning = |error| format!("workers won't keep their state for a backup: {error}");
        troubles.into_iter().map(warning).collect()
    }

    pub(crate) fn saves(&self) -> impl Iterator<Item = &Arc<Saves>> {
        self.0.values().map(|(_, saves)| saves)
    }
}
