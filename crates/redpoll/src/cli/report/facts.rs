//! What a report says of privacy. `--json` prints these types as they are.

use std::collections::BTreeMap;

use redpoll_privacy::accounting::{Charge, epsilon_of};
use redpoll_privacy::masking::Peers;
use serde::Serialize;

use crate::Unit;

#[derive(Default, Serialize)]
pub(super) struct PrivacyReport {
    /// A run's terms, or the weakest that a worker allows.
    pub(super) secure: Option<String>,
    /// Whether the keys in `peers` were exchanged without the coordinator. A run can't know.
    pub(super) peers_are_verified: Option<bool>,
    /// Each site's key.
    pub(super) peers: BTreeMap<String, String>,
    pub(super) budgets: Vec<BudgetReport>,
    /// For each unit that has several budgets, their sum.
    pub(super) totals: Vec<BudgetTotal>,
    pub(super) allow_unnoised: bool,
    pub(super) without_noise: Vec<String>,
    pub(super) not_covered: Vec<&'static str>,
}

#[derive(Serialize)]
pub(super) struct BudgetReport {
    /// The budget's name, if it is a worker's.
    pub(super) name: Option<String>,
    pub(super) unit: Unit,
    pub(super) trusted: String,
    pub(super) epsilon_allowed: Option<f64>,
    pub(super) epsilon_spent: f64,
    pub(super) delta: f64,
    /// The clip of the last release.
    pub(super) clip: Option<f64>,
    pub(super) clip_is_auto: bool,
    pub(super) releases: Vec<Charge>,
    /// Python that prints `epsilon_spent` again.
    pub(super) dp_accounting: String,
}

#[derive(Serialize)]
pub(super) struct BudgetTotal {
    pub(super) unit: Unit,
    pub(super) epsilon_spent: f64,
    pub(super) delta: f64,
}

impl BudgetReport {
    pub(super) fn new(
        unit: Unit,
        trusted: impl Into<String>,
        releases: &[Charge],
        delta: f64,
    ) -> Self {
        let releases: Vec<_> = releases.iter().filter(|it| it.count > 0).copied().collect();
        let compose = |Charge { noise, rate, count }: &Charge| {
            let event = format!("dp.GaussianDpEvent({noise:?})");
            let event = if *rate < 1.0 {
                format!("dp.PoissonSampledDpEvent({rate:?}, {event})")
            } else {
                event
            };
            format!("accountant.compose({event}, {count})\n")
        };
        let composed: String = releases.iter().map(compose).collect();
        Self {
            name: None,
            unit,
            trusted: trusted.into(),
            epsilon_allowed: None,
            epsilon_spent: epsilon_of(&releases, delta),
            delta,
            clip: None,
            clip_is_auto: false,
            releases,
            dp_accounting: format!(
                "import dp_accounting as dp\naccountant = dp.pld.PLDAccountant()\n{composed}print(accountant.get_epsilon({delta:e}))\n"
            ),
        }
    }
}

impl PrivacyReport {
    pub(super) fn set_peers(&mut self, peers: &Peers) {
        self.peers =
            peers.iter().map(|(name, key)| (name.into(), Peers::fingerprint(key))).collect();
    }

    /// Adds what follows from the budgets, and from whether any reply `is_masked`.
    pub(super) fn complete(mut self, is_masked: bool) -> Self {
        for unit in [Unit::Client, Unit::Record] {
            let used =
                || self.budgets.iter().filter(|it| it.unit == unit && !it.releases.is_empty());
            if used().count() > 1 {
                let (epsilon_spent, delta) = (
                    used().map(|it| it.epsilon_spent).sum(),
                    used().map(|it| it.delta).sum::<f64>(),
                );
                // Without the float's stray last digit.
                let delta = format!("{delta:.12e}").parse().unwrap_or(delta);
                self.totals.push(BudgetTotal { unit, epsilon_spent, delta });
            }
        }
        let has = |unit| self.budgets.iter().any(|it| it.unit == unit);
        let limits = [
            (
                self.budgets.is_empty(),
                "What the model and the sums reveal, wherever no noise was added",
            ),
            (is_masked, "Flaws in the masking protocol, which has had no outside review"),
            (
                is_masked && self.peers_are_verified != Some(true),
                "A coordinator that invents peers, at each worker without --peers",
            ),
            (
                is_masked,
                "A coordinator that compares two sums, or crafts a model for one site. min=all stops the first, unless the app keeps results in ctx.cache; only noise bounds both",
            ),
            (
                has(Unit::Client),
                "Epsilon is for a client's update against a zero update. Against any other update it is higher",
            ),
            (
                has(Unit::Record),
                "An app that uses its records other than through ctx.private, or a person with several records",
            ),
            (
                !self.budgets.is_empty() && self.peers_are_verified.is_none(),
                "What other runs on the same data release, such as other forks of a run, or its rounds after a fork. A worker's --budget counts them all",
            ),
            (true, "Poisoning, wrong results and refusal to serve"),
            (
                true,
                "Sites' names, timing, and the keys and shapes in replies; and failures, unless whole clients are protected",
            ),
            (
                self.peers_are_verified.is_some(),
                "What the worker sent before it first had a privacy flag, or served a run with privacy",
            ),
            (true, "A dishonest app, and folders or logs that are stolen or rolled back"),
        ];
        self.not_covered =
            limits.into_iter().filter_map(|(applies, what)| applies.then_some(what)).collect();
        self
    }
}
