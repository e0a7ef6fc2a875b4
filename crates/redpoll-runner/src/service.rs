//! The far end of a runner: what answers calls, and how that can fail.

use std::error::Error;
use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, io};

use redpoll_sys::text;
use redpoll_tensor::{Dict, Value};

/// The function with which a service that passes calls on hears that its run has ended.
pub const END: &str = "end";

/// The far end of a runner: the functions themselves.
pub trait Service {
    /// The version of the code. A worker and its caller must agree on it.
    fn version(&self) -> String;

    /// The names of the functions that users may call.
    fn functions(&self) -> Vec<String>;

    /// Whether it can be a client of a run.
    fn trains(&self) -> bool {
        true
    }

    /// Gets ready for a run's calls. The time that this takes counts against no deadline.
    fn prepare(&mut self, place: Place, opening: Value) -> Result<(), Fault>;

    /// Executes one function.
    fn call(&mut self, request: Request<'_>) -> Result<Value, Fault>;

    /// Whether it only waits for workers of its own. Its calls are then interrupted when they are no
    /// longer wanted.
    fn passes_calls_on(&self) -> bool {
        false
    }
}

/// What the worker decides for its service, and no caller does.
#[derive(Clone, Debug, Default)]
pub struct Place {
    /// Where to keep things from call to call.
    pub dir: PathBuf,
    /// What to compute on.
    pub device: String,
    /// How many threads math libraries may use, unless the process was started with that limit.
    pub threads: Option<usize>,
    /// Entries that take the place of the caller's settings.
    pub overrides: Dict,
    /// What fills the global random generators.
    pub seeding: Seeding,
}

/// What fills the global random generators before a client's hook, from the least secret to the most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Seeding {
    /// The call's seed, which the coordinator knows.
    #[default]
    Public,
    /// The call's seed, unless the app uses a library for differential privacy.
    Automatic,
    /// Entropy that never leaves the device.
    Secret,
}

impl Seeding {
    /// That of a device whose coordinator is another party.
    pub fn on_a_device(secret_seed: bool) -> Self {
        if secret_seed { Self::Secret } else { Self::Automatic }
    }

    /// What messages call it.
    pub fn name(self) -> &'static str {
        ["public", "automatic", "secret"][self as usize]
    }

    /// The one with that name. A name from a later release counts as the most secret.
    pub fn named(name: &str) -> Self {
        let known = [Self::Public, Self::Automatic].into_iter().find(|it| it.name() == name);
        known.unwrap_or(Self::Secret)
    }
}

/// A [`Call`](crate::Call), as its service sees it.
#[allow(missing_docs)]
pub struct Request<'a> {
    pub target: &'a str,
    pub function: &'a str,
    pub argument: Value,
    pub shared: &'a Value,
}

/// A failure of the user's code.
#[derive(Debug)]
pub struct Fault {
    /// Its type, which holds no private data.
    #[doc(hidden)]
    pub kind: String,
    /// Its message and traceback, which may.
    #[doc(hidden)]
    pub detail: String,
    /// The error itself, while it has not left its process.
    #[doc(hidden)]
    pub original: Option<Box<dyn Error + Send + Sync>>,
    /// The system's error number, if the disk is at fault and not the code. It stays on the machine.
    #[doc(hidden)]
    pub disk_error: Option<i32>,
    /// What `detail` says beyond the `original`.
    #[doc(hidden)]
    pub note: Option<&'static str>,
}

impl Fault {
    /// Longer texts lose their middle: a traceback's start and end say the most.
    const MAX_DETAIL: usize = 16 << 10;

    /// A fault that is only text.
    #[doc(hidden)]
    pub fn new(kind: impl Into<String>, detail: &str) -> Self {
        let detail = detail.trim_end();
        let detail = if detail.len() > Self::MAX_DETAIL {
            let cut = |at: usize| (at..).find(|at| detail.is_char_boundary(*at)).unwrap_or(at);
            let (head, tail) =
                (cut(Self::MAX_DETAIL / 2), cut(detail.len() - Self::MAX_DETAIL / 2));
            format!("{}\n...\n{}", &detail[..head], &detail[tail..])
        } else {
            detail.to_owned()
        };
        Self { kind: kind.into(), detail, original: None, disk_error: None, note: None }
    }

    /// Marks the fault as the disk's, if `cause` says that the disk is full.
    #[doc(hidden)]
    pub fn caused_by(self, cause: Option<&io::Error>) -> Self {
        let cause = cause.filter(|cause| redpoll_sys::is_full(cause));
        Self { disk_error: cause.and_then(io::Error::raw_os_error), ..self }
    }

    /// The fault with one more line, which is the last of its text.
    #[doc(hidden)]
    pub fn with_note(self, note: &'static str) -> Self {
        Self { detail: format!("{}\n{note}", self.detail), note: Some(note), ..self }
    }

    /// Whether the process has run out of memory, its own or a GPU's. It is then replaced.
    pub(crate) fn is_out_of_memory(&self) -> bool {
        ["MemoryError", "OutOfMemoryError"].contains(&self.kind.as_str())
    }

    pub(crate) fn missed(deadline: Duration) -> Self {
        Self::new("Error", &format!("it missed the deadline of {} s", deadline.as_secs_f64()))
    }

    pub(crate) fn crashed_twice(how: &str) -> Self {
        Self::new("Crash", &format!("its process crashed twice: {how}"))
    }
}

impl From<Box<dyn Error + Send + Sync>> for Fault {
    fn from(error: Box<dyn Error + Send + Sync>) -> Self {
        error.downcast().map_or_else(
            |error| {
                let fault = Self::new("Error", &error.to_string()).caused_by(error.downcast_ref());
                Self { original: Some(error), ..fault }
            },
            |fault| *fault,
        )
    }
}

impl From<redpoll_sys::Error> for Fault {
    fn from(error: redpoll_sys::Error) -> Self {
        let disk_error = match &error {
            redpoll_sys::Error::Io { cause, .. } => cause.raw_os_error(),
            _ => None,
        };
        Self { disk_error, ..Self::new("Error", &error.to_string()) }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&text::block(&self.detail))
    }
}

impl Error for Fault {}
