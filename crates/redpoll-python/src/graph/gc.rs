//! Pauses Python's cycle collector.

use pyo3::prelude::*;

/// Keeps Python's cycle collector off while it lives. Making many containers would have the
/// collector search the whole graph again and again, which takes longer than the work itself.
pub(super) struct GcPause<'py> {
    was_on: bool,
    _attached: Python<'py>,
}

impl<'py> GcPause<'py> {
    pub(super) fn new(py: Python<'py>) -> Self {
        // SAFETY: `py` proves that this thread is attached.
        Self { was_on: unsafe { pyo3::ffi::PyGC_Disable() } == 1, _attached: py }
    }
}

impl Drop for GcPause<'_> {
    fn drop(&mut self) {
        if self.was_on {
            // SAFETY: `_attached` proves that the thread is attached.
            unsafe { pyo3::ffi::PyGC_Enable() };
        }
    }
}
