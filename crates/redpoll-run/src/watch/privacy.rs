//! What a run's folder says of its privacy, for a report.

use std::path::Path;

use redpoll_privacy::accounting::Charge;
use redpoll_privacy::masking::Peers;
use redpoll_privacy::terms::PrivacyTerms;

use crate::Result;
use crate::folder::{RESUME, RunFolder};
use crate::privacy::RunLedger;

/// A run's terms, and what it has spent under them.
pub struct SpentPrivacy {
    #[allow(missing_docs)]
    pub terms: PrivacyTerms,
    /// How many noised results there have been, those of rounds that were never committed included.
    pub releases: u64,
    /// The current clip of `clip=auto`.
    pub clip: Option<f64>,
    /// The charges and the clip of the client that reports the most spent through `ctx.private`.
    pub records: Option<(Vec<Charge>, f64)>,
    /// The keys that have signed tickets.
    pub peers: Peers,
}

impl SpentPrivacy {
    /// What the run in `out` has spent, if there is a run. Fails if its ledger is lost or damaged.
    pub fn of(out: &Path) -> Result<Option<Self>> {
        let Some(checkpoint) = RunFolder::unlocked(out).checkpoint()? else { return Ok(None) };
        let RunLedger { releases, peers, .. } =
            RunLedger::of(&out.join(RESUME), checkpoint.privacy.as_ref())?;
        let progress = checkpoint.privacy.unwrap_or_default();
        let most = progress.most_spent_on_records();
        let records = most.map(|(it, _)| (it.charges.clone(), it.clip));
        Ok(Some(Self {
            terms: progress.terms.clone(),
            releases,
            clip: progress.clip,
            records,
            peers,
        }))
    }
}
