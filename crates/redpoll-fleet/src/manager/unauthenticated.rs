//! The connections that have shown no token yet.
//!
//! There is room for only so many. When it is full, the oldest is closed once it has had 2 s
//! to show one, so that idle sockets can neither use the manager up nor keep its workers out.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use redpoll_sys::process::lock;
use tokio_util::sync::CancellationToken;

const MAX_WAITING: usize = 1024;
const LEAST_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
pub(super) struct Unauthenticated(Arc<Mutex<BTreeMap<u64, (Instant, CancellationToken)>>>);

impl Unauthenticated {
    /// Waits for room for the connection with this `number`, which counts up. The token is cancelled
    /// if the connection is to be closed.
    pub(super) async fn enter(&self, number: u64) -> CancellationToken {
        loop {
            {
                let mut waiting = lock(&self.0);
                let is_full = waiting.len() >= MAX_WAITING;
                if let Some(oldest) = waiting.first_entry()
                    && is_full
                    && oldest.get().0.elapsed() > LEAST_WAIT
                {
                    oldest.remove().1.cancel();
                }
                if waiting.len() < MAX_WAITING {
                    return waiting
                        .entry(number)
                        .or_insert((Instant::now(), <_>::default()))
                        .1
                        .clone();
                }
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    pub(super) fn leave(&self, number: u64) {
        lock(&self.0).remove(&number);
    }
}
