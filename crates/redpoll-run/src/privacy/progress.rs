//! What a checkpoint keeps of a run's privacy. A crash rolls it back with the round.

use std::collections::BTreeMap;
use std::sync::Arc;

use redpoll_privacy::accounting::{Charge, DEFAULT_DELTA, MAX_CHARGES, add_charge, epsilon_of};
use redpoll_privacy::noise::RecordUse;
use redpoll_privacy::terms::PrivacyTerms;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct PrivacyProgress {
    pub(crate) terms: PrivacyTerms,
    /// How many releases the ledger had. It never has fewer.
    pub(crate) releases: u64,
    /// The current clip of `clip=auto`.
    pub(crate) clip: Option<f64>,
    /// When the round began, in Unix seconds, since a private history has no times.
    pub(crate) began: Option<f64>,
    /// What each client has reported of its steps through `ctx.private`.
    pub(crate) records: Arc<BTreeMap<String, RecordCharges>>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct RecordCharges {
    /// How many calls of `train` have had such steps.
    pub(crate) calls: u64,
    pub(crate) charges: Vec<Charge>,
    /// The clip of the last steps.
    pub(crate) clip: f64,
}

impl PrivacyProgress {
    /// Whether the run has no terms, and no client has reported private steps.
    pub(crate) fn is_empty(&self) -> bool {
        !self.terms.any() && self.records.is_empty()
    }

    /// The place of the next call of `client` in the ledger that a simulation keeps for it.
    pub(crate) fn place_of(&self, client: &str) -> u64 {
        self.records.get(client).map_or(0, |it| it.calls)
    }

    /// Adds what `client` says that one call has used, or says why that can't be so.
    pub(crate) fn add_uses(&mut self, client: &str, uses: &[RecordUse]) -> Result<(), String> {
        let mut used = uses.iter().filter(|it| it.steps > 0).peekable();
        if used.peek().is_none() {
            return Ok(());
        }
        let mut own = self.records.get(client).cloned().unwrap_or_default();
        for used in used {
            used.charge().check().map_err(|why| why.to_string())?;
            add_charge(&mut own.charges, used.charge());
            own.clip = used.settings.clip;
            if own.charges.len() > MAX_CHARGES {
                return Err(format!("ctx.private takes at most {MAX_CHARGES} values of noise"));
            }
        }
        own.calls += 1;
        Arc::make_mut(&mut self.records).insert(client.into(), own);
        Ok(())
    }

    /// The client whose records have the highest ε at the default δ, and that ε.
    pub(crate) fn most_spent_on_records(&self) -> Option<(&RecordCharges, f64)> {
        let covers = |a: &RecordCharges, b: &RecordCharges| match (&a.charges[..], &b.charges[..]) {
            ([a], [b]) => a.noise <= b.noise && a.rate >= b.rate && a.count >= b.count,
            (a, b) => a == b,
        };
        // The ε is slow to compute, so it is skipped for a client whose charges are at most another's.
        let mut worst: Vec<&RecordCharges> = Vec::new();
        for own in self.records.values() {
            if !worst.iter().any(|other| covers(other, own)) {
                worst.retain(|other| !covers(own, other));
                worst.push(own);
            }
        }
        let spent = worst.into_iter().map(|it| (it, epsilon_of(&it.charges, DEFAULT_DELTA)));
        spent.max_by(|a, b| a.1.total_cmp(&b.1))
    }
}
