//! The settings with which a folder's last round was played.

use std::path::Path;

use crate::folder::{Checkpoint, RESUME};

/// Those of a run's settings that an app can bring along.
#[doc(hidden)]
pub struct StoredSettings {
    /// The strategy's text, with every option.
    pub strategy: String,
    pub fraction: f64,
    pub evaluate_fraction: f64,
}

impl StoredSettings {
    /// `None` unless `out` has a checkpoint that opens. Resuming says why one does not.
    pub fn of(out: &Path) -> Option<Self> {
        let saved = Checkpoint::open(&out.join(RESUME).join("checkpoint")).ok()?;
        let share = |name: &str| saved.settings.get(name)?.as_f64();
        let (fraction, evaluate_fraction) = (share("fraction")?, share("evaluate_fraction")?);
        Some(Self { strategy: saved.strategy, fraction, evaluate_fraction })
    }
}
