//! Lines that tell the user what a long call is doing, or waiting for.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

/// How long a wait must last before the user is told of it.
pub const QUIET: Duration = Duration::from_millis(500);

/// Shows the user a line of text.
pub type Notify = Arc<dyn Fn(&str) + Send + Sync>;

/// Where notices go by default.
pub fn to_standard_error() -> Notify {
    Arc::new(|line| drop(writeln!(std::io::stderr(), "{line}")))
}

/// Shows notices, but none twice in a row.
pub struct Notices {
    notify: Notify,
    last: String,
}

impl Notices {
    /// Notices that go to `notify`.
    pub fn new(notify: Notify) -> Self {
        Self { notify, last: String::new() }
    }

    /// Shows `notice`, unless it is the same as the last one.
    pub fn say(&mut self, notice: String) {
        if notice != self.last {
            (self.notify)(&notice);
            self.last = notice;
        }
    }

    /// Lets the last notice be shown again.
    pub fn forget(&mut self) {
        self.last.clear();
    }
}
