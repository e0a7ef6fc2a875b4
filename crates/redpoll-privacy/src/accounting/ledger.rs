//! What a worker has spent over all runs, and whether its budget allows more.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::charges::{Charge, DEFAULT_DELTA, MAX_CHARGES, add_charge, epsilon_of};
use crate::bytes::Digest;
use crate::error::{Error, Result, invalid};
use crate::terms::{PrivacyBudget, Unit};

/// What a release costs in one unit.
#[derive(Clone, Debug)]
pub struct Spending {
    #[allow(missing_docs)]
    pub unit: Unit,
    #[allow(missing_docs)]
    pub charge: Charge,
    /// The norm to which it was clipped.
    pub clip: f64,
    /// Whether part of the noise comes from other sites.
    pub trusts_peers: bool,
}

/// What has been spent of one budget.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Account {
    pub name: String,
    pub unit: Unit,
    /// What its owner allowed when the budget was last given.
    pub epsilon: Option<f64>,
    pub delta: f64,
    pub charges: Vec<Charge>,
    /// The clip of the last release.
    pub clip: Option<f64>,
    /// Whether any release has relied on other sites' noise.
    pub trusts_peers: bool,
}

/// A worker's ledger.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct WorkerLedger {
    /// The fingerprint of the worker's privacy key.
    pub key: Digest,
    /// How many releases there have been, which is the place of the next.
    pub releases: u64,
    /// One for each name and unit.
    pub accounts: Vec<Account>,
    /// What has left the site without its own noise, such as `evaluate`.
    pub unnoised: BTreeSet<String>,
}

impl WorkerLedger {
    /// The account of `budget`, if that is for this `unit`, and otherwise the default one.
    fn account(&mut self, unit: Unit, budget: Option<&PrivacyBudget>) -> &mut Account {
        let name =
            budget.filter(|it| it.unit == unit).map_or(PrivacyBudget::DEFAULT_NAME, |it| &it.name);
        let found = self.accounts.iter().position(|it| it.unit == unit && it.name == name);
        let index = found.unwrap_or_else(|| {
            let (epsilon, charges, clip, trusts_peers) = Default::default();
            let (name, delta) = (name.into(), DEFAULT_DELTA);
            self.accounts.push(Account { name, unit, epsilon, delta, charges, clip, trusts_peers });
            self.accounts.len() - 1
        });
        &mut self.accounts[index]
    }

    /// Records what the owner allows. What has been spent under that name stays.
    pub fn set_budget(&mut self, budget: &PrivacyBudget) {
        let account = self.account(budget.unit, Some(budget));
        (account.epsilon, account.delta) = (Some(budget.epsilon), budget.delta);
    }

    /// The ledger after one more release, which costs all of `spendings`. Fails if `budget` forbids it.
    pub fn after(&self, spendings: &[Spending], budget: Option<&PrivacyBudget>) -> Result<Self> {
        let mut next = Self { releases: self.releases + 1, ..self.clone() };
        for Spending { unit, charge, clip, trusts_peers } in spendings {
            charge.check()?;
            let account = next.account(*unit, budget);
            add_charge(&mut account.charges, *charge);
            (account.clip, account.trusts_peers) =
                (Some(*clip), account.trusts_peers || *trusts_peers);
            if account.charges.len() > MAX_CHARGES {
                return invalid(format!("a budget takes at most {MAX_CHARGES} values of noise"));
            }
        }
        if let Some(budget) =
            budget.filter(|budget| spendings.iter().any(|it| it.unit == budget.unit))
        {
            check_within(&next.account(budget.unit, Some(budget)).charges, budget)?;
        }
        Ok(next)
    }
}

fn check_within(charges: &[Charge], budget: &PrivacyBudget) -> Result<()> {
    // With sampling, ε is a valid reason to stop only if noise and rate don't depend on earlier results.
    if let [first, .., last] = charges
        && charges.iter().any(|it| it.rate < 1.0)
    {
        return invalid(format!(
            "the budget {budget} is fixed to noise {} and the sampling rate {}, and this release has {} and {}: other values need a budget with a new name",
            first.noise, first.rate, last.noise, last.rate
        ));
    }
    match epsilon_of(charges, budget.delta) {
        spent if spent > budget.epsilon => Err(Error::BudgetSpent(format!(
            "this release would take epsilon to {spent:.4}, and the worker's budget is {budget}. Only its owner can add another, with a new name"
        ))),
        _ => Ok(()),
    }
}
