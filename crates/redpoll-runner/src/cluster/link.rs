//! What a cluster must do for a run: carry messages to hosts, and their answers back.

use std::time::Duration;

use redpoll_tensor::{Data, Value};
use redpoll_worker::Fault;

/// A host's answer, or why it was lost.
pub type Delivery = Result<Data, String>;

/// A cluster that can be used for one job after another.
pub trait Cluster: Send + Sync {
    /// Readies a link on which each [`Host`](super::Host) starts a program with `payload`.
    fn open(&self, payload: Value) -> Result<Box<dyn ClusterLink>, Fault>;
}

/// The way to a job's hosts, which end when it is dropped. A member has one message at a time.
pub trait ClusterLink: Send {
    /// The members that are there now.
    fn members(&mut self) -> Result<Vec<String>, Fault>;

    /// Sends `message` to [`Host::prepare`](super::Host::prepare).
    fn prepare(&mut self, member: &str, message: &[u8]) -> Result<(), Fault>;

    /// Sets the value that all calls share from now on.
    fn share(&mut self, shared: &[u8]) -> Result<(), Fault>;

    /// Sends `message` to [`Host::perform`](super::Host::perform), and the shared value if the member `needs_shared`.
    fn perform(&mut self, member: &str, message: &[u8], needs_shared: bool) -> Result<(), Fault>;

    /// A member and what came of its message, if that is known within `wait`.
    fn receive(&mut self, wait: Duration) -> Result<Option<(String, Delivery)>, Fault>;

    /// Gives up on the member's message. If it `is_gone`, on its host too.
    fn recall(&mut self, member: &str, is_gone: bool) -> Result<(), Fault>;
}
