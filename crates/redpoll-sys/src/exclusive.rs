//! A mutex that refuses a thread which already holds it, where a plain one would deadlock.

use std::sync::Mutex;
use std::thread::{self, ThreadId};

use crate::process::lock;

/// A value that one thread at a time works on, and whose work may call users' code.
pub struct Exclusive<T> {
    value: Mutex<T>,
    holder: Mutex<Option<ThreadId>>,
}

/// The error when a thread calls [`Exclusive::with`] from within its own call of it.
#[derive(Debug, thiserror::Error)]
#[error("a hook or a strategy can't use the run, the server or the aggregator that is calling it")]
pub struct Reentered;

impl<T> Exclusive<T> {
    /// Wraps `value`.
    pub fn new(value: T) -> Self {
        Self { value: Mutex::new(value), holder: Mutex::new(None) }
    }

    /// Waits until no other thread has the value, and runs `work` on it.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> Result<R, Reentered> {
        let this_thread = Some(thread::current().id());
        if *lock(&self.holder) == this_thread {
            return Err(Reentered);
        }
        let mut value = lock(&self.value);
        *lock(&self.holder) = this_thread;
        let _held = Held(&self.holder);
        Ok(work(&mut value))
    }
}

/// Forgets the holder when its work ends, also by a panic.
struct Held<'a>(&'a Mutex<Option<ThreadId>>);

impl Drop for Held<'_> {
    fn drop(&mut self) {
        *lock(self.0) = None;
    }
}
