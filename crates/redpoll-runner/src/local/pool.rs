//! Children that take calls from one queue. The caller's polls drive them; there is no thread.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use redpoll_sys::IoContext;
use redpoll_sys::notice::Notify;
use redpoll_tensor::Value;
use redpoll_tensor::file_pool::FilePool;
use redpoll_worker::ServiceOptions;
use redpoll_worker::child::{Code, Launch, StagedValue};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tempfile::TempDir;

use crate::simulation::{ClientProcess, ProcessEvent, StartTimes, overdue_notice};
use crate::{Call, Error, Job, Reply, Result, Session};

/// How often a silent child is checked for life.
const LIFE_CHECK: Duration = Duration::from_millis(100);

pub(super) struct Pool {
    workers: Vec<PoolWorker>,
    queue: VecDeque<Call>,
    replies: VecDeque<Reply>,
    /// The encoding of each shared value that is still in use.
    staged: Vec<(Weak<Value>, Arc<StagedValue>)>,
    start_times: StartTimes,
    /// Whether calls have been made. From then on, no call waits for a process while another is free.
    has_begun: bool,
    notify: Notify,
    last_life_check: Instant,
    process: u32,
    files: FilePool,
    scratch: TempDir,
}

struct PoolWorker {
    process: ClientProcess,
    call: Option<Call>,
    /// The start time of the process, once it has been reported as overdue.
    overdue: Option<Instant>,
}

impl PoolWorker {
    /// Since when it has been starting, unless that has been reported as overdue.
    fn awaited_since(&self) -> Option<Instant> {
        self.process.starting_since().filter(|since| self.overdue != Some(*since))
    }
}

impl Pool {
    pub(super) fn start(
        job: Job,
        devices: Vec<String>,
        threads: usize,
        processes: usize,
    ) -> Result<Self> {
        let program = job.hooks.app.program().map_err(Error::Start)?;
        let scratch = TempDir::new_in(&job.scratch).cannot("make a folder in", &job.scratch)?;
        let files = FilePool::new(scratch.path());
        let launch = Launch {
            processes,
            ..Launch::new(Code::Program(program), files.clone(), Some(threads))
        };
        let workers = devices.into_iter().map(|device| {
            let options = ServiceOptions { dir: job.dir.clone(), device, ..<_>::default() };
            let process =
                ClientProcess::start(launch.clone(), options, job.opening.clone(), job.deadline)?;
            Ok(PoolWorker { process, call: None, overdue: None })
        });
        Ok(Self {
            workers: workers.collect::<Result<_>>()?,
            queue: VecDeque::new(),
            replies: VecDeque::new(),
            staged: Vec::new(),
            start_times: StartTimes::default(),
            has_begun: false,
            notify: job.notify,
            last_life_check: Instant::now(),
            process: std::process::id(),
            files,
            scratch,
        })
    }

    /// Gives queued calls to idle workers.
    fn dispatch(&mut self) -> Result<()> {
        for worker in self.workers.iter_mut().filter(|worker| worker.process.is_idle()) {
            let Some(call) = self.queue.pop_front() else { break };
            self.staged.retain(|(value, _)| value.strong_count() > 0);
            let is_its =
                |(value, _): &&(Weak<Value>, _)| value.as_ptr() == Arc::as_ptr(&call.shared);
            let shared = match self.staged.iter().find(is_its) {
                Some((_, staged)) => Arc::clone(staged),
                None => {
                    let staged = Arc::new(StagedValue::new(&call.shared, &self.files)?);
                    self.staged.push((Arc::downgrade(&call.shared), staged.clone()));
                    staged
                }
            };
            worker.process.call(&call.target, call.function, call.argument.clone(), shared)?;
            worker.call = Some(call);
        }
        Ok(())
    }

    /// Waits up to `wait` for a child to do something, and deals with all that have.
    fn step(&mut self, wait: Duration) -> Result<()> {
        self.dispatch()?;
        // Each process has a socket, since one that is gone has been replaced.
        let sockets = self.workers.iter().filter_map(|worker| worker.process.socket());
        let mut sockets: Vec<_> =
            sockets.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        // A signal ends the wait early, with nothing readable.
        let _ = poll(&mut sockets, Timespec::try_from(wait.min(LIFE_CHECK)).ok().as_ref());
        let readable: Vec<_> = sockets.iter().map(|socket| !socket.revents().is_empty()).collect();

        let now = Instant::now();
        let checks_all = now - self.last_life_check >= LIFE_CHECK;
        for (worker, is_readable) in self.workers.iter_mut().zip(readable) {
            if !is_readable && !checks_all && !worker.process.time_left(now).is_zero() {
                continue;
            }
            match worker.process.poll(Duration::ZERO)? {
                Some(ProcessEvent::Started(since)) => self.start_times.add(since),
                Some(ProcessEvent::Answered { began, outcome, is_first }) => {
                    let (began, at) = (Some(began), Instant::now());
                    self.replies.extend(worker.call.take().map(|call| Reply {
                        call,
                        outcome,
                        began,
                        at,
                        origin: <_>::default(),
                        is_first,
                    }));
                }
                None => {}
            }
        }
        if checks_all {
            self.last_life_check = now;
            self.report_slow_starts();
        }
        // The workers go on while the caller deals with their replies.
        self.dispatch()
    }

    fn report_slow_starts(&mut self) {
        let others_work = self.workers.iter().any(|it| it.process.starting_since().is_none());
        for worker in &mut self.workers {
            if let Some(since) =
                worker.awaited_since().filter(|at| self.start_times.is_overdue(*at))
            {
                worker.overdue = Some(since);
                (self.notify)(&overdue_notice("a new process", since, others_work));
            }
        }
    }

    /// The first calls wait for all processes, so that their round's time is not that of starting.
    fn is_ready(&self) -> bool {
        self.has_begun || self.workers.iter().all(|worker| worker.awaited_since().is_none())
    }
}

impl Session for Pool {
    fn ready(&mut self, _: &[Call], wait: Duration) -> Result<bool> {
        self.step(if self.is_ready() { Duration::ZERO } else { wait })?;
        self.has_begun = self.is_ready();
        Ok(self.has_begun)
    }

    fn submit(&mut self, call: Call) -> Result<()> {
        self.queue.push_back(call);
        Ok(())
    }

    fn poll(&mut self, wait: Duration) -> Result<Option<Reply>> {
        if self.replies.is_empty() {
            self.step(wait)?;
        }
        Ok(self.replies.pop_front())
    }

    fn cancel(&mut self, unwanted: &dyn Fn(&Call) -> bool) -> Result<()> {
        self.queue.retain(|call| !unwanted(call));
        self.replies.retain(|reply| !unwanted(&reply.call));
        for worker in &mut self.workers {
            if worker.call.take_if(|call| unwanted(call)).is_some() {
                worker.process.cancel()?;
            }
        }
        Ok(())
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if std::process::id() != self.process {
            // A fork leaves the workers and their files to its parent.
            self.scratch.disable_cleanup(true);
            std::mem::forget(std::mem::take(&mut self.workers));
        }
        self.workers.iter_mut().for_each(|worker| worker.process.dismiss());
    }
}
