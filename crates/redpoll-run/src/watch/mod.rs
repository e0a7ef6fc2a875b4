//! Reads a run's folder from outside, while the run may be playing. Nothing here changes it.

mod evidence;
mod history;
mod privacy;
mod status;
mod stored;

use std::path::Path;

use crate::folder::{HISTORY, RESUME};

pub(crate) use evidence::known_code;
pub use evidence::{EvidenceLine, RunEvidence};
pub use history::{History, Record};
pub use privacy::SpentPrivacy;
pub(crate) use status::StatusFile;
pub use status::{Status, status};
pub use stored::StoredSettings;

/// Whether a run has used `folder`.
pub fn is_a_run(folder: &Path) -> bool {
    folder.join(HISTORY).is_file() || folder.join(RESUME).join("lock").is_file()
}
