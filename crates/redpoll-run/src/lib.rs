//! Rounds of federated training.
//!
//! A [`Run`] runs each `round` as a function over a [`Server`], and commits it to its `folder`. The
//! server calls clients through a runner, as its `policy` says. A [`Site`] uses the same server.

mod active;
mod aside;
mod asynchronous;
mod check;
mod code;
mod config;
mod conflicts;
mod error;
mod evidence;
mod folder;
mod init;
pub mod partition;
mod phase;
mod plan;
mod policy;
mod privacy;
mod report;
mod resume;
mod round;
mod run;
mod saves;
mod server;
mod settings;
mod shares;
mod shown_settings;
mod simulated_time;
mod site;
mod tensorboard;
pub mod watch;

pub use aside::CrossEvaluation;
pub use asynchronous::Asynchronous;
pub use check::ClientCheck;
pub use error::{Error, Result, RoundFailed};
pub use folder::backup::{Backup, back_up};
pub use phase::{Phase, Progress};
pub use report::Round;
pub use run::{Rounds, Run, RunOptions};
pub use server::{AppRound, Replies, Server, ServerCall};
pub use settings::{Deliver, Roster, Settings};
pub use site::Site;
