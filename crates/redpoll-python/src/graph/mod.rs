//! `redpoll.graph`: Dask's graphs as numbered ones, and the answers back under their keys.

mod form;
pub(crate) mod fuse;
mod keys;
mod mentions;
pub(crate) mod plan;
mod program;
mod reach;
pub(crate) mod serial;
mod size;
pub(crate) mod structure;
pub(crate) mod threads;

use pyo3::prelude::*;

/// Keeps Python's cycle collector off while it lives. Making many containers would have the
/// collector search the whole graph again and again, which takes longer than the work itself.
struct NoCollector<'py> {
    was_on: bool,
    _attached: Python<'py>,
}

impl<'py> NoCollector<'py> {
    fn new(py: Python<'py>) -> Self {
        // SAFETY: `py` proves that this thread is attached.
        Self { was_on: unsafe { pyo3::ffi::PyGC_Disable() } == 1, _attached: py }
    }
}

impl Drop for NoCollector<'_> {
    fn drop(&mut self) {
        if self.was_on {
            // SAFETY: the token that this holds proves that the thread is attached.
            unsafe { pyo3::ffi::PyGC_Enable() };
        }
    }
}
