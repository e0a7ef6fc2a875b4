//! Runs functions on the members of somebody else's cluster, such as Dask's.
//!
//! The cluster only carries bytes. On each member a [`Host`] keeps one child process, as a local
//! runner would, so that users' code shares nothing with the cluster's other work. Members share no
//! folder and may vanish, so a target's files travel with its call, and come back with the answer.
//! Both ends are the same release, so the messages carry no version.

mod host;
mod session;

use std::time::Duration;

pub use host::Host;
use redpoll_tensor::codec::Encoded;
use redpoll_tensor::{Data, Value};

use crate::runner::sealed::Sealed;
use crate::{Error, Fault, Job, Result, Runner, Session};

/// A batch of calls, or of their answers, ends at the one that takes it past this size.
const BATCH_BYTES: usize = 4 << 20;

/// A host's answer, or why it was lost.
pub type Delivery = Result<Data, String>;

/// A cluster that can be used for one job after another.
pub trait Cluster: Send + Sync {
    /// Readies a link on which each [`Host`] starts a program with `payload`.
    fn open(&self, payload: Value) -> Result<Box<dyn Link>, Fault>;
}

/// The way to a job's hosts, which end when it is dropped. A member has one message at a time.
pub trait Link: Send {
    /// The members that are there now.
    fn members(&mut self) -> Result<Vec<String>, Fault>;

    /// Sends `message` to [`Host::prepare`].
    fn prepare(&mut self, member: &str, message: &[u8]) -> Result<(), Fault>;

    /// Sets the value that all calls share from now on.
    fn share(&mut self, shared: &[u8]) -> Result<(), Fault>;

    /// Sends `message` to [`Host::perform`], and the shared value if the member `needs_shared`.
    fn perform(&mut self, member: &str, message: &[u8], needs_shared: bool) -> Result<(), Fault>;

    /// A member and what came of its message, if that is known within `wait`.
    fn receive(&mut self, wait: Duration) -> Result<Option<(String, Delivery)>, Fault>;

    /// Gives up on the member's message. If it `is_gone`, on its host too.
    fn recall(&mut self, member: &str, is_gone: bool) -> Result<(), Fault>;
}

/// Executes functions in one process on each member of a cluster.
pub struct ClusterRunner {
    /// Where.
    pub cluster: Box<dyn Cluster>,
    /// The threads of each process's math libraries.
    pub threads: usize,
    /// What is dealt out to the members.
    pub devices: Vec<String>,
}

impl Sealed for ClusterRunner {}

impl Runner for ClusterRunner {
    fn check(&self) -> Result<()> {
        crate::child::check_threads(self.threads)?;
        crate::child::refuse_while_loading()
    }

    fn start(&self, job: Job<'_>) -> Result<Box<dyn Session>> {
        let program = (job.program)().map_err(Error::Start)?;
        let link = self.cluster.open(program.payload).map_err(Error::Cluster)?;
        Ok(Box::new(session::Dispatcher::new(link, self, job)))
    }
}

fn to_bytes(value: &Value) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    Encoded::new(value)?.append_to(&mut bytes)?;
    Ok(bytes)
}
