//! `redpoll backup`: copies a run's folder, even while the run is in progress.

use std::path::PathBuf;

use redpoll_run::Backup;
use redpoll_sys::text;
use tracing::{info, warn};

use super::Result;
use super::output::counted;

#[derive(clap::Args)]
pub(super) struct BackupArguments {
    /// The run's folder (its --out). The run may be in progress
    run: PathBuf,
    /// A new folder for the backup. To restore the run, copy the backup to the old --out or to any other
    backup: PathBuf,
}

pub(super) fn run(arguments: BackupArguments) -> Result {
    let Backup { round, kept_by_workers, warnings } =
        redpoll_run::back_up(&arguments.run, &arguments.backup)?;
    warnings.iter().for_each(|warning| warn!("{warning}"));
    info!("the run up to round {round} is in {}", text::path(&arguments.backup));
    if kept_by_workers > 0 {
        let clients = counted(kept_by_workers, "client");
        info!(
            "the ctx.state of {clients} is not in it: real workers keep theirs for the run's last three backups"
        );
    }
    Ok(())
}
