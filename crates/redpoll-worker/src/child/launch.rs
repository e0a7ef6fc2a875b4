//! Where a service's code comes from, and how its process is started.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use redpoll_tensor::Value;
use redpoll_tensor::file_pool::FilePool;

use crate::{Error, Result, Service};

/// In a child's environment: its parent's process id.
pub(super) const PARENT: &str = "REDPOLL_PARENT";
/// In a child's environment: its own folder, which tells its descendants from other processes.
pub(super) const FOLDER: &str = "REDPOLL_CHILD";

/// Each limits the threads of some math library.
const THREAD_LIMITS: [&str; 6] = [
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMEXPR_NUM_THREADS",
];

/// How to start a process that calls [`serve`](super::serve).
#[derive(Clone, Debug)]
pub struct Program {
    /// The executable and its arguments.
    pub command: Vec<OsString>,
    /// What that process needs to make its service.
    pub payload: Value,
}

/// Where a service runs.
#[derive(Clone)]
pub enum Code {
    /// In a child process, which can be stopped and whose crash costs only its call.
    Program(Program),
    /// In this process, which a crash takes down.
    Here(Arc<dyn Fn() -> Box<dyn Service + Send> + Send + Sync>),
}

/// All that it takes to start a service, or to start it again.
#[derive(Clone)]
pub struct Launch {
    /// What to start.
    pub code: Code,
    /// For large values on their way to the child and back. Children's folders lie beside the files.
    pub files: FilePool,
    /// The limit for math libraries, if there is one.
    pub threads: Option<usize>,
    /// See [`hash_seed`].
    pub hash_seed: String,
    /// How many processes make up the service.
    pub processes: usize,
}

impl Launch {
    /// A launch whose children get this process's hash seed.
    pub fn new(code: Code, files: FilePool, threads: Option<usize>) -> Self {
        Self { code, files, threads, hash_seed: hash_seed(), processes: 1 }
    }

    /// Sets the environment of a child that has `folder` to itself.
    pub(super) fn set_environment(&self, command: &mut Command, folder: &Path) {
        command.env(PARENT, std::process::id().to_string()).env(FOLDER, folder);
        if let Some(threads) = self.threads {
            command.envs(THREAD_LIMITS.map(|name| (name, threads.to_string())));
        }
        command.env("PYTHONHASHSEED", &self.hash_seed);
    }
}

/// The `PYTHONHASHSEED` for children, so that a Python set has the same order in every worker.
pub fn hash_seed() -> String {
    // 6640 is not the user's choice: Dask sets it in the process that starts its workers.
    std::env::var("PYTHONHASHSEED").ok().filter(|seed| seed != "6640").unwrap_or("0".into())
}

/// Fails unless a client can be so many `processes`, with these `devices` to share out.
pub fn check_processes(processes: usize, devices: usize) -> Result<()> {
    const MOST: usize = 256;
    if !(1..=MOST).contains(&processes) {
        return Err(Error::Invalid(format!("processes must be from 1 to {MOST}, not {processes}")));
    }
    if devices > 1 && devices < processes {
        let why = format!(
            "{processes} processes need one device each, or one name for all, not {devices}"
        );
        return Err(Error::Invalid(why));
    }
    Ok(())
}

/// Fails unless `threads` can be a limit for math libraries.
pub fn check_threads(threads: usize) -> Result<()> {
    match threads {
        0 => Err(Error::Invalid("threads must be at least 1".into())),
        _ => Ok(()),
    }
}
