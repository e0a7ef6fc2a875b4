//! This process's identity and limits, and state that a fork must not share with its parent.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, Once, OnceLock, PoisonError};

use rustix::process::{Pid, Resource, Rlimit, getrlimit, setrlimit, test_kill_process};

/// A `T` behind a lock, with one instance for each process. A fork starts with a new one, and never
/// touches its parent's, whose lock may be held by a thread that the fork does not have.
pub struct PerProcess<T>(OnceLock<Box<Owned<T>>>);

struct Owned<T> {
    process: u32,
    value: Mutex<T>,
    of_forks: PerProcess<T>,
}

impl<T: Default> PerProcess<T> {
    /// An empty cell. Its `T` is made on first use.
    #[allow(clippy::new_without_default, reason = "it is for statics, which need a const")]
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    /// This process's `T`.
    pub fn lock(&self) -> MutexGuard<'_, T> {
        let process = std::process::id();
        let new = || Box::new(Owned { process, value: Mutex::default(), of_forks: Self::new() });
        match self.0.get_or_init(new) {
            owned if owned.process == process => lock(&owned.value),
            owned => owned.of_forks.lock(),
        }
    }
}

/// Locks `mutex`, even if a thread has panicked with it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs users' code. If the code forks and the child returns too, the child exits here, before it
/// can save or send anything in its parent's name.
pub fn in_the_original<T>(code: impl FnOnce() -> T) -> T {
    let original = std::process::id();
    let result = code();
    if std::process::id() != original {
        std::process::exit(0);
    }
    result
}

/// How often this process has forked, counted from the first call of this function.
pub fn fork_count() -> u64 {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    static WATCH: Once = Once::new();
    extern "C" fn count() {
        COUNT.fetch_add(1, Ordering::SeqCst);
    }
    // SAFETY: the handler only adds to an atomic, which is allowed at any moment, and never unwinds.
    WATCH.call_once(|| _ = unsafe { libc::pthread_atfork(Some(count), None, None) });
    COUNT.load(Ordering::SeqCst)
}

/// Raises the limit on open files to the most that the system allows.
pub fn allow_all_open_files() {
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
}

/// This machine's name.
pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Identifies this machine's boot and PID namespace: processes with the same text see each other's
/// ids. `None` where the system can't tell.
pub fn id_space() -> Option<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let namespace = std::fs::read_link("/proc/self/ns/pid").ok()?;
    Some(format!("{} {} {}", host_name(), boot.trim(), namespace.display()))
}

/// Whether the process with this id has ended, though its parent may not have noticed yet.
pub fn is_gone(process: i64) -> bool {
    let id = i32::try_from(process).ok().filter(|id| *id > 0).and_then(Pid::from_raw);
    let status = std::fs::read_to_string(format!("/proc/{process}/stat")).unwrap_or_default();
    status.rsplit_once(") ").is_some_and(|(_, fields)| fields.starts_with('Z'))
        || id.is_some_and(|id| test_kill_process(id) == Err(rustix::io::Errno::SRCH))
}
