//! The connections that have shown no token yet.
//!
//! There is room for only so many. When it is full, the oldest is thrown out once it has had a fair
//! chance, so that idle sockets can neither use the manager up nor keep its workers out.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use redpoll_sys::process::lock;
use tokio_util::sync::CancellationToken;

const ROOM: usize = 1024;
const FAIR_CHANCE: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
pub(super) struct Lobby(Arc<Mutex<BTreeMap<u64, (Instant, CancellationToken)>>>);

impl Lobby {
    /// Waits for room for the connection with this `number`, which counts up. The token is cancelled
    /// if it is thrown out.
    pub(super) async fn enter(&self, number: u64) -> CancellationToken {
        loop {
            {
                let mut guests = lock(&self.0);
                let is_full = guests.len() >= ROOM;
                if let Some(oldest) = guests.first_entry()
                    && is_full
                    && oldest.get().0.elapsed() > FAIR_CHANCE
                {
                    oldest.remove().1.cancel();
                }
                if guests.len() < ROOM {
                    return guests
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
