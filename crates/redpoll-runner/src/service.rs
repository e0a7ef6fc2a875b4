use std::error::Error;
use std::fmt;
use std::path::PathBuf;

use redpoll_tensor::{Dict, Value, text};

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
        Self { kind: kind.into(), detail, original: None }
    }

    pub(crate) fn crashed_twice(how: &str) -> Self {
        Self::new("Crash", &format!("its process crashed twice: {how}"))
    }
}

impl From<Box<dyn Error + Send + Sync>> for Fault {
    fn from(error: Box<dyn Error + Send + Sync>) -> Self {
        error.downcast().map_or_else(
            |error| {
                let fault = Self::new("Error", &error.to_string());
                Self { original: Some(error), ..fault }
            },
            |fault| *fault,
        )
    }
}

impl From<redpoll_tensor::Error> for Fault {
    fn from(error: redpoll_tensor::Error) -> Self {
        Self::new("Error", &error.to_string())
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&text::block(&self.detail))
    }
}

impl Error for Fault {}
