//! Reads a run's folder from outside, while the run may be playing. Nothing here changes it.

mod beacon;
mod history;
mod stored;

use std::path::Path;

pub(crate) use beacon::Beacon;
pub use beacon::{Status, status};
pub use history::{History, Record};
pub use stored::StoredSettings;

use crate::folder::{HISTORY, RESUME};

/// Whether a run has used `folder`.
pub fn is_a_run(folder: &Path) -> bool {
    folder.join(HISTORY).is_file() || folder.join(RESUME).join("lock").is_file()
}
