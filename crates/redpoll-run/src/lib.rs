//! Rounds of federated training.
//!
//! A [`Run`] picks clients and calls them through a runner; the aggregator checks and combines their
//! updates; the run commits. Each phase of that has a file under `round`.

mod app;
mod client;
mod config;
mod error;
mod folder;
pub mod partition;
mod plan;
mod resume;
mod round;
mod run;
mod saves;
mod seeds;
mod settings;
mod site;
pub mod watch;

pub use app::{App, Context, Score};
pub use client::service;
pub use config::{to_json, to_json_with};
pub use error::{Error, Result, RoundFailed};
pub use folder::backup::{Backup, back_up};
pub use round::{Phase, Progress, Round};
pub use run::{Rounds, Run};
pub use seeds::init_seed;
pub use settings::{Roster, Settings};
pub use site::Site;
