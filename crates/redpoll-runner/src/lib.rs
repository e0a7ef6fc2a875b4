//! Carries a run's calls to its clients: on this machine, through a store, or on Dask's cluster.
//!
//! A [`Runner`] starts a [`Session`], which only carries calls. What is done about quorums, crashes and
//! deadlines is the run's to decide, and what answers a call is in `redpoll-worker`.

pub mod cluster;
mod error;
mod head_start;
mod local;
mod runner;
mod session;
mod simulation;
mod store;

pub use error::{Error, Result};
pub use head_start::{HeadStart, Readiness};
pub use local::{LocalFunctions, LocalRunner};
pub use runner::{Job, Runner, sealed};
pub use session::{Call, LONGEST_POLL, Presence, Reply, Session, missed_the_end};
pub use store::{StoreRunner, serve_store};
