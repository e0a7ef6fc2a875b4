//! Carries a job's messages as the tasks of a scheduler such as Dask's, each pinned to its worker.
//!
//! A scheduler keeps a task until its client releases it or is gone. So the task that prepared a
//! host also keeps that host alive, and no host outlives a killed run.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use redpoll_worker::Fault;

use super::{ClusterLink, Delivery};

/// A worker that is paused, as for lack of memory, counts as gone after this time.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// The number of a task among those of one job.
pub type ClusterTaskId = u64;

/// The calls that a [`TaskLink`] makes on a scheduler. Dropping it releases all tasks.
pub trait TaskScheduler: Send {
    /// Each worker's name, and whether it is running and not paused.
    fn workers(&mut self) -> Result<Vec<(String, bool)>, Fault>;

    /// Starts a task that gives `message` to the `prepare` of the member's host.
    fn prepare(&mut self, task: ClusterTaskId, member: &str, message: &[u8]) -> Result<(), Fault>;

    /// Sets the value that tasks share from now on.
    fn share(&mut self, shared: &[u8]) -> Result<(), Fault>;

    /// Starts a task that gives `message` to the host's `perform`, and the shared value if needed.
    fn perform(
        &mut self,
        task: ClusterTaskId,
        member: &str,
        message: &[u8],
        needs_shared: bool,
    ) -> Result<(), Fault>;

    /// A task that has ended, if one does within `wait`. It may have been released since.
    fn next_ended(&mut self, wait: Duration) -> Result<Option<ClusterTaskId>, Fault>;

    /// What came of a task that has ended. The task stays on its worker.
    fn take_answer(&mut self, task: ClusterTaskId) -> Result<Delivery, Fault>;

    /// Stops a task, or frees its result. A second release does nothing.
    fn release(&mut self, task: ClusterTaskId) -> Result<(), Fault>;
}

/// Tracks which workers are present, which task each has to answer, and which tasks keep hosts alive.
pub struct TaskLink<S> {
    scheduler: S,
    last_task: ClusterTaskId,
    /// When each worker was last seen running.
    last_running: HashMap<String, Instant>,
    /// The task whose answer each member owes.
    awaited: HashMap<String, ClusterTaskId>,
    /// Each member's `prepare` tasks, oldest first. Its host ends once all are released.
    keep_alive: HashMap<String, Vec<ClusterTaskId>>,
}

impl<S: TaskScheduler> TaskLink<S> {
    /// A link that has no tasks yet.
    pub fn new(scheduler: S) -> Self {
        let (last_running, awaited, keep_alive) = Default::default();
        Self { scheduler, last_task: 0, last_running, awaited, keep_alive }
    }

    fn members_at(&mut self, now: Instant) -> Result<Vec<String>, Fault> {
        let seen = self.scheduler.workers()?.into_iter().filter_map(|(name, is_running)| {
            let last = if is_running { now } else { *self.last_running.get(&name)? };
            Some((name, last))
        });
        self.last_running = seen.collect();
        let present = self.last_running.iter().filter(|(_, last)| now - **last < LONGEST_PAUSE);
        let mut members: Vec<_> = present.map(|(name, _)| name.clone()).collect();
        members.sort_unstable();
        Ok(members)
    }

    fn new_task(&mut self, member: &str) -> ClusterTaskId {
        self.last_task += 1;
        self.awaited.insert(member.into(), self.last_task);
        self.last_task
    }

    fn release_all(&mut self, tasks: impl IntoIterator<Item = ClusterTaskId>) -> Result<(), Fault> {
        tasks.into_iter().try_for_each(|task| self.scheduler.release(task))
    }
}

impl<S: TaskScheduler> ClusterLink for TaskLink<S> {
    fn members(&mut self) -> Result<Vec<String>, Fault> {
        self.members_at(Instant::now())
    }

    fn prepare(&mut self, member: &str, message: &[u8]) -> Result<(), Fault> {
        let task = self.new_task(member);
        self.keep_alive.entry(member.into()).or_default().push(task);
        self.scheduler.prepare(task, member, message)
    }

    fn share(&mut self, shared: &[u8]) -> Result<(), Fault> {
        self.scheduler.share(shared)
    }

    fn perform(&mut self, member: &str, message: &[u8], needs_shared: bool) -> Result<(), Fault> {
        let task = self.new_task(member);
        self.scheduler.perform(task, member, message, needs_shared)
    }

    fn receive(&mut self, wait: Duration) -> Result<Option<(String, Delivery)>, Fault> {
        let Some(task) = self.scheduler.next_ended(wait)? else { return Ok(None) };
        // A task that nobody awaits has been recalled.
        let Some((member, _)) = self.awaited.extract_if(|_, owed| *owed == task).next() else {
            return Ok(None);
        };
        let delivery = self.scheduler.take_answer(task)?;
        let keep_alive = self.keep_alive.entry(member.clone()).or_default();
        let unneeded = match keep_alive.iter().position(|kept| *kept == task) {
            None => vec![task],
            // The host has seen this task, so it no longer needs the earlier ones.
            Some(index) if delivery.is_ok() => keep_alive.drain(..index).collect(),
            Some(_) => Vec::new(),
        };
        self.release_all(unneeded)?;
        Ok(Some((member, delivery)))
    }

    fn recall(&mut self, member: &str, is_gone: bool) -> Result<(), Fault> {
        let keep_alive = if is_gone { self.keep_alive.remove(member) } else { None };
        let awaited = self.awaited.remove(member);
        self.release_all(awaited.into_iter().chain(keep_alive.unwrap_or_default()))
    }
}
