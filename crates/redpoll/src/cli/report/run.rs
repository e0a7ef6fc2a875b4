//! The privacy of a run, from its folder.

use std::path::Path;

use redpoll_privacy::accounting::DEFAULT_DELTA;
use redpoll_run::watch::{SpentPrivacy, is_a_run};

use super::facts::{BudgetReport, PrivacyReport};
use crate::Unit;
use crate::cli::Result;

/// The privacy report of the run in `out`, if there is a run.
pub(super) fn report(out: &Path) -> Result<Option<PrivacyReport>> {
    let Some(spent) = is_a_run(out).then(|| SpentPrivacy::of(out)).transpose()?.flatten() else {
        return Ok(None);
    };
    let (terms, mut report) = (&spent.terms, PrivacyReport::default());
    report.secure = terms.secure.map(|secure| secure.to_string());
    report.set_peers(&spent.peers);
    if let Some(privacy) = &terms.privacy {
        let trusted = match terms.secure {
            _ if privacy.local => "nobody: each site adds all of the noise".into(),
            None => "the coordinator, which sees each update and adds the noise".into(),
            Some(secure) => format!(
                "all sites of a sum but {}: the noise of any {} makes up the whole",
                secure.colluders,
                terms.noise_shares()
            ),
        };
        report.budgets.push(BudgetReport {
            epsilon_allowed: privacy.epsilon,
            clip: privacy.clip.or(spent.clip),
            clip_is_auto: privacy.clip.is_none(),
            ..BudgetReport::new(
                Unit::Client,
                trusted,
                &[privacy.charge(spent.releases)],
                privacy.delta,
            )
        });
    }
    if let Some((charges, clip)) = &spent.records {
        let trusted = "each site's own app. This is the client that reports the most; a worker's own report has its ledger";
        report.budgets.push(BudgetReport {
            clip: Some(*clip),
            ..BudgetReport::new(Unit::Record, trusted, charges, DEFAULT_DELTA)
        });
    }
    let unnoised = match (&terms.privacy, terms.secure) {
        (Some(_), _) if terms.are_applied_at_sites() => None,
        (Some(_), _) => Some("to the coordinator alone: each update, with its samples and metrics"),
        (None, Some(_)) => {
            Some("the sums of updates, samples, metrics, scores and queries' values")
        }
        (None, None) => Some("each client's updates, samples, metrics, scores and queries' values"),
    };
    let but_for_records = if terms.privacy.is_none() {
        ", but for what a site's own report shows to have had noise"
    } else {
        ""
    };
    report.without_noise.extend(unnoised.map(|what| format!("{what}{but_for_records}")));
    Ok(Some(report.complete(terms.secure.is_some())))
}
