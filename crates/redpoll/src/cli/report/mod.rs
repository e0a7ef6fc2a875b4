//! `redpoll report`: what a run or a worker has promised, and what it has spent.

mod facts;
mod run;
mod show;
mod worker;

use std::path::PathBuf;

use redpoll_sys::text;
use serde_json::json;

pub(super) use show::rounded_up;

use super::{Result, log, output};

#[derive(clap::Args)]
pub(super) struct ReportArguments {
    /// A run's --out, or a worker's --dir. Either may be at work
    folder: PathBuf,
    /// Print it as JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn run(ReportArguments { folder, json }: ReportArguments) -> Result {
    log::keep_stdout_for_the_result();
    // A site's run keeps its worker's files in a folder of their own.
    let dir =
        [folder.clone(), folder.join("site")].into_iter().find(|dir| worker::is_a_worker(dir));
    let (kind, title, privacy) = match (run::report(&folder)?, dir) {
        (Some((round, privacy)), _) => ("run", format!("up to round {round}"), privacy),
        (None, Some(dir)) => ("worker", "over all its runs".into(), worker::report(&dir)?),
        (None, None) => {
            return Err(format!(
                "{} holds neither a run's round nor a worker's files",
                text::path(&folder)
            )
            .into());
        }
    };
    if json {
        return output::json(&json!({"format": 1, "kind": kind, "privacy": privacy}));
    }
    output::print(format!(
        "Privacy of the {kind} in {}, {title}\n{}",
        text::path(&folder),
        show::text(&privacy)
    ));
    Ok(())
}
