//! The flags with which a site's owner says which code it runs, and on what terms.

use std::path::{Path, PathBuf};

use redpoll_privacy::masking::{Peers, PublicKey};
use redpoll_worker::child::{Code, Program};
use redpoll_worker::guard::keys::read_peers;
use redpoll_worker::{ShippedApp, ShippedLoader};

use super::{CommandHost, Result};
use crate::{PrivacyBudget, RequireSecure, Value, Worker};

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct SiteTermsFlags {
    /// Keep the apps that runs ship in this folder, and run those that `redpoll apps approve` has approved
    #[arg(long, value_name = "DIR")]
    apps: Option<PathBuf>,
    /// Also run the apps that this `redpoll identity` has signed: give its key, its line, or a file of
    /// such lines
    #[arg(long, value_name = "KEY", requires = "apps")]
    approve_from: Vec<String>,
    /// Refuse a run whose config has any other key; '' allows none
    #[arg(long, value_name = "KEY,...", value_delimiter = ',')]
    allow_config: Option<Vec<String>>,
    /// Answer only these queries; '' allows none
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    allow_queries: Option<Vec<String>>,
    /// Send no update, score or pooled metric that rests on fewer samples
    #[arg(long, value_name = "N")]
    min_samples: Option<u64>,
    /// Train at most this many times for one run, restarts and repeated rounds included
    #[arg(long, value_name = "N")]
    max_rounds: Option<u64>,
    /// A file with the line that `redpoll identity` prints at each site [default: pin keys as they are
    /// first seen]
    #[arg(long, value_name = "FILE")]
    peers: Option<PathBuf>,
    /// Refuse unmasked calls, and secure aggregation that is weaker than this: min=N|all, colluders=1,
    /// group=64, precision=28
    #[arg(long, value_name = "KEY=VALUE,...", num_args = 0..=1, default_missing_value = "")]
    require_secure: Option<RequireSecure>,
    /// The privacy budget for all runs together: epsilon=E, delta=1e-5, unit=client, name=default. For
    /// ctx.private, give unit=record
    #[arg(long, value_name = "KEY=VALUE,...")]
    budget: Option<PrivacyBudget>,
    /// Answer evaluate and queries, which get no noise, in spite of --budget
    #[arg(long)]
    allow_unnoised: bool,
}

/// The keys that a value of `--approve-from` stands for.
fn signers_of(given: &str) -> Result<Vec<PublicKey>> {
    let line = if given.trim().contains(char::is_whitespace) {
        given.into()
    } else {
        format!("signer {given}")
    };
    let peers = match Path::new(given).is_file() {
        true => read_peers(given.as_ref())?,
        false => Peers::parse(&line).unwrap_or_default(),
    };
    match peers.count() {
        0 => Err("--approve-from takes a key as `redpoll identity` prints it, which is ed25519: and 64 digits, or a file that has such lines".into()),
        _ => Ok(peers.iter().map(|(_, key)| key.clone()).collect()),
    }
}

/// How `worker` runs shipped apps, if it takes any.
pub(super) fn shipped_loader(
    worker: &Worker,
    host: &dyn CommandHost,
) -> Result<Option<ShippedLoader>> {
    if worker.apps.is_none() {
        return Ok(None);
    }
    // The command is the same for every Python file.
    let Program { command, .. } = host.program(Some("".as_ref()))?;
    Ok(Some(Box::new(move |app: ShippedApp| {
        let path = Value::Bytes(app.path.into_os_string().into_encoded_bytes().into());
        Code::Program(Program {
            command: command.clone(),
            payload: Value::dict([("shipped", path)]),
        })
    })))
}

impl SiteTermsFlags {
    pub(super) fn has_privacy_terms(&self) -> bool {
        self.peers.is_some()
            || self.require_secure.is_some()
            || self.budget.is_some()
            || self.allow_unnoised
    }

    /// The first given flag that `has_privacy_terms` does not cover.
    pub(super) fn other_given(&self) -> Option<&'static str> {
        let flags = [
            ("--apps", self.apps.is_some()),
            ("--allow-config", self.allow_config.is_some()),
            ("--allow-queries", self.allow_queries.is_some()),
            ("--min-samples", self.min_samples.is_some()),
            ("--max-rounds", self.max_rounds.is_some()),
        ];
        flags.into_iter().find_map(|(flag, is_given)| is_given.then_some(flag))
    }

    pub(super) fn apply(self, worker: &mut Worker) -> Result {
        let names = |list: Vec<String>| {
            list.iter().map(|name| name.trim().to_owned()).filter(|name| !name.is_empty()).collect()
        };
        (worker.allow_config, worker.allow_queries) =
            (self.allow_config.map(names), self.allow_queries.map(names));
        (worker.min_samples, worker.max_rounds) = (self.min_samples, self.max_rounds);
        (worker.peers, worker.require_secure) = (self.peers, self.require_secure);
        (worker.budget, worker.allow_unnoised) = (self.budget, self.allow_unnoised);
        worker.apps = self.apps;
        for given in &self.approve_from {
            worker.approve_from.extend(signers_of(given)?);
        }
        Ok(())
    }
}
