//! `kept/N/`: the rounds that `keep_every` keeps whole, each in the form of a run's folder.
//!
//! Simulated clients' state is in there. Real workers keep theirs, since the run does not use those
//! saves' slots again.

use std::path::{Path, PathBuf};

use redpoll_sys::Result;

use super::{CHECKPOINT, Checkpoint, RESUME};

pub(crate) const KEPT: &str = "kept";

pub(crate) fn folder_of(out: &Path, round: u64) -> PathBuf {
    out.join(KEPT).join(round.to_string())
}

/// The checkpoint in such a `folder`.
pub(crate) fn checkpoint_in(folder: &Path) -> Result<Checkpoint> {
    Checkpoint::open(&folder.join(RESUME).join(CHECKPOINT))
}

/// The rounds that the run in `out` keeps, in order.
pub(crate) fn rounds(out: &Path) -> Vec<u64> {
    let entries = std::fs::read_dir(out.join(KEPT)).into_iter().flatten().flatten();
    let mut rounds: Vec<_> =
        entries.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
    rounds.sort_unstable();
    rounds
}
