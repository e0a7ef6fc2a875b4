//! A child that acts as one simulated client after another.
//!
//! It is replaced when it crashes or is cut off, and each call gets the whole deadline from its own start.

use std::collections::HashSet;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use redpoll_tensor::Value;
use redpoll_worker::child::{Activity, Launch, StagedValue, Supervisor};
use redpoll_worker::stages::{HookCall, Stages};
use redpoll_worker::{Fault, Outcome, ServiceOptions};

use crate::{Error, LONGEST_POLL, Result};

pub(crate) struct ClientProcess {
    supervisor: Supervisor,
    options: ServiceOptions,
    opening: Value,
    deadline: Option<Duration>,
    stages: Stages,
    state: ProcessState,
    last_poll: Instant,
    /// The functions that the child has been called with.
    called: HashSet<String>,
}

enum ProcessState {
    Starting {
        since: Instant,
        crashed_before: bool,
    },
    Idle,
    Busy {
        client: String,
        argument: Value,
        shared: Arc<StagedValue>,
        began: Instant,
        is_first: bool,
        /// Where the deadline counts from: `began`, or later if the job has been suspended since.
        timed_from: Instant,
    },
}

pub(crate) enum ProcessEvent {
    /// The start that began at this time is complete.
    Started(Instant),
    /// The call that `began` at this time has ended. It `is_first` as in [`Reply`](crate::Reply).
    Answered { began: Instant, outcome: Outcome, is_first: bool },
}

impl ClientProcess {
    pub(crate) fn start(
        launch: Launch,
        options: ServiceOptions,
        opening: Value,
        deadline: Option<Duration>,
    ) -> Result<Self> {
        let (supervisor, stages) = (Supervisor::new(launch), Stages::default());
        let (state, last_poll, called) = (ProcessState::Idle, Instant::now(), HashSet::new());
        let mut process =
            Self { supervisor, options, opening, deadline, stages, state, last_poll, called };
        process.restart(false).map(|()| process)
    }

    fn restart(&mut self, crashed_before: bool) -> Result<()> {
        self.called.clear();
        self.supervisor.begin_loading()?;
        self.supervisor.begin_preparing(&self.options, &self.opening)?;
        self.state = ProcessState::Starting { since: Instant::now(), crashed_before };
        Ok(())
    }

    pub(crate) fn is_idle(&self) -> bool {
        matches!(self.state, ProcessState::Idle)
    }

    /// Since when it has been starting, if it is.
    pub(crate) fn starting_since(&self) -> Option<Instant> {
        if let ProcessState::Starting { since, .. } = self.state { Some(since) } else { None }
    }

    pub(crate) fn socket(&self) -> Option<BorrowedFd<'_>> {
        self.supervisor.socket()
    }

    /// Begins a call. The process must be idle.
    pub(crate) fn call(
        &mut self,
        client: &str,
        function: &str,
        argument: Value,
        shared: Arc<StagedValue>,
    ) -> Result<()> {
        self.supervisor.begin_call(client, function, argument.clone(), Some(&shared))?;
        let now = Instant::now();
        self.state = ProcessState::Busy {
            client: client.into(),
            argument,
            shared,
            began: now,
            is_first: self.called.insert(function.into()),
            timed_from: now,
        };
        Ok(())
    }

    /// Ends the call that is under way, and starts a new child.
    pub(crate) fn cancel(&mut self) -> Result<()> {
        self.restart(false)
    }

    /// How long the call that is under way may still take.
    pub(crate) fn time_left(&self, now: Instant) -> Duration {
        match (&self.state, self.deadline) {
            (ProcessState::Busy { timed_from, .. }, Some(deadline)) => {
                deadline.saturating_sub(now.saturating_duration_since(*timed_from))
            }
            _ => Duration::MAX,
        }
    }

    /// What happens next, if that is within `wait`. Fails if the app can't start.
    pub(crate) fn poll(&mut self, wait: Duration) -> Result<Option<ProcessEvent>> {
        // An answer that was given by now is read below, however long this process is held up.
        let now = Instant::now();
        self.discount_a_pause(now);
        let left = self.time_left(now);
        while let Some((activity, outcome)) = self.supervisor.poll(wait.min(left)) {
            if let Some(event) = self.on_outcome(activity, outcome)? {
                return Ok(Some(event));
            }
        }
        let Some(deadline) = self.deadline.filter(|_| left.is_zero()) else { return Ok(None) };
        self.supervisor.stop();
        self.on_outcome(Activity::Calling, Outcome::Raised(Fault::missed(deadline)))
    }

    /// Keeps a long gap between two polls from counting against the deadline, since the whole job may
    /// have been suspended, the child included.
    fn discount_a_pause(&mut self, now: Instant) {
        let pause =
            (now - std::mem::replace(&mut self.last_poll, now)).saturating_sub(LONGEST_POLL);
        if let ProcessState::Busy { timed_from, .. } = &mut self.state {
            *timed_from = now.min(*timed_from + pause);
        }
    }

    fn on_outcome(&mut self, activity: Activity, outcome: Outcome) -> Result<Option<ProcessEvent>> {
        if let (Activity::Loading, Outcome::Returned(_)) = (activity, &outcome) {
            return Ok(None);
        }
        let event = match (std::mem::replace(&mut self.state, ProcessState::Idle), outcome) {
            (ProcessState::Starting { since, .. }, Outcome::Returned(_)) => {
                Some(ProcessEvent::Started(since))
            }
            (ProcessState::Starting { .. }, Outcome::Raised(fault)) => {
                return Err(Error::Start(fault));
            }
            (ProcessState::Starting { crashed_before: true, .. }, Outcome::Crashed(how)) => {
                return Err(Error::Start(Fault::crashed_twice(&how)));
            }
            (ProcessState::Starting { .. }, _) => return self.restart(true).map(|()| None),
            (ProcessState::Busy { client, argument, shared, began, is_first, .. }, outcome) => {
                let (client, argument, state_dir) = (&*client, &argument, &*self.options.dir);
                let call = HookCall { client, argument, shared: shared.value()?, state_dir };
                let outcome = self.stages.apply(&call, outcome);
                Some(ProcessEvent::Answered { began, outcome, is_first })
            }
            (ProcessState::Idle, _) => None,
        };
        if self.supervisor.socket().is_none() {
            self.restart(false)?;
        }
        Ok(event)
    }

    /// See [`Supervisor::dismiss`].
    pub(crate) fn dismiss(&mut self) {
        self.supervisor.dismiss();
    }
}
