//! Where the dashboard gets what it shows.

use std::path::PathBuf;

use redpoll_fleet::{Result, Summary};

/// What there is to show.
#[derive(Default)]
pub struct Sources {
    /// A run's folder, or one that holds runs.
    pub runs: Option<PathBuf>,
    /// Asks a manager for its summary.
    pub fleet: Option<Box<dyn Fn() -> Result<Summary> + Send + Sync>>,
}
