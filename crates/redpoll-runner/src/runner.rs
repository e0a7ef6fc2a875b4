use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use redpoll_sys::notice::Notify;
use redpoll_tensor::Value;

use crate::child::Program;
use crate::roll::Roll;
use crate::{Fault, Service};

/// Why a runner can't go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is not valid.
    #[error("{0}")]
    Invalid(String),
    /// A worker never got as far as taking calls.
    #[error("a worker could not start: {0}")]
    Start(Fault),
    /// A store, a name or a folder is in use by another run or worker.
    #[error("{0}")]
    InUse(String),
    /// The worker does not match the run.
    #[error("this worker is turned away: {0}")]
    TurnedAway(String),
    /// The cluster failed, as a whole.
    #[error("{0}")]
    #[doc(hidden)]
    Cluster(Fault),
    /// A disk of the machine that simulates the clients is full, or has failed.
    #[error("the simulation stops, since its disk has failed a client: {0}")]
    #[doc(hidden)]
    Disk(Fault),
    /// The manager can't be used.
    #[error(transparent)]
    Fleet(Box<dyn std::error::Error + Send + Sync>),
    /// A function gave no result.
    #[error(transparent)]
    Call(#[from] crate::functions::CallError),
    /// The store failed.
    #[error(transparent)]
    Store(#[from] redpoll_store::Error),
    /// A value could not be read or stored.
    #[error(transparent)]
    Data(#[from] redpoll_sys::Error),
}

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Users can't name this, so they can't implement [`Runner`].
#[allow(missing_docs)]
pub mod sealed {
    pub trait Sealed {}
}

/// Where functions execute. Only Redpoll implements it.
pub trait Runner: sealed::Sealed + Send + Sync {
    /// Fails if the runner could start no job.
    #[doc(hidden)]
    fn check(&self) -> Result<()> {
        crate::child::refuse_while_loading()
    }

    /// Tells the runner the folder of a new run, where it may keep files of its own.
    #[doc(hidden)]
    fn attach(&self, _out: &Path) -> Result<()> {
        Ok(())
    }

    /// Whether workers get the final model, so that a run with no rounds left still has a job.
    #[doc(hidden)]
    fn delivers(&self) -> bool {
        false
    }

    /// Starts serving `job`, until the session is dropped.
    #[doc(hidden)]
    fn start(&self, job: Job<'_>) -> Result<Box<dyn Session>>;

    /// The device for work that the caller does itself.
    #[doc(hidden)]
    fn device(&self) -> &str {
        "cpu"
    }
}

/// What is to be served. A runner takes the parts that it needs.
pub struct Job<'a> {
    /// The functions, for calling them in this process.
    pub service: Box<dyn Service + Send>,
    /// How to start a process that has the same functions.
    pub program: &'a dyn Fn() -> Result<Program, Fault>,
    /// What each service hears before its first call.
    pub opening: Value,
    /// Where targets that have no folder of their own keep things.
    pub dir: PathBuf,
    /// What a call uses there, for runners that must take it along.
    pub files: fn(&Call) -> Files,
    /// Where values may lie on their way.
    pub scratch: PathBuf,
    /// The most calls that will be under way at once.
    pub width: usize,
    /// What tells the run from all others, and stays the same when it is resumed.
    pub run: String,
    /// Whether the run has committed a round.
    pub is_resumed: bool,
    /// The time that a call gets. The first calls wait as long for a remote worker that is preparing.
    pub deadline: Option<Duration>,
    /// Where to say what the runner is waiting for.
    pub notify: Notify,
}

/// The names of the files that a call uses in its [`Place`](crate::Place)'s folder.
pub struct Files {
    /// The one that it needs.
    pub reads: Option<String>,
    /// The one that it may make.
    pub writes: String,
}

impl<R: Runner + ?Sized> sealed::Sealed for Box<R> {}

impl<R: Runner + ?Sized> Runner for Box<R> {
    fn check(&self) -> Result<()> {
        (**self).check()
    }

    fn attach(&self, out: &Path) -> Result<()> {
        (**self).attach(out)
    }

    fn delivers(&self) -> bool {
        (**self).delivers()
    }

    fn start(&self, job: Job<'_>) -> Result<Box<dyn Session>> {
        (**self).start(job)
    }

    fn device(&self) -> &str {
        (**self).device()
    }
}

/// A runner at work. Nothing waits for longer than it is told to, except for a call in this process
/// or for a store.
pub trait Session: Send {
    /// Whether the targets take turns in processes of the caller's. Such a session cuts off each call
    /// itself, at the job's deadline from the call's own start.
    fn simulates(&self) -> bool {
        false
    }

    /// Until when the store, the manager or another user last kept calls from reaching `target`.
    fn held_up_until(&self, _target: &str) -> Option<Instant> {
        None
    }

    /// Who is there now. `None` if any name will do.
    fn roll(&mut self) -> Result<Option<Roll>> {
        Ok(None)
    }

    /// Tells the runner who may be called: these, or anyone.
    fn expect(&mut self, _roster: Option<&[String]>) {}

    /// Whether `calls` would start at once, after waiting up to `wait` for that.
    fn ready(&mut self, calls: &[Call], wait: Duration) -> Result<bool>;

    /// Queues `call`. A target has one call at a time.
    fn submit(&mut self, call: Call) -> Result<()>;

    /// The next reply, if one comes within `wait`. Each call gets one, unless it is cancelled.
    fn poll(&mut self, wait: Duration) -> Result<Option<Reply>>;

    /// Ends or forgets every call whose reply has not been given out.
    fn cancel(&mut self) -> Result<()>;

    /// Whether the last poll found every open call's target lost, or not there yet.
    fn is_deserted(&self) -> bool {
        false
    }

    /// Tells the workers that the run has ended in good order, with `result`.
    fn finish(&mut self, _result: &Value) {}
}

/// A value that many calls need, such as the model. It travels to each worker once.
pub type Shared = Arc<Value>;

/// A function's name, its argument, and who is to execute it.
#[derive(Clone)]
pub struct Call {
    /// The caller's number for it.
    pub id: usize,
    /// Who it is for.
    pub target: String,
    /// What to execute.
    pub function: &'static str,
    /// The part of the input that is this call's own.
    pub argument: Value,
    /// The rest of it.
    pub shared: Shared,
}

/// How a call ended.
pub struct Reply {
    /// The call, in case it is to be made again.
    pub call: Call,
    /// What came of it.
    pub outcome: Outcome,
    /// When it left the runner's queue, if the runner knows.
    pub began: Option<Instant>,
    /// When the runner learned its outcome.
    pub at: Instant,
}

/// What came of a call.
pub enum Outcome {
    /// The function's result.
    Returned(Value),
    /// The function failed.
    Raised(Fault),
    /// Its process ended, in the way described.
    Crashed(String),
}

impl Outcome {
    /// The answer of a service that was loaded.
    pub(crate) fn into_started(self) -> Result<Value> {
        match self {
            Self::Returned(value) => Ok(value),
            Self::Raised(fault) => Err(Error::Start(fault)),
            Self::Crashed(how) => Err(Error::Start(Fault::new("Crash", &how))),
        }
    }
}
