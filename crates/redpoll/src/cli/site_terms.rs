//! The flags with which a site's owner sets its privacy terms.

use std::path::PathBuf;

use crate::{PrivacyBudget, RequireSecure, Worker};

#[derive(clap::Args)]
#[group(skip)]
pub(super) struct SiteTermsFlags {
    /// The line that `redpoll identity` prints at each site [default: pin keys as they are first seen]
    #[arg(long, value_name = "FILE")]
    peers: Option<PathBuf>,
    /// Refuse every unmasked call, and weaker terms than min=N|all, colluders=1, group=64, precision=28
    #[arg(long, value_name = "KEY=VALUE,...", num_args = 0..=1, default_missing_value = "")]
    require_secure: Option<RequireSecure>,
    /// Spend at most this over all runs: epsilon=E, delta=1e-5, unit=client, name=default.
    /// For ctx.private, give unit=record
    #[arg(long, value_name = "KEY=VALUE,...")]
    budget: Option<PrivacyBudget>,
    /// Answer evaluate and queries, which get no noise, in spite of --budget
    #[arg(long)]
    allow_unnoised: bool,
}

impl SiteTermsFlags {
    pub(super) fn are_given(&self) -> bool {
        self.peers.is_some()
            || self.require_secure.is_some()
            || self.budget.is_some()
            || self.allow_unnoised
    }

    pub(super) fn apply(self, worker: &mut Worker) {
        (worker.peers, worker.require_secure) = (self.peers, self.require_secure);
        (worker.budget, worker.allow_unnoised) = (self.budget, self.allow_unnoised);
    }
}
