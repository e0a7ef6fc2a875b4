//! Children that take calls from one queue. The caller's polls drive them; there is no thread.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use redpoll_sys::IoContext;
use redpoll_sys::notice::Notify;
use redpoll_tensor::Value;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tempfile::TempDir;

use crate::child::{Child, Event, GRACE, Launch, Parcel};
use crate::gather::LONGEST_LOOK;
use crate::start_times::{StartTimes, overdue_notice};
use crate::{Call, Error, Fault, Job, Outcome, Place, Reply, Result, Session};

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
    deadline: Option<Duration>,
    start_times: StartTimes,
    /// Whether calls have been made. From then on, no call waits for a process while another is free.
    has_begun: bool,
    notify: Notify,
    last_pulse: Instant,
    last_turn: Instant,
    process: u32,
    scratch: TempDir,
}

struct Worker {
    child: Child,
    place: Place,
    state: State,
}

enum State {
    Starting {
        crashed_before: bool,
        since: Instant,
        is_overdue: bool,
    },
    Idle,
    Busy {
        call: Call,
        began: Instant,
        /// Where the deadline counts from: `began`, or later if the job has been suspended since.
        timed_from: Instant,
    },
}

impl State {
    fn starting(crashed_before: bool) -> Self {
        Self::Starting { crashed_before, since: Instant::now(), is_overdue: false }
    }
}

impl Pool {
    pub(super) fn start(job: Job<'_>, devices: Vec<String>, threads: usize) -> Result<Self> {
        let program = (job.program)().map_err(Error::Start)?;
        let scratch = TempDir::new_in(&job.scratch).cannot("make a folder in", &job.scratch)?;
        let launch = Launch::new(program, scratch.path().to_owned(), Some(threads));
        let workers = devices.into_iter().map(|device| {
            let state = State::starting(false);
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
            deadline: job.deadline,
            start_times: StartTimes::default(),
            has_begun: false,
            notify: job.notify,
            last_pulse: Instant::now(),
            last_turn: Instant::now(),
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
            let now = Instant::now();
            worker.state = State::Busy { call, began: now, timed_from: now };
        }
        Ok(())
    }

    /// Waits up to `wait` for a child to do something, and deals with all that have.
    fn turn(&mut self, wait: Duration) -> Result<()> {
        self.dispatch()?;
        // An answer that was given by now is read below, however long this process is held up.
        let now = Instant::now();
        self.discount_a_pause(now);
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
            } else if !readable {
                self.on_silence(place, now)?;
            }
        }
        // The workers go on while the caller deals with their replies.
        self.dispatch()
    }

    /// Keeps a long gap between two turns from counting against the running calls' deadlines, since
    /// the whole job may have been suspended, children included.
    fn discount_a_pause(&mut self, now: Instant) {
        let pause =
            (now - std::mem::replace(&mut self.last_turn, now)).saturating_sub(LONGEST_LOOK);
        for worker in &mut self.workers {
            if let State::Busy { timed_from, .. } = &mut worker.state {
                *timed_from = now.min(*timed_from + pause);
            }
        }
    }

    fn on_event(&mut self, place: usize, event: Event) -> Result<()> {
        let before = std::mem::replace(&mut self.workers[place].state, State::Idle);
        let ended = self.workers[place].child.is_killed();
        let starting = matches!(before, State::Starting { .. });
        match (before, event) {
            (State::Starting { .. }, Event::Answered(Err(fault))) => {
                return Err(Error::Start(fault));
            }
            (State::Starting { crashed_before: true, .. }, Event::Ended(how)) => {
                return Err(Error::Start(Fault::crashed_twice(&how)));
            }
            (State::Starting { since, .. }, Event::Answered(_)) => self.start_times.add(since),
            (State::Busy { call, began, .. }, event) => {
                let (outcome, began) = (Outcome::from(event), Some(began));
                self.replies.push_back(Reply { call, outcome, began, at: Instant::now() });
            }
            (State::Starting { .. } | State::Idle, _) => {}
        }
        if ended {
            self.restart(place, starting)?;
        }
        Ok(())
    }

    /// Cuts off a call that has had its time, and reports a start that takes too long.
    fn on_silence(&mut self, place: usize, now: Instant) -> Result<()> {
        match (&mut self.workers[place].state, self.deadline) {
            (State::Busy { timed_from, .. }, Some(deadline)) if now - *timed_from >= deadline => {
                self.workers[place].child.kill();
                return self.on_event(place, Event::Answered(Err(Fault::missed(deadline))));
            }
            (State::Starting { since, is_overdue: is_overdue @ false, .. }, _)
                if self.start_times.is_overdue(*since) =>
            {
                *is_overdue = true;
                let since = *since;
                let others_work = self.states().any(|it| !matches!(it, State::Starting { .. }));
                (self.notify)(&overdue_notice("a new process", since, others_work));
            }
            _ => {}
        }
        Ok(())
    }

    fn states(&self) -> impl Iterator<Item = &State> {
        self.workers.iter().map(|worker| &worker.state)
    }

    /// The first calls wait for all processes, so that their round's time is not that of starting.
    fn is_ready(&self) -> bool {
        let is_awaited = |state: &State| matches!(state, State::Starting { is_overdue: false, .. });
        self.has_begun || !self.states().any(is_awaited)
    }

    fn restart(&mut self, place: usize, crashed_before: bool) -> Result<()> {
        let worker = &mut self.workers[place];
        // The old one frees its memory first.
        worker.child.kill();
        worker.child = Child::spawn(&self.launch, Some((&worker.place, &self.opening)))?;
        worker.state = State::starting(crashed_before);
        Ok(())
    }
}

impl Session for Pool {
    fn simulates(&self) -> bool {
        true
    }

    fn ready(&mut self, _: &[Call], wait: Duration) -> Result<bool> {
        self.turn(if self.is_ready() { Duration::ZERO } else { wait })?;
        self.has_begun = self.is_ready();
        Ok(self.has_begun)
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
            if matches!(self.workers[place].state, State::Busy { .. }) {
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
        self.workers.iter_mut().for_each(|worker| worker.child.dismiss());
        let end = Instant::now() + GRACE;
        for worker in &self.workers {
            worker.child.wait_for_exit(end.saturating_duration_since(Instant::now()));
        }
    }
}
