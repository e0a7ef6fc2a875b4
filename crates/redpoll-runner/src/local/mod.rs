//! Runs functions on this machine.

mod functions;
mod inline;
mod pool;

pub use functions::LocalFunctions;

use redpoll_worker::child::{check_processes, check_threads, refuse_while_loading};
use redpoll_worker::hardware;

use crate::sealed::Sealed;
use crate::{Error, Job, Result, Runner, Session};

/// Executes functions in processes on this machine: by default, as many as keep the cores busy.
#[derive(Clone, Debug)]
pub struct LocalRunner {
    workers: Option<usize>,
    threads: usize,
    devices: Vec<String>,
    processes: usize,
}

impl Default for LocalRunner {
    fn default() -> Self {
        Self { workers: None, threads: 1, devices: Vec::new(), processes: 1 }
    }
}

impl LocalRunner {
    /// Sets how many processes there are. With 0, functions run in this one, where a debugger works.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers: Some(workers), ..self }
    }

    /// Sets the threads of each process's math libraries; 1 by default. Their sums depend on it.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Deals `devices` out to the processes. By default there is then one for each.
    pub fn devices(self, devices: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { devices: devices.into_iter().map(Into::into).collect(), ..self }
    }

    /// Makes each worker so many processes, with the environment that `torchrun` gives. Each runs the hooks.
    pub fn processes(self, processes: usize) -> Self {
        Self { processes, ..self }
    }

    fn count(&self) -> usize {
        self.workers.unwrap_or_else(|| match self.devices.len() {
            0 => (hardware::cores() / self.threads / self.processes.max(1)).max(1),
            devices => (devices / self.processes.max(1)).max(1),
        })
    }

    fn device_of(&self, process: usize) -> &str {
        process.checked_rem(self.devices.len()).map_or("cpu", |index| &self.devices[index])
    }

    /// The devices of a worker's processes, with commas between them unless one stands for all.
    fn devices_of(&self, worker: usize) -> String {
        let count = if self.devices.len() > 1 { self.processes } else { 1 };
        let devices: Vec<_> =
            (0..count).map(|rank| self.device_of(worker * count + rank)).collect();
        devices.join(",")
    }
}

impl Sealed for LocalRunner {}

impl Runner for LocalRunner {
    fn check(&self) -> Result<()> {
        check_threads(self.threads)?;
        check_processes(self.processes, self.devices.len())?;
        if self.processes > 1 && self.workers == Some(0) {
            let why =
                "with 0 workers a client runs in this process, so it can't have several processes";
            return Err(Error::Invalid(why.into()));
        }
        Ok(refuse_while_loading()?)
    }

    fn simulates(&self) -> bool {
        true
    }

    fn start(&self, job: Job) -> Result<Box<dyn Session>> {
        let workers = self.count();
        if workers == 0 {
            return Ok(Box::new(inline::Inline::start(job, self.device().into(), self.threads)?));
        }
        let devices = (0..workers.min(job.width.max(1))).map(|worker| self.devices_of(worker));
        Ok(Box::new(pool::Pool::start(job, devices.collect(), self.threads, self.processes)?))
    }

    fn device(&self) -> &str {
        self.device_of(0)
    }
}
