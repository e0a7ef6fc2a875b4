//! How users' code fails.

use std::error::Error;
use std::time::Duration;
use std::{fmt, io};

use redpoll_sys::text;

/// A failure of the user's code.
#[derive(Debug)]
pub struct Fault {
    /// Its type, which holds no private data.
    #[doc(hidden)]
    pub kind: String,
    /// Its message and traceback, which may hold private data.
    #[doc(hidden)]
    pub detail: String,
    /// The error itself, while it has not left its process.
    #[doc(hidden)]
    pub original: Option<Box<dyn Error + Send + Sync>>,
    /// The system's error number, if the disk is at fault and not the code. It stays on the machine.
    #[doc(hidden)]
    pub disk_error: Option<i32>,
    /// What may be said of it beyond the device, since that holds no private data.
    #[doc(hidden)]
    pub public: Option<Box<str>>,
    /// What `detail` says beyond the `original`.
    #[doc(hidden)]
    pub note: Option<&'static str>,
}

impl Fault {
    /// The type of a site's refusal.
    #[doc(hidden)]
    pub const REFUSED: &str = "Refused";
    /// The type of a [`SafeError`].
    #[doc(hidden)]
    pub const SAFE: &str = "SafeError";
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
        Self {
            kind: kind.into(),
            detail,
            original: None,
            disk_error: None,
            public: None,
            note: None,
        }
    }

    /// The fault with a `text` that may leave the device.
    #[doc(hidden)]
    pub fn with_public(self, text: &str) -> Self {
        Self { public: Some(Self::new("", text).detail.into()), ..self }
    }

    /// A site's refusal under the rule that `why` names. All of its text leaves.
    #[doc(hidden)]
    pub fn refusal(why: &str) -> Self {
        let text = format!("it refuses: {why}");
        Self::new(Self::REFUSED, &text).with_public(&text)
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
    #[doc(hidden)]
    pub fn is_out_of_memory(&self) -> bool {
        ["MemoryError", "OutOfMemoryError"].contains(&self.kind.as_str())
    }

    #[doc(hidden)]
    pub fn missed(deadline: Duration) -> Self {
        Self::new("Error", &format!("it missed the deadline of {} s", deadline.as_secs_f64()))
    }

    #[doc(hidden)]
    pub fn crashed_twice(how: &str) -> Self {
        Self::new("Crash", &format!("its process crashed twice: {how}"))
    }
}

impl From<Box<dyn Error + Send + Sync>> for Fault {
    fn from(error: Box<dyn Error + Send + Sync>) -> Self {
        error.downcast().map_or_else(
            |error| {
                let fault = match error.downcast_ref() {
                    Some(SafeError(text)) => Self::new(Self::SAFE, text).with_public(text),
                    None => Self::new("Error", &error.to_string()).caused_by(error.downcast_ref()),
                };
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

/// An error of a hook whose text a worker sends to the run. Of other errors it sends only the type.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct SafeError(pub String);

/// Why a function gave no result.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CallError {
    /// It raised an exception, or returned an error.
    #[error("{}", text::block(detail))]
    #[non_exhaustive]
    Raised {
        /// The exception's type.
        type_name: String,
        /// As much of its text as the worker sends.
        detail: String,
    },
    /// Its process ended, in the way described.
    #[error("{}", text::block(.0))]
    Crashed(String),
    /// It ran past its timeout.
    #[error("{}", text::block(.0))]
    Timeout(String),
}

impl From<Fault> for CallError {
    fn from(fault: Fault) -> Self {
        Self::Raised { type_name: fault.kind, detail: fault.detail }
    }
}
