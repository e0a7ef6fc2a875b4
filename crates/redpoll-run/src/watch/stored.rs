//! The settings with which a folder's last round was run.

use std::path::Path;

use redpoll_privacy::terms::PrivacyTerms;
use redpoll_tensor::{Dict, Value};

use crate::Roster;
use crate::folder::RunFolder;

/// Those of a run's settings that an app can bring along, or that a query of its clients must share.
#[doc(hidden)]
pub struct StoredSettings {
    /// The strategy's text, with every option.
    pub strategy: String,
    pub fraction: f64,
    pub evaluate_fraction: f64,
    pub seed: u64,
    pub clients: Roster,
    pub buffers: Vec<String>,
    /// The config that the run was given.
    pub config: Dict,
    pub terms: PrivacyTerms,
    pub include: Vec<String>,
}

impl StoredSettings {
    /// `None` unless `out` has a checkpoint that opens. Resuming says why one does not.
    pub fn of(out: &Path) -> Option<Self> {
        let saved = RunFolder::unlocked(out).checkpoint().ok()??;
        let share = |name: &str| saved.settings.get(name)?.as_f64();
        let (fraction, evaluate_fraction) = (share("fraction")?, share("evaluate_fraction")?);
        let clients = Roster::from_record(saved.settings.get("clients")?)?;
        let terms = saved.terms();
        let mut settings = Value::Dict(saved.settings);
        let (buffers, include) =
            (settings.take("buffers").ok()?, settings.take("include").unwrap_or_default());
        let (strategy, seed, config) = (saved.strategy, saved.seed, saved.given);
        Some(Self {
            strategy,
            fraction,
            evaluate_fraction,
            seed,
            clients,
            buffers,
            config,
            terms,
            include,
        })
    }
}
