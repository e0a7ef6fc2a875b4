//! Spreads jobs over threads that end with the call, so no thread pool is left broken in a forked
//! process.

use std::num::NonZero;
use std::sync::Mutex;
use std::thread;

use redpoll_sys::{Error, interrupt};

/// Bytes of input below which starting a thread costs more than it saves.
const BYTES_PER_THREAD: usize = 1 << 20;

/// How many threads to use on `bytes` of input, given the user's wish.
pub fn count(wanted: Option<NonZero<usize>>, bytes: usize) -> usize {
    match wanted {
        Some(wanted) => wanted.get(),
        None if bytes < 2 * BYTES_PER_THREAD => 1,
        None => {
            thread::available_parallelism().map_or(1, usize::from).min(bytes / BYTES_PER_THREAD)
        }
    }
}

/// Runs `work` on each job, with a scratch value for each thread. If jobs fail, the error is that
/// of the first, however they were spread.
pub fn run<Job: Send, Scratch: Default, E: From<Error> + Send>(
    threads: usize,
    jobs: Vec<Job>,
    work: impl Fn(&mut Scratch, Job) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let threads = threads.min(jobs.len());
    let queue = Mutex::new(jobs.into_iter().enumerate());
    let next = || queue.lock().ok()?.next();
    let drain = || {
        let _mode = float_mode::Ieee::enter();
        let mut scratch = Scratch::default();
        while let Some((index, job)) = next() {
            let done =
                interrupt::check().map_err(Into::into).and_then(|()| work(&mut scratch, job));
            if let Err(error) = done {
                while next().is_some() {}
                return Some((index, error));
            }
        }
        None
    };
    thread::scope(|scope| {
        // If a thread can't be started, the threads that did start do its work.
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, drain).ok();
        let helpers: Vec<_> = (1..threads).map_while(spawn).collect();
        let own = drain();
        let theirs = helpers
            .into_iter()
            .filter_map(|helper| helper.join().unwrap_or_else(|e| std::panic::resume_unwind(e)));
        theirs.chain(own).min_by_key(|(index, _)| *index).map_or(Ok(()), |(_, error)| Err(error))
    })
}

/// `torch.set_flush_denormal`, and libraries built with fast math, make a thread treat tiny numbers
/// as zero. That would change results' bits, so [`Ieee`](float_mode::Ieee) sets the default mode
/// while it lives.
pub(crate) mod float_mode {
    pub(crate) struct Ieee(#[cfg(target_arch = "x86_64")] u32);

    #[cfg(not(target_arch = "x86_64"))]
    impl Ieee {
        pub(crate) fn enter() -> Self {
            Self()
        }
    }

    #[cfg(target_arch = "x86_64")]
    impl Ieee {
        pub(crate) fn enter() -> Self {
            const DEFAULT: u32 = 0x1f80;
            let mut before = 0_u32;
            // SAFETY: both pointers are to live `u32`s. The first instruction saves the mode in
            // `before`, and the second sets the mode that Rust assumes anyway.
            unsafe {
                std::arch::asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &mut before, in(reg) &DEFAULT);
            }
            Self(before)
        }
    }

    #[cfg(target_arch = "x86_64")]
    impl Drop for Ieee {
        fn drop(&mut self) {
            // SAFETY: the pointer is to a live `u32`, which holds the valid mode that `enter`
            // saved.
            unsafe { std::arch::asm!("ldmxcsr [{}]", in(reg) &self.0) }
        }
    }
}
