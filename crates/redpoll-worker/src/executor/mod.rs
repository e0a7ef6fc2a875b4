//! Runs a real worker's apps for run after run, whether its calls come from a fleet or a store.
//!
//! `state` has what the [`Executor`] keeps. `prepare` picks the app for a run and has it set up, `calls`
//! answers that run's calls, and `functions` those of a fleet's other users.

mod calls;
mod copies;
mod delivery;
mod final_model;
mod folder;
mod functions;
mod prepare;
mod served;
mod state;

pub use served::{ShippedApp, ShippedLoader, WorkerCode};
pub use state::Executor;
