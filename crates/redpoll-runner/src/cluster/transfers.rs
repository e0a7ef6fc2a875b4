//! Lets threads move large values one at a time, so that the values don't pile up in memory.

use std::collections::HashMap;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use redpoll_sys::process::lock;

use super::ClusterTaskId;

/// A transfer may take this long, plus its size at this rate, before the next one starts anyway.
const LATENCY: Duration = Duration::from_millis(300);
const BYTES_PER_SECOND: f64 = 20e6;

/// A lock for the transfers in one direction. It expires, since a transfer's worker may have frozen.
#[derive(Default)]
pub struct TransferLock {
    /// When each holder's lock expires; `None` for never.
    holders: Mutex<HashMap<ClusterTaskId, Option<Instant>>>,
    released: Condvar,
}

impl TransferLock {
    /// Waits until all other holders have released the lock or expired, and takes it for a
    /// transfer of about `bytes`.
    pub fn acquire(&self, task: ClusterTaskId, bytes: usize) {
        let allowed = LATENCY + Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND);
        let time_left = |expiry: &Option<Instant>| {
            expiry.map_or(allowed, |at| at.saturating_duration_since(Instant::now()))
        };
        let mut holders = lock(&self.holders);
        while let Some(left) = holders.values().map(time_left).max().filter(|left| !left.is_zero())
        {
            let woken = self.released.wait_timeout(holders, left);
            holders = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        holders.insert(task, Some(Instant::now() + allowed));
    }

    /// Stops the task's lock from expiring, while the value that has arrived waits to be used.
    pub fn hold(&self, task: ClusterTaskId) {
        lock(&self.holders).entry(task).and_modify(|expiry| *expiry = None);
    }

    /// Releases the task's lock, if it has one.
    pub fn release(&self, task: ClusterTaskId) {
        lock(&self.holders).remove(&task);
        self.released.notify_all();
    }
}
