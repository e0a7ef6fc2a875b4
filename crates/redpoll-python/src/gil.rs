//! Long work without the GIL, which still hears Ctrl-C.

use std::cell::{Cell, RefCell};
use std::sync::Mutex;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use redpoll_sys::interrupt;
use redpoll_sys::process::lock;

use crate::errors::{Raise, RunError};

/// Asking for signals takes the GIL, which a busy thread gives up only every 5 ms.
const PATIENCE: Duration = Duration::from_millis(50);

thread_local! {
    /// When Python was last asked, during detached work.
    static ASKED: Cell<Option<Instant>> = const { Cell::new(None) };
    /// The exception with which the work is to end.
    static STOP: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Ends this thread's detached work, if there is any, with `error`.
pub(crate) fn stop_with(error: PyErr) {
    if ASKED.get().is_some() {
        STOP.set(Some(error));
    }
}

fn should_stop() -> bool {
    if ASKED.get().is_some_and(|asked| asked.elapsed() >= PATIENCE) {
        if let Some(Err(error)) = Python::try_attach(|py| py.check_signals()) {
            stop_with(error);
        }
        ASKED.set(Some(Instant::now()));
    }
    STOP.with_borrow(Option::is_some)
}

/// Runs `work` while other Python threads go on.
pub(crate) fn detached<T: Send, E: Raise>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T, E> + Send,
) -> PyResult<T> {
    let outer = ASKED.replace(Some(Instant::now()));
    let result = py.detach(|| interrupt::watching(should_stop, work));
    ASKED.set(outer);
    STOP.take().map_or_else(|| result.map_err(Raise::raise), Err)
}

/// An object that threads use in turn, without the GIL.
pub(crate) struct Guarded<T> {
    value: Mutex<T>,
    user: Mutex<Option<ThreadId>>,
}

impl<T: Send> Guarded<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: Mutex::new(value), user: Mutex::new(None) }
    }

    /// Waits for this thread's turn. Fails if `work` is called from the thread's own earlier work,
    /// which would wait forever.
    pub(crate) fn with<R: Send, E: Raise>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut T) -> Result<R, E> + Send,
    ) -> PyResult<R> {
        let user = || lock(&self.user);
        if *user() == Some(thread::current().id()) {
            return Err(RunError::new_err(
                "a hook or a strategy can't use the run or the aggregator that is calling it",
            ));
        }
        detached(py, || {
            let mut value = lock(&self.value);
            *user() = Some(thread::current().id());
            let result = work(&mut value);
            *user() = None;
            result
        })
    }
}
