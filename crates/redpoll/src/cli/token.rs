use std::io::Write;
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use redpoll_sys::{atomic, text};

use super::Result;
use super::fleet::Target;
use super::output::{give, json, say, table};
use super::status::time;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Make a token, and print its URL. It can't be shown again
    Issue {
        #[command(flatten)]
        manager: Target,
        /// What to list and revoke it as
        name: String,
        /// join: be a worker; lease: use workers and see them; admin: that, and manage tokens
        #[arg(long, default_value = "join", value_parser = ["join", "lease", "admin"])]
        role: String,
        /// The only name under which it may join
        #[arg(long, value_name = "NAME")]
        worker: Option<String>,
        /// Write the URL to a file that only you can read, and don't print it
        #[arg(short, long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
    /// Show the tokens' names and roles
    List {
        #[command(flatten)]
        manager: Target,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Make a token worthless, and disconnect those who use it
    Revoke {
        #[command(flatten)]
        manager: Target,
        /// The token's name
        name: String,
    },
}

pub(super) fn run(command: Command) -> Result {
    match command {
        Command::Issue { manager, name, role, worker, out } => {
            let manager = manager.connect()?;
            let url = manager.issue_token(name.clone(), role, worker)?;
            let Some(out) = out else {
                give(url);
                return Ok(());
            };
            // Nobody would ever have it.
            atomic::write_private(&out, |file| writeln!(file, "{url}"))
                .inspect_err(|_| _ = manager.revoke_token(name))?;
            say(format!("its URL is in {}", text::path(&out)));
        }
        Command::List { manager, json: true } => json(&manager.connect()?.tokens()?)?,
        Command::List { manager, .. } => {
            let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_secs();
            let rows = manager.connect()?.tokens()?.into_iter().map(|token| {
                let [name, role, worker] =
                    [token.name, token.role, token.worker.unwrap_or_default()]
                        .map(|field| text::line(&field));
                [name, role, worker, time(now.saturating_sub(token.issued) as f64)]
            });
            table(["token", "role", "only for", "age"], &[3], rows);
        }
        Command::Revoke { manager, name } => {
            manager.connect()?.revoke_token(name.clone())?;
            say(format!("the token {} is revoked", text::line(&name)));
        }
    }
    Ok(())
}

#[derive(clap::Args)]
pub(super) struct Release {
    #[command(flatten)]
    manager: Target,
    /// The worker's name
    name: String,
}

pub(super) fn release(Release { manager, name }: Release) -> Result {
    manager.connect()?.release_name(name.clone())?;
    say(format!("the name {} is free", text::line(&name)));
    Ok(())
}
