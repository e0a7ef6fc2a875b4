//! Rounds of federated training.
//!
//! A [`Run`] plays each `round` as a function over a `Server`, and commits it to its `folder`. The server
//! calls clients through a runner, as its `policy` says. A [`Site`] uses the same server.

mod config;
mod error;
mod folder;
pub mod partition;
mod phase;
mod plan;
mod policy;
mod report;
mod resume;
mod round;
mod run;
mod saves;
mod server;
mod settings;
mod shares;
mod site;
pub mod watch;

pub use error::{Error, Result, RoundFailed};
pub use folder::backup::{Backup, back_up};
pub use phase::{Phase, Progress};
pub use report::Round;
pub use run::{Rounds, Run};
pub use settings::{Roster, Settings};
pub use site::Site;
