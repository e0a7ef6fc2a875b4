//! All that happens on a client's machine, however its calls get there.
//!
//! A [`child::Supervisor`] keeps the process in which users' code runs. In that process, [`client`]
//! calls an [`App`]'s hooks and [`functions`] its functions. Outside it, a hook's answer passes through
//! the [`stages`]. On a real worker, an [`Executor`] does all this for run after run, and its [`guard`]
//! enforces the site's privacy terms. [`apps`] says which code an app is, and how a run ships it.

mod app;
pub mod apps;
pub mod audit;
pub mod capabilities;
pub mod child;
pub mod client;
mod error;
mod executor;
mod fault;
pub mod functions;
pub mod guard;
pub mod hardware;
pub mod last_model;
mod outcome;
mod policy;
mod run_info;
pub mod seeds;
pub mod sent_model;
mod serve_app;
pub mod served_runs;
mod service;
mod settings;
pub mod stages;

pub use app::{App, Context, Score};
pub use error::{Error, Result};
pub use executor::{Executor, ShippedApp, ShippedLoader, WorkerCode};
pub use fault::{CallError, Fault, SafeError};
pub use outcome::{Origin, Outcome};
pub use policy::WorkerPolicy;
pub use run_info::RunInfo;
pub use service::{CHECK, Description, END, Request, Seeding, Service, ServiceOptions};
pub use settings::Worker;
