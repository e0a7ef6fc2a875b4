//! What a site's owner demands, and whether a run's terms and its calls meet that.

use super::budget::{PrivacyBudget, Unit};
use super::run::PrivacyTerms;
use super::secure::{MinSites, RequireSecure, SecureTerms};
use crate::error::{Result, invalid};
use crate::masking::{Floor, Peers, SiteRule};

/// What a call asks of a site.
#[derive(Clone, Copy, Debug)]
pub struct CallKind {
    /// Whether it is of `train`, and not of `evaluate` or a query.
    pub trains: bool,
    /// Whether the site is to apply the run's terms to its reply.
    pub is_protected: bool,
}

/// A worker's `--peers`, `--require-secure`, `--budget` and `--allow-unnoised`.
#[derive(Clone, Default)]
#[allow(missing_docs)]
pub struct SitePolicy {
    /// With the site itself.
    pub peers: Option<Peers>,
    pub require_secure: Option<RequireSecure>,
    pub budget: Option<PrivacyBudget>,
    pub allow_unnoised: bool,
}

impl SitePolicy {
    /// Fails if the demands are out of range, or don't go together.
    pub fn check(&self) -> Result<()> {
        self.budget.iter().try_for_each(PrivacyBudget::check)?;
        if self.allow_unnoised && self.budget.is_none() {
            return invalid("--allow-unnoised is an exception to --budget, which is not given");
        }
        let Some(floor) = self.least_terms() else { return Ok(()) };
        let Some(peers) = &self.peers else {
            return invalid(
                "--require-secure needs --peers: without the sites' keys, a coordinator could invent them",
            );
        };
        floor.check("require-secure")?;
        if floor.min > peers.count() {
            return invalid(format!(
                "--require-secure needs {} sites in a sum, but --peers has {} with this one",
                floor.min,
                peers.count()
            ));
        }
        Ok(())
    }

    /// The weakest terms that `--require-secure` allows.
    pub fn least_terms(&self) -> Option<SecureTerms> {
        Some(self.require_secure.as_ref()?.floor(self.peers.as_ref().map_or(0, Peers::count)))
    }

    /// Those terms as `--require-secure` takes them.
    pub fn demanded_terms(&self) -> Option<String> {
        let terms = self.least_terms()?;
        let shown = terms.to_string();
        Some(match self.floor().all {
            true => shown.replacen(&format!("min={}", terms.min), "min=all", 1),
            false => shown,
        })
    }

    /// What the site's tickets say that it enforces.
    pub fn floor(&self) -> Floor {
        Floor {
            min: self.least_terms().map_or(0, |terms| terms.min),
            all: self.require_secure.as_ref().is_some_and(|it| it.0.min == Some(MinSites::All)),
            peers: self.peers.as_ref().map(Peers::digest).unwrap_or_default(),
        }
    }

    /// Whether its budget protects this `unit`.
    pub fn protects(&self, unit: Unit) -> bool {
        self.budget.as_ref().is_some_and(|budget| budget.unit == unit)
    }

    /// Fails unless the site may serve a run with these `terms`.
    pub fn admit_run(&self, terms: &PrivacyTerms) -> Result<()> {
        terms.check()?;
        if let Some(floor) = self.least_terms() {
            let is_enough = terms.secure.is_some_and(|it| it.meets(&floor));
            SiteRule::StrongEnoughTerms.enforce(is_enough, || {
                let why = if self.floor().all { ", as min=all and its --peers give" } else { "" };
                format!("it demands secure {floor}{why}, and the run has {terms}")
            })?;
        }
        let Some(budget) = &self.budget else { return Ok(()) };
        let run = match (&terms.privacy, terms.secure) {
            (Some(_), _) if !terms.are_applied_at_sites() => {
                "leaves the noise to the coordinator: add secure, or local=true"
            }
            _ if budget.unit == Unit::Record => return Ok(()),
            (None, _) => {
                "adds no noise: give it privacy with secure, or with local=true. For ctx.private, the budget needs unit=record"
            }
            (Some(privacy), _) if privacy.local => return Ok(()),
            _ if self.peers.is_none() => {
                "relies on other sites' noise, which a worker trusts only with --peers"
            }
            (_, Some(secure)) if secure.colluders == 0 && self.require_secure.is_none() => {
                "relies on every other site's noise, which takes --require-secure colluders=0"
            }
            _ => return Ok(()),
        };
        invalid(format!("it has the budget {budget}, and the run {run}"))
    }

    /// Fails unless the site may answer a `call` of a run with these `terms`.
    pub fn admit_call(&self, terms: &PrivacyTerms, call: CallKind) -> Result<()> {
        self.admit_run(terms)?;
        if call.is_protected && !terms.are_applied_at_sites() {
            return invalid(format!(
                "the call asks for terms to be applied, and its run has {terms}"
            ));
        }
        let is_masked = call.is_protected && terms.secure.is_some();
        SiteRule::OnlyMaskedCalls.enforce(is_masked || self.require_secure.is_none(), || {
            "it has --require-secure, and the call is not masked".into()
        })?;
        match &self.budget {
            Some(budget) if !call.trains && !self.allow_unnoised => invalid(format!(
                "it has the budget {budget}, and evaluate and queries get no noise: they need --allow-unnoised"
            )),
            Some(budget) if call.trains && budget.unit == Unit::Client && !call.is_protected => {
                invalid(format!("it has the budget {budget}, and the call asks for no noise"))
            }
            _ => Ok(()),
        }
    }
}
