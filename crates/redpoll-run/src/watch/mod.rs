//! Reads a run's folder from outside, even while the run is in progress. Nothing here changes the
//! folder.

mod evidence;
mod history;
mod live;
mod overview;
mod privacy;
mod record;
mod stored;

use std::path::Path;

use crate::folder::status::StatusRecord;
use crate::folder::{HISTORY, RESUME};

pub(crate) use evidence::known_code;
pub use evidence::{EvidenceLine, RunEvidence};
pub use history::History;
pub(crate) use live::LiveStatusFile;
pub use overview::{RunOverview, RunWatcher};
pub use privacy::SpentPrivacy;
pub use record::Record;
pub use stored::StoredSettings;

/// Whether a run has used `folder`.
pub fn is_a_run(folder: &Path) -> bool {
    folder.join(HISTORY).is_file()
        || folder.join(RESUME).join("lock").is_file()
        || StatusRecord::of(folder).is_some()
}
