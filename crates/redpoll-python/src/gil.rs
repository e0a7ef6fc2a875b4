//! Runs long work without the GIL, and turns its error into an exception.

use pyo3::prelude::*;
use redpoll_sys::exclusive::Exclusive;

use crate::errors::Raise;
use crate::signals::interruptible;

/// Runs `work` while other Python threads go on. Ctrl-C ends it.
pub(crate) fn detached<T: Send, E: Raise>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T, E> + Send,
) -> PyResult<T> {
    interruptible(py, work)?.map_err(Raise::raise)
}

/// An object that one thread at a time uses, without the GIL.
pub(crate) struct Guarded<T>(Exclusive<T>);

impl<T: Send> Guarded<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(Exclusive::new(value))
    }

    /// Waits for the object, and runs `work` on it. Fails if this thread is using it already.
    pub(crate) fn with<R: Send, E: Raise>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut T) -> Result<R, E> + Send,
    ) -> PyResult<R> {
        detached(py, || self.0.with(work))?.map_err(Raise::raise)
    }
}
