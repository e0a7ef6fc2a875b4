//! `redpoll apps`: a site's staff list, approve and revoke the apps that runs have shipped.

mod show;

use std::path::PathBuf;

use redpoll_privacy::masking::Peers;
use redpoll_sys::text;
use redpoll_worker::apps::{AppsFolder, short_digest};
use serde_json::json;
use tracing::{info, warn};

use super::output::{self, date};
use super::{Result, log};

#[derive(clap::Args)]
pub(super) struct ChosenApp {
    /// The folder that the worker is given as --apps
    folder: PathBuf,
    /// The start of the app's digest, as `list` shows it
    digest: String,
}

#[derive(clap::Subcommand)]
pub(super) enum AppsCommand {
    /// Show each app that has been offered, and whether it is approved
    List {
        /// The folder that the worker is given as --apps
        folder: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print an app's files, or what has changed since the last approved ones
    Show {
        #[command(flatten)]
        app: ChosenApp,
        /// Print every file whole
        #[arg(long)]
        all: bool,
    },
    /// Let workers run an app, with all the rights of their user
    Approve(ChosenApp),
    /// Withdraw an app's approval from its next call on, or refuse an app that is offered
    Revoke(ChosenApp),
}

pub(super) fn run(command: AppsCommand) -> Result {
    match command {
        AppsCommand::List { folder, json } => list(&AppsFolder(folder), json),
        AppsCommand::Show { app, all } => show::show(&AppsFolder(app.folder), &app.digest, all),
        AppsCommand::Approve(app) => decide(app, true),
        AppsCommand::Revoke(app) => decide(app, false),
    }
}

fn decide(ChosenApp { folder, digest }: ChosenApp, is_approved: bool) -> Result {
    let folder = AppsFolder(folder);
    let app = folder.find(&digest)?;
    folder.decide(&app, is_approved)?;
    info!("app {} is {}", app.digest, if is_approved { "approved" } else { "revoked" });
    Ok(())
}

fn list(folder: &AppsFolder, as_json: bool) -> Result {
    log::keep_stdout_for_the_result();
    let (apps, errors) = folder.list()?;
    errors.iter().for_each(|error| warn!("{error}"));
    if as_json {
        let entries = apps.iter().map(|app| {
            json!({
                "digest": app.digest,
                "state": show::state_of(app),
                "name": app.identity.name,
                "version": app.identity.version,
                "entry": app.manifest.entry,
                "files": app.manifest.files,
                "offered": app.offered,
                "decided": app.approval.map(|it| it.time),
                "signer": app.signature.as_ref().map(|it| Peers::fingerprint(&it.signer)),
            })
        });
        return output::json(&entries.collect::<Vec<_>>());
    }
    if apps.is_empty() {
        info!("{} holds no offer. It should be a worker's --apps", text::path(&folder.0));
    }
    let rows = apps.iter().map(|app| {
        let [name, version, entry] = [
            app.identity.name.as_deref().unwrap_or("-"),
            &app.identity.version,
            &app.manifest.entry,
        ]
        .map(text::visible);
        let (state, files) = (show::state_of(app).into(), app.manifest.files.len().to_string());
        [short_digest(&app.digest), state, name, version, entry, files, date(app.offered)]
    });
    output::table(["digest", "state", "name", "version", "entry", "files", "offered"], &[5], rows);
    Ok(())
}
