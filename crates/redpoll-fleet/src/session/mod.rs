//! The user's side: a manager to ask for workers, and a worker to use.

mod exchange;
mod manager;
mod worker;

pub(crate) use exchange::Exchange;
pub(crate) use manager::user;
pub use manager::{LeaseRequest, ManagerSession};
pub use worker::{RemoteFunction, RemoteModule, WorkerSession};
