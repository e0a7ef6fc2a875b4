//! What answers calls: an app in a child process, or a site that passes them on.

use std::path::PathBuf;

use redpoll_tensor::{Dict, Value, record};
use serde::{Deserialize, Serialize};

use crate::Fault;
use crate::apps::AppSource;

/// The function with which a service that passes calls on hears that its run has ended.
pub const END: &str = "end";

/// The function with which a run asks whether a client is ready. It reaches no hook but `setup`.
pub const CHECK: &str = "check";

/// The function with which a worker has its own app export a run's final model.
pub(crate) const EXPORT: &str = "export";

/// The name under which a service is called with an invocation of one of its functions.
pub(crate) const INVOKE: &str = "invoke";

/// The functions that a runner calls.
pub trait Service {
    /// What it says of itself, once it is loaded.
    fn describe(&self) -> Description;

    /// Gets ready for a run's calls. The time that this takes counts against no deadline.
    fn prepare(&mut self, options: ServiceOptions, opening: Value) -> Result<(), Fault>;

    /// Executes one function.
    fn call(&mut self, request: Request<'_>) -> Result<Value, Fault>;

    /// Whether it only waits for workers of its own. Its calls are then interrupted when they are no
    /// longer wanted.
    fn passes_calls_on(&self) -> bool {
        false
    }
}

/// What a service says of itself.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Description {
    /// The version of the code. A worker and its run must agree on it.
    pub version: String,
    /// The name of its study.
    pub name: Option<String>,
    /// Where its code is.
    pub source: Option<AppSource>,
    /// The names of the functions that users may call.
    pub functions: Vec<String>,
    /// Whether it can be a client of a run.
    pub trains: bool,
    /// Whether it has an `export` hook.
    pub exports: bool,
}

/// What the worker decides for its service, and no run can change.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ServiceOptions {
    /// Where to keep things from call to call.
    #[serde(with = "record::path")]
    pub dir: PathBuf,
    /// For a fork, the names of the folders beside `dir` that the runs before it have used.
    pub forked_from: Vec<String>,
    /// What to compute on. Several processes may each have their own, with commas between them.
    pub device: String,
    /// How many threads math libraries may use, unless the process was started with that limit.
    pub threads: Option<usize>,
    /// Entries that take the place of the caller's settings.
    #[serde(with = "record::raw")]
    pub overrides: Dict,
    /// What fills the global random generators.
    pub seeding: Seeding,
    /// Which of its client's processes it is. Only the result and the state of the first count.
    pub rank: usize,
    /// Whether its client has other processes too.
    pub has_peers: bool,
}

impl ServiceOptions {
    /// The options of the process `rank`, of so many `processes`.
    pub(crate) fn for_rank(&self, rank: usize, processes: usize) -> Self {
        let device = match self.device.split(',').nth(rank) {
            _ if processes == 1 => self.device.clone(),
            _ if self.device == "cuda" => format!("cuda:{rank}"),
            own => own.unwrap_or(&self.device).trim().into(),
        };
        Self { rank, has_peers: processes > 1, device, ..self.clone() }
    }
}

/// What fills the global random generators before a client's hook, from the least secret to the most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "Option<String>", into = "&str")]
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
    /// The seeding of a real worker, whose coordinator is another party.
    pub(crate) fn on_a_device(secret_seed: bool) -> Self {
        if secret_seed { Self::Secret } else { Self::Automatic }
    }

    /// What messages call it.
    pub fn name(self) -> &'static str {
        ["public", "automatic", "secret"][self as usize]
    }
}

impl From<Seeding> for &str {
    fn from(seeding: Seeding) -> Self {
        seeding.name()
    }
}

/// A name from a later release counts as the most secret.
impl From<Option<String>> for Seeding {
    fn from(name: Option<String>) -> Self {
        let Some(name) = name else { return Self::Public };
        let known = [Self::Public, Self::Automatic].into_iter().find(|it| it.name() == name);
        known.unwrap_or(Self::Secret)
    }
}

/// A call, as its service sees it.
#[allow(missing_docs)]
pub struct Request<'a> {
    pub target: &'a str,
    pub function: &'a str,
    pub argument: Value,
    pub shared: &'a Value,
}
