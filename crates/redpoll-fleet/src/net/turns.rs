//! Lets a manager's connections take turns at reading in bulk.
//!
//! HTTP/2 reads all that a socket has, whether or not the tasks that take the bytes have run since. A
//! thousand replies at once would then wait in memory, where they could wait in their sockets. A turn
//! lasts for one pass of the scheduler and never waits for a peer, so a slow line holds up no other.

use std::sync::Arc;

use tokio::sync::Semaphore;
use tokio::task::JoinHandle;

/// The turns that all connections of one listener share.
#[derive(Clone)]
pub(crate) struct ReadTurns(Arc<Semaphore>);

impl Default for ReadTurns {
    fn default() -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self(Arc::new(Semaphore::new(2 * cores)))
    }
}

impl ReadTurns {
    /// A task that ends when the caller may read. As a task, it passes the turn on even if the caller
    /// has stopped reading.
    pub(super) fn next(&self) -> JoinHandle<()> {
        let turns = self.0.clone();
        tokio::spawn(async move {
            let _turn = turns.acquire().await;
            tokio::task::yield_now().await;
        })
    }
}
