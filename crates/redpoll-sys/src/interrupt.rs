//! Lets long work notice Ctrl-C.
//!
//! Python handles a signal only when asked, on its main thread. The binding uses [`watching`] to
//! install a callback that asks Python, and loops and waits call [`check`].

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// The longest wait before a [`check`].
pub const TICK: Duration = Duration::from_millis(50);

thread_local! {
    static SHOULD_STOP: Cell<Option<fn() -> bool>> = const { Cell::new(None) };
    static FLAG: RefCell<Arc<AtomicBool>> = RefCell::default();
}

/// Runs `work`, during which [`check`] on this thread asks `should_stop`.
pub fn watching<T>(should_stop: fn() -> bool, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<fn() -> bool>);
    impl Drop for Restore {
        fn drop(&mut self) {
            SHOULD_STOP.set(self.0);
        }
    }
    let _restore = Restore(SHOULD_STOP.replace(Some(should_stop)));
    work()
}

/// Runs `work` on a helper thread, which is to stop once `flag` is set.
pub fn watching_flag<T>(flag: Arc<AtomicBool>, work: impl FnOnce() -> T) -> T {
    FLAG.set(flag);
    watching(|| FLAG.with_borrow(|flag| flag.load(Ordering::Relaxed)), work)
}

/// Whether [`check`] can fail on this thread. If not, a wait need not wake up to call `check`.
pub fn is_watched() -> bool {
    SHOULD_STOP.get().is_some()
}

/// Fails with [`Error::Interrupted`] once the user has asked to stop.
pub fn check() -> Result<()> {
    match SHOULD_STOP.get() {
        Some(should_stop) if should_stop() => Err(Error::Interrupted),
        _ => Ok(()),
    }
}

/// Sleeps for `time`, unless the user asks to stop.
pub fn sleep(time: Duration) -> Result<()> {
    let start = Instant::now();
    while let Some(left) = time.checked_sub(start.elapsed()).filter(|left| !left.is_zero()) {
        std::thread::sleep(left.min(TICK));
        check()?;
    }
    Ok(())
}
