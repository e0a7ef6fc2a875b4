//! `redpoll token` and `redpoll release`: manage who may join a manager, and under which name.

use std::io::Write;
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use redpoll_sys::{atomic, text};
use tracing::info;

use super::Result;
use super::network::ManagerFlags;
use super::output::{json, print, table, time};

#[derive(clap::Subcommand)]
pub(super) enum TokenCommand {
    /// Make a token, and print its URL. The URL can't be shown again
    Issue {
        #[command(flatten)]
        manager: ManagerFlags,
        /// The name under which the token is listed and revoked
        name: String,
        /// What the token allows. join: serve as a worker; lease: see and use workers; admin: see and
        /// use workers, and manage tokens
        #[arg(long, default_value = "join", value_parser = ["join", "lease", "admin"])]
        role: String,
        /// The only name under which a worker may join with this token
        #[arg(long, value_name = "NAME")]
        worker: Option<String>,
        /// Write the URL to a file that only you can read, and don't print it
        #[arg(short, long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
    /// Show the tokens' names and roles
    List {
        #[command(flatten)]
        manager: ManagerFlags,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Revoke a token, and disconnect those who use it
    Revoke {
        #[command(flatten)]
        manager: ManagerFlags,
        /// The token's name
        name: String,
    },
}

pub(super) fn run(command: TokenCommand) -> Result {
    match command {
        TokenCommand::Issue { manager, name, role, worker, out } => {
            let manager = manager.connect()?;
            let url = manager.issue_token(name.clone(), role, worker)?;
            let Some(out) = out else {
                print(url);
                return Ok(());
            };
            // A token that can't be saved can never be used, so it is revoked.
            atomic::write_private(&out, |file| writeln!(file, "{url}"))
                .inspect_err(|_| _ = manager.revoke_token(name))?;
            info!("its URL is in {}", text::path(&out));
        }
        TokenCommand::List { manager, json: true } => json(&manager.connect()?.tokens()?)?,
        TokenCommand::List { manager, .. } => {
            let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs();
            let rows = manager.connect()?.tokens()?.into_iter().map(|token| {
                let [name, role, worker] =
                    [token.name, token.role, token.worker.unwrap_or_default()]
                        .map(|field| text::line(&field));
                [name, role, worker, time(now.saturating_sub(token.issued) as f64)]
            });
            table(["token", "role", "only for", "age"], &[3], rows);
        }
        TokenCommand::Revoke { manager, name } => {
            manager.connect()?.revoke_token(name.clone())?;
            info!("the token {} is revoked", text::line(&name));
        }
    }
    Ok(())
}

#[derive(clap::Args)]
pub(super) struct ReleaseArguments {
    #[command(flatten)]
    manager: ManagerFlags,
    /// The worker's name
    name: String,
}

pub(super) fn release(ReleaseArguments { manager, name }: ReleaseArguments) -> Result {
    manager.connect()?.release_name(name.clone())?;
    info!("the name {} is free", text::line(&name));
    Ok(())
}
