//! The privacy of a worker, from its folder.

use std::path::Path;

use redpoll_privacy::masking::Peers;
use redpoll_worker::guard::keys::{PRIVACY_KEY, SIGNING_KEY, pinned_peers};
use redpoll_worker::guard::ledger_file::StoredLedger;

use super::facts::{BudgetReport, PrivacyReport};
use crate::cli::Result;

pub(super) fn is_a_worker(dir: &Path) -> bool {
    ["redpoll.lock", SIGNING_KEY, PRIVACY_KEY].iter().any(|name| dir.join(name).is_file())
}

pub(super) fn report(dir: &Path) -> Result<PrivacyReport> {
    let mut report = PrivacyReport::default();
    let Some(StoredLedger { spent, policy }) = StoredLedger::read(dir)? else {
        report.without_noise.push("all that it has sent: it has no ledger".into());
        return Ok(report.complete(false));
    };
    let peers = policy.peers.as_deref().map(Peers::parse).transpose()?;
    report.peers_are_verified = Some(peers.is_some());
    report.set_peers(&peers.map_or_else(|| pinned_peers(dir), Ok)?);
    (report.secure, report.allow_unnoised) = (policy.require_secure, policy.allow_unnoised);
    for account in spent.accounts {
        let trusted = match account.trusts_peers {
            true => "its own app, and the other sites of each sum for their share of the noise",
            false => "its own app alone",
        };
        let own = BudgetReport::new(account.unit, trusted, &account.charges, account.delta);
        report.budgets.push(BudgetReport {
            name: Some(account.name),
            epsilon_allowed: account.epsilon,
            clip: account.clip,
            ..own
        });
    }
    report.without_noise.extend(spent.unnoised);
    let is_masked = !report.peers.is_empty();
    Ok(report.complete(is_masked))
}
