//! Runs tokio for callers that block: its threads, its tasks, and waits that Ctrl-C interrupts.

use std::cell::Cell;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use redpoll_sys::interrupt;
use redpoll_sys::process::PerProcess;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::AbortHandle;

use crate::{Error, Result};

fn no_threads(error: std::io::Error) -> Error {
    Error::Other(format!("the network's threads can't start: {error}"))
}

/// The one thread that serves this process's own connections. More would only hand work around.
pub(crate) fn shared() -> Result<Handle> {
    static SHARED: PerProcess<Option<Handle>> = PerProcess::new();
    let mut shared = SHARED.lock();
    if let Some(handle) = &*shared {
        return Ok(handle.clone());
    }
    let runtime = Builder::new_current_thread().enable_all().max_blocking_threads(8).build();
    let runtime = runtime.map_err(no_threads)?;
    let handle = runtime.handle().clone();
    let run = move || runtime.block_on(std::future::pending::<()>());
    thread::Builder::new().name("redpoll-net".into()).spawn(run).map_err(no_threads)?;
    Ok(shared.insert(handle).clone())
}

/// A thread for each core, until this is dropped.
pub struct Threads {
    runtime: Option<Runtime>,
    /// The handle on which to spawn tasks.
    pub handle: Handle,
    process: u32,
}

impl Threads {
    /// Starts the threads.
    pub fn start() -> Result<Self> {
        let mut builder = Builder::new_multi_thread();
        builder.enable_all().max_blocking_threads(8).thread_name("redpoll-net");
        let runtime = builder.build().map_err(no_threads)?;
        Ok(Self {
            handle: runtime.handle().clone(),
            runtime: Some(runtime),
            process: std::process::id(),
        })
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        match self.runtime.take() {
            Some(runtime) if self.process != std::process::id() => std::mem::forget(runtime),
            Some(runtime) if Handle::try_current().is_ok() => runtime.shutdown_background(),
            Some(runtime) => runtime.shutdown_timeout(Duration::from_secs(2)),
            None => {}
        }
    }
}

/// A task that ends when this is dropped.
pub(crate) struct OwnedTask(AbortHandle, u32);

impl OwnedTask {
    pub(crate) fn spawn(on: &Handle, work: impl Future<Output: Send> + Send + 'static) -> Self {
        Self(on.spawn(work).abort_handle(), std::process::id())
    }

    pub(crate) fn is_own(&self) -> bool {
        self.1 == std::process::id()
    }
}

impl Drop for OwnedTask {
    fn drop(&mut self) {
        if self.is_own() {
            self.0.abort();
        }
    }
}

/// If a thread's last wait was shorter than this, it spins for this long before it parks. In a series of quick
/// calls, waking an idle core takes longer than the work.
const BRIEF: Duration = Duration::from_micros(500);

struct Waiter {
    thread: Thread,
    is_woken: AtomicBool,
}

impl Wake for Waiter {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, Ordering::Relaxed);
        self.thread.unpark();
    }
}

/// Does `work` on this thread, with the sockets and timers of `runtime`. Fails on Ctrl-C.
pub fn wait<T>(runtime: &Handle, work: impl Future<Output = Result<T>>) -> Result<T> {
    thread_local! {
        static WAITER: Arc<Waiter> = Arc::new(Waiter { thread: thread::current(), is_woken: false.into() });
        static WAS_BRIEF: Cell<bool> = const { Cell::new(false) };
    }
    let (_entered, waiter) = (runtime.enter(), WAITER.with(Arc::clone));
    let (waker, mut since) = (Waker::from(waiter.clone()), None::<Instant>);
    // A caller that is itself a task of tokio's has a budget, which is never refilled while it blocks.
    let mut work = pin!(tokio::task::unconstrained(work));
    loop {
        waiter.is_woken.store(false, Ordering::Relaxed);
        if let Poll::Ready(result) = work.as_mut().poll(&mut Context::from_waker(&waker)) {
            since.inspect(|since| WAS_BRIEF.set(since.elapsed() < BRIEF));
            return result;
        }
        let since = since.get_or_insert_with(Instant::now);
        while WAS_BRIEF.get() && since.elapsed() < BRIEF && !waiter.is_woken.load(Ordering::Relaxed)
        {
            thread::yield_now();
        }
        // After a wake, this returns at once.
        if interrupt::is_watched() {
            thread::park_timeout(interrupt::TICK);
        } else {
            thread::park();
        }
        interrupt::check()?;
    }
}

/// Sleeps for `time`. Fails on Ctrl-C.
pub(crate) fn pause(runtime: &Handle, time: Duration) -> Result<()> {
    wait(runtime, async {
        tokio::time::sleep(time).await;
        Ok(())
    })
}

/// The pauses between tries to connect. They grow, and differ so that a fleet does not come at once.
#[derive(Default)]
pub(crate) struct Backoff {
    tries: u32,
}

impl Backoff {
    pub(crate) fn next(&mut self) -> Duration {
        const LONGEST: Duration = Duration::from_secs(4);
        let most = Duration::from_millis(100 << self.tries.min(10)).min(LONGEST);
        self.tries = self.tries.saturating_add(1);
        most.mul_f64(
            0.5 + f64::from(redpoll_sys::random::bytes::<1>().unwrap_or_default()[0]) / 512.0,
        )
    }
}
