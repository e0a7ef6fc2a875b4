//! Children that take calls from one queue. The caller's polls drive them; there is no thread.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use redpoll_tensor::{IoContext, Value};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tempfile::TempDir;

use crate::child::{Child, Event, GRACE, Launch, Parcel};
use crate::{Call, Error, Fault, Job, Place, Reply, Result, Session};

/// How often a silent child is checked for life.
const PULSE: Duration = Duration::from_millis(100);

pub(super) struct Pool {
    workers: Vec<Worker>,
    launch: Launch,
    opening: Value,
    queue: VecDeque<Call>,
    replies: VecDeque<Reply>,
    /// The file of each shared value that is still in use.
    staged: Vec<(Weak<Value>, Parcel)>,
    last_pulse: Instant,
    process: u32,
    scratch: TempDir,
}

struct Worker {
    child: Child,
    place: Place,
    state: State,
}

enum State {
    Starting { crashed_before: bool },
    Idle,
    Busy(Call, Instant),
}

impl Pool {
    pub(super) fn start(job: Job<'_>, devices: Vec<String>, threads: usize) -> Result<Self> {
        let program = (job.program)().map_err(Error::Start)?;
        let scratch = TempDir::new_in(&job.scratch).cannot("make a folder in", &job.scratch)?;
        let launch = Launch::new(program, scratch.path().to_owned(), Some(threads));
        let workers = devices.into_iter().map(|device| {
            let state = State::Starting { crashed_before: false };
            let place = Place { dir: job.dir.clone(), device, ..Place::default() };
            Ok(Worker { child: Child::spawn(&launch, Some((&place, &job.opening)))?, place, state })
        });
        Ok(Self {
            workers: workers.collect::<Result<_>>()?,
            launch,
            opening: job.opening,
            queue: VecDeque::new(),
            replies: VecDeque::new(),
            staged: Vec::new(),
            last_pulse: Instant::now(),
            process: std::process::id(),
            scratch,
        })
    }

    /// Gives queued calls to idle workers.
    fn dispatch(&mut self) -> Result<()> {
        for worker in self.workers.iter_mut().filter(|worker| matches!(worker.state, State::Idle)) {
            let Some(call) = self.queue.pop_front() else { break };
            self.staged.retain(|(value, _)| value.strong_count() > 0);
            let known = self
                .staged
                .iter()
                .position(|(value, _)| value.as_ptr() == Arc::as_ptr(&call.shared));
            let place = known.unwrap_or(self.staged.len());
            if known.is_none() {
                self.staged.push((Arc::downgrade(&call.shared), self.launch.stage(&call.shared)?));
            }
            worker.child.call(
                &call.target,
                call.function,
                &call.argument,
                Some(&self.staged[place].1),
            )?;
            worker.state = State::Busy(call, Instant::now());
        }
        Ok(())
    }

    /// Waits up to `wait` for a child to do something, and deals with all that have.
    fn turn(&mut self, wait: Duration) -> Result<()> {
        self.dispatch()?;
        let sockets = self.workers.iter().map(|worker| worker.child.socket());
        let mut sockets: Vec<_> =
            sockets.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        // A signal ends the wait early, with nothing readable.
        let _ = poll(&mut sockets, Timespec::try_from(wait.min(PULSE)).ok().as_ref());
        let readable: Vec<_> = sockets.iter().map(|socket| !socket.revents().is_empty()).collect();

        let pulse = self.last_pulse.elapsed() >= PULSE;
        if pulse {
            self.last_pulse = Instant::now();
        }
        for (place, readable) in readable.into_iter().enumerate() {
            let child = &mut self.workers[place].child;
            let event = match readable {
                true => child.on_readable(),
                false => (pulse && child.has_exited()).then(|| child.end()),
            };
            if let Some(event) = event {
                self.on_event(place, event)?;
            }
        }
        // The workers go on while the caller deals with their replies.
        self.dispatch()
    }

    fn on_event(&mut self, place: usize, event: Event) -> Result<()> {
        let before = std::mem::replace(&mut self.workers[place].state, State::Idle);
        let ended = matches!(event, Event::Ended(_));
        let starting = matches!(before, State::Starting { .. });
        match (before, event) {
            (State::Starting { .. }, Event::Answered(Err(fault))) => {
                return Err(Error::Start(fault));
            }
            (State::Starting { crashed_before: true }, Event::Ended(how)) => {
                return Err(Error::Start(Fault::crashed_twice(&how)));
            }
            (State::Busy(call, began), event) => {
                self.replies.push_back(Reply {
                    call,
                    outcome: event.into(),
                    began: Some(began),
                    at: Instant::now(),
                });
            }
            (State::Starting { .. } | State::Idle, _) => {}
        }
        if ended {
            self.restart(place, starting)?;
        }
        Ok(())
    }

    fn restart(&mut self, place: usize, crashed_before: bool) -> Result<()> {
        let worker = &mut self.workers[place];
        // The old one frees its memory first.
        worker.child.kill();
        worker.child = Child::spawn(&self.launch, Some((&worker.place, &self.opening)))?;
        worker.state = State::Starting { crashed_before };
        Ok(())
    }
}

impl Session for Pool {
    fn ready(&mut self, _: &[Call], wait: Duration) -> Result<bool> {
        let idle =
            |pool: &Self| pool.workers.iter().all(|worker| matches!(worker.state, State::Idle));
        self.turn(if idle(self) { Duration::ZERO } else { wait })?;
        Ok(idle(self))
    }

    fn submit(&mut self, call: Call) -> Result<()> {
        self.queue.push_back(call);
        Ok(())
    }

    fn poll(&mut self, wait: Duration) -> Result<Option<Reply>> {
        if self.replies.is_empty() {
            self.turn(wait)?;
        }
        Ok(self.replies.pop_front())
    }

    fn cancel(&mut self) -> Result<()> {
        self.queue.clear();
        self.replies.clear();
        for place in 0..self.workers.len() {
            if matches!(self.workers[place].state, State::Busy(..)) {
                self.restart(place, false)?;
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
            std::mem::forget((std::mem::take(&mut self.workers), std::mem::take(&mut self.staged)));
            return;
        }
        self.workers.retain(|worker| matches!(worker.state, State::Idle));
        self.workers.iter().for_each(|worker| worker.child.dismiss());
        let end = Instant::now() + GRACE;
        for worker in &self.workers {
            worker.child.wait_for_exit(end.saturating_duration_since(Instant::now()));
        }
    }
}
