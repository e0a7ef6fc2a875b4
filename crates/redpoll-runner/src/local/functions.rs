//! Children that any thread can borrow for one call of a function.

use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use redpoll_sys::process::lock;
use redpoll_sys::{IoContext, interrupt};
use redpoll_tensor::file_pool::FilePool;
use redpoll_tensor::{Device, Value};
use redpoll_worker::child::{Code, Launch, Supervisor};
use redpoll_worker::functions::Invocation;
use redpoll_worker::{Outcome, hardware};
use tempfile::TempDir;

use super::LocalRunner;
use crate::{Error, Result, Runner};

/// Calls an app's functions on this machine. A process starts when it is first needed.
pub struct LocalFunctions {
    /// The idle processes, each with its device. The one that was used last is at the end, and is taken first.
    idle: Mutex<Vec<(Supervisor, String)>>,
    returned: Condvar,
    workers: usize,
    process: u32,
    scratch: TempDir,
}

impl LocalFunctions {
    /// Uses the processes of `runner`. If it has none, `code` runs in this process.
    pub fn new(runner: &LocalRunner, code: Code) -> Result<Self> {
        runner.check()?;
        let scratch =
            TempDir::with_prefix("redpoll-").cannot("make a folder in", &std::env::temp_dir())?;
        let workers = runner.count();
        let launch = Launch::new(code, FilePool::new(scratch.path()), Some(runner.threads));
        let idle = (0..workers.max(1))
            .rev()
            .map(|worker| (Supervisor::new(launch.clone()), runner.device_of(worker).to_owned()));
        let (idle, process) = (Mutex::new(idle.collect()), std::process::id());
        Ok(Self { idle, returned: Condvar::new(), workers, process, scratch })
    }

    /// How many calls can be under way.
    pub fn width(&self) -> usize {
        self.workers.max(1)
    }

    /// Whether calls are made in this process.
    pub fn is_here(&self) -> bool {
        self.workers == 0
    }

    /// Waits for a process, and has it answer `invocation`: on `device`, or else on its own.
    pub fn invoke(&self, mut invocation: Invocation, device: Option<Device>) -> Result<Value> {
        if self.process != std::process::id() {
            return Err(Error::Invalid("a runner's processes can't be used after a fork".into()));
        }
        if let Some(device) = device.filter(|device| *device != Device::CPU) {
            device.check_among(&hardware::devices([]), "this machine")?;
        }

        let (mut service, own) = loop {
            let tick = Duration::from_millis(50);
            let idle =
                self.returned.wait_timeout_while(lock(&self.idle), tick, |idle| idle.is_empty());
            if let Some(taken) = idle.unwrap_or_else(PoisonError::into_inner).0.pop() {
                break taken;
            }
            interrupt::check()?;
        };
        invocation.device = device.map_or_else(|| own.clone(), Device::in_torch);
        let result = perform(&mut service, invocation);
        lock(&self.idle).push((service, own));
        self.returned.notify_one();
        result
    }
}

fn perform(service: &mut Supervisor, invocation: Invocation) -> Result<Value> {
    if !service.is_idle() {
        service.load(&mut || true)?.map(Outcome::into_started).transpose()?;
    }
    let name = invocation.name.clone();
    let outcome = invocation.perform(service, &mut || true)?;
    let result = outcome.ok_or(redpoll_sys::Error::Interrupted)?.into_result(&name)?;
    // The result's file would be removed with the runner's folder.
    Ok(result.loaded()?)
}

impl Drop for LocalFunctions {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            // A fork leaves the processes and their files to its parent.
            self.scratch.disable_cleanup(true);
            std::mem::forget(std::mem::take(&mut self.idle));
        }
    }
}
