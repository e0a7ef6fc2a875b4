//! Runs clients on the members of somebody else's cluster, such as Dask's.
//!
//! The cluster only carries bytes. On each member a [`Host`] keeps one child process, as a local
//! runner would, so that users' code shares nothing with the cluster's other work. Members share no
//! folder and may vanish, so a client's state travels with its call, and comes back with the answer.

mod host;
mod link;
mod live_hosts;
mod messages;
mod session;
mod task_link;
mod transfers;

pub use host::Host;
pub use link::{Cluster, ClusterLink, Delivery};
pub use live_hosts::{HostKey, LiveHosts};
use redpoll_worker::child::{check_threads, refuse_while_loading};
pub use task_link::{ClusterTaskId, TaskLink, TaskScheduler};
pub use transfers::TransferLock;

use crate::sealed::Sealed;
use crate::{Error, Job, Result, Runner, Session};

/// Executes functions in one process on each member of a cluster.
pub struct ClusterRunner {
    /// The cluster.
    pub cluster: Box<dyn Cluster>,
    /// The threads of each process's math libraries.
    pub threads: usize,
    /// The devices that are dealt out to the members.
    pub devices: Vec<String>,
}

impl Sealed for ClusterRunner {}

impl Runner for ClusterRunner {
    fn check(&self) -> Result<()> {
        check_threads(self.threads)?;
        Ok(refuse_while_loading()?)
    }

    fn simulates(&self) -> bool {
        true
    }

    fn start(&self, job: Job) -> Result<Box<dyn Session>> {
        let program = job.hooks.app.program().map_err(Error::Start)?;
        let link = self.cluster.open(program.payload).map_err(Error::Cluster)?;
        Ok(Box::new(session::ClusterSession::new(link, self.threads, self.devices.clone(), job)))
    }
}
