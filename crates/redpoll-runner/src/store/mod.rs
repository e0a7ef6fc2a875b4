//! Calls workers through a store, with no server.
//!
//! The coordinator puts a call under its worker's name, and the worker puts the reply under the call's
//! id. A worker executes a call while it is there and its reply is not, so either side can be
//! restarted, and a late reply answers nothing.

mod finish;
mod messages;
mod session;
mod shared_values;
mod spaces;
mod worker;
mod worker_claims;
mod worker_link;

use std::ffi::OsStr;

use redpoll_store::Address;

pub use worker::serve_store;

use crate::sealed::Sealed;
use crate::{Job, Result, Runner, Session};

/// Executes functions on workers with which it shares only a directory or a Redis.
#[derive(Clone, Debug)]
pub struct StoreRunner {
    address: Address,
}

impl StoreRunner {
    /// The runner for `store`: a directory, a URL, or a file that holds a URL.
    pub fn new(store: impl AsRef<OsStr>) -> Result<Self> {
        Ok(Self { address: Address::parse(store)? })
    }
}

impl Sealed for StoreRunner {}

impl Runner for StoreRunner {
    fn delivers(&self) -> bool {
        true
    }

    fn start(&self, job: Job) -> Result<Box<dyn Session>> {
        Ok(Box::new(session::StoreSession::start(&self.address, job)?))
    }
}
