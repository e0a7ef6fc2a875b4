//! Lets work that runs without the GIL end on Ctrl-C, or on an exception that means the same.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use redpoll_sys::interrupt;

/// How often signals are checked. A check takes the GIL, which a busy thread gives up only
/// every 5 ms.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

thread_local! {
    /// When signals were last checked. `None` outside of [`interruptible`].
    static LAST_CHECK: Cell<Option<Instant>> = const { Cell::new(None) };
    /// The exception with which the work is to end.
    static STOP: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Ends this thread's detached work, if there is any, with `error`.
pub(crate) fn stop_with(error: PyErr) {
    if LAST_CHECK.get().is_some() {
        STOP.set(Some(error));
    }
}

fn should_stop() -> bool {
    if LAST_CHECK.get().is_some_and(|checked| checked.elapsed() >= CHECK_INTERVAL) {
        if let Some(Err(error)) = Python::try_attach(|py| py.check_signals()) {
            stop_with(error);
        }
        LAST_CHECK.set(Some(Instant::now()));
    }
    STOP.with_borrow(Option::is_some)
}

/// Runs `work` without the GIL. If it was stopped, the exception takes the place of its result.
pub(crate) fn interruptible<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> T + Send,
) -> PyResult<T> {
    let outer = LAST_CHECK.replace(Some(Instant::now()));
    let result = py.detach(|| interrupt::watching(should_stop, work));
    LAST_CHECK.set(outer);
    STOP.take().map_or(Ok(result), Err)
}
