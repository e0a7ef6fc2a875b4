//! Calls a named function on a named target, wherever that is.
//!
//! A [`Runner`] only carries calls. What is done about crashes and deadlines stands once, in
//! [`gather`]; what answers a call is a [`Service`], which usually lives in a [`child`] process.

pub mod child;
pub mod cluster;
pub mod functions;
mod gather;
pub mod hardware;
mod local;
pub mod roll;
mod runner;
mod service;
mod start_times;
mod store;
mod worker;

pub use gather::gather;
pub use local::{LocalFunctions, LocalRunner};
pub use runner::{
    Call, Error, Files, Job, Outcome, Reply, Result, Runner, Session, Shared, sealed,
};
pub use service::{END, Fault, Place, Request, Seeding, Service};
pub use store::StoreRunner;
pub use worker::{Engagement, Executor, Worker, mismatch};
