//! `redpoll identity`: prints the line by which other sites know this one.

use std::path::PathBuf;

use redpoll_privacy::masking::Peers;
use redpoll_sys::names::check_name;
use redpoll_sys::text;
use redpoll_worker::guard::keys::{SIGNING_KEY, signing_key};

use super::log::{self, note};
use super::{Result, output};
use crate::Worker;

#[derive(clap::Args)]
pub(super) struct IdentityArguments {
    /// The worker's --name [default: the machine's name]
    #[arg(long)]
    name: Option<String>,
    /// The worker's --dir, or OUT/site for a site's run [default: .redpoll/NAME]
    #[arg(long)]
    dir: Option<PathBuf>,
}

pub(super) fn run(arguments: IdentityArguments) -> Result {
    log::keep_stdout_for_the_result();
    let worker = Worker::new(arguments.name.unwrap_or_else(redpoll_sys::process::host_name));
    check_name("a worker's name", &worker.name)?;
    let dir = arguments.dir.unwrap_or(worker.dir);
    let (is_new, key) = (!dir.join(SIGNING_KEY).exists(), signing_key(&dir)?);
    if is_new {
        note!("a new key is in {}", text::path(&dir.join(SIGNING_KEY)));
    }
    output::print(Peers::line(&worker.name, &key.public()));
    Ok(())
}
