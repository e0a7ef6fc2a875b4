//! What a run asks of the runner that it is given.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use redpoll_sys::notice::Notify;
use redpoll_tensor::Value;
use redpoll_worker::apps::RunHeader;
use redpoll_worker::child::refuse_while_loading;
use redpoll_worker::client::Hooks;

use crate::{Result, Session};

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
        Ok(refuse_while_loading()?)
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

    /// Whether the clients take turns in processes of the coordinator's. Its session then cuts off each
    /// call itself, at the job's deadline from the call's own start.
    #[doc(hidden)]
    fn simulates(&self) -> bool {
        false
    }

    /// Starts serving `job`, until the session is dropped.
    #[doc(hidden)]
    fn start(&self, job: Job) -> Result<Box<dyn Session>>;

    /// The device for work that the caller does itself.
    #[doc(hidden)]
    fn device(&self) -> &str {
        "cpu"
    }
}

/// The calls that a run is going to make. A runner takes the parts that it needs.
pub struct Job {
    /// The app, whose `setup` a client in this process shares with the coordinator.
    pub hooks: Arc<Hooks>,
    /// What real workers are told of the app.
    pub header: RunHeader,
    /// The app's files, if the run ships them.
    pub offer: Option<Value>,
    /// What each worker hears before its first call.
    pub opening: Value,
    /// The capabilities without which a real worker must not be called.
    pub needs: Vec<&'static str>,
    /// Where simulated clients keep their state.
    pub dir: PathBuf,
    /// Where values may lie on their way.
    pub scratch: PathBuf,
    /// The most calls that will be under way at once.
    pub width: usize,
    /// The run's id, which stays the same when it is resumed.
    pub run: String,
    /// Whether the run has committed a round.
    pub is_resumed: bool,
    /// The time that a call gets. The first calls wait as long for a remote worker that is preparing.
    pub deadline: Option<Duration>,
    /// Where to say what the runner is waiting for.
    pub notify: Notify,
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

    fn simulates(&self) -> bool {
        (**self).simulates()
    }

    fn start(&self, job: Job) -> Result<Box<dyn Session>> {
        (**self).start(job)
    }

    fn device(&self) -> &str {
        (**self).device()
    }
}
