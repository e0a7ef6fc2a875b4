//! Runs functions on this machine.

mod functions;
mod inline;
mod pool;

pub use functions::LocalFunctions;

use redpoll_worker::child::{check_threads, refuse_while_loading};
use redpoll_worker::hardware;

use crate::sealed::Sealed;
use crate::{Job, Result, Runner, Session};

/// Executes functions in processes on this machine: by default, as many as keep the cores busy.
#[derive(Clone, Debug)]
pub struct LocalRunner {
    workers: Option<usize>,
    threads: usize,
    devices: Vec<String>,
}

impl Default for LocalRunner {
    fn default() -> Self {
        Self { workers: None, threads: 1, devices: Vec::new() }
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

    fn count(&self) -> usize {
        self.workers.unwrap_or_else(|| match self.devices.len() {
            0 => (hardware::cores() / self.threads).max(1),
            devices => devices,
        })
    }

    fn device_of(&self, worker: usize) -> &str {
        worker.checked_rem(self.devices.len()).map_or("cpu", |index| &self.devices[index])
    }
}

impl Sealed for LocalRunner {}

impl Runner for LocalRunner {
    fn check(&self) -> Result<()> {
        check_threads(self.threads)?;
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
        let devices =
            (0..workers.min(job.width.max(1))).map(|worker| self.device_of(worker).to_owned());
        Ok(Box::new(pool::Pool::start(job, devices.collect(), self.threads)?))
    }

    fn device(&self) -> &str {
        self.device_of(0)
    }
}
