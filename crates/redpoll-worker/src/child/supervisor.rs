//! Keeps one service: loads it, prepares it, calls it, and notices when its process is gone.
//!
//! Simulations, real workers and calls of functions all go through this. Work is begun without
//! waiting, and [`Supervisor::poll`] gives each answer in turn.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use redpoll_sys::interrupt;
use redpoll_tensor::{Value, record};

use super::launch::{Code, Launch};
use super::messages::{ChildCall, Preparation, ToChild};
use super::ranks::Ranks;
use super::staged::StagedValue;
use crate::service::INVOKE;
use crate::{CHECK, Outcome, Request, Result, Service, ServiceOptions};

/// How often a wait for the service asks whether its answer is still wanted.
pub const LOOK: Duration = Duration::from_millis(200);
/// The time that an idle child gets to exit by itself.
const GRACE: Duration = Duration::from_secs(3);

/// Says whether to go on waiting. It is asked a few times a second.
pub type IsWanted<'a> = &'a mut dyn FnMut() -> bool;

/// What a service was doing when it answered or crashed.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Activity {
    Idle,
    Loading,
    Preparing,
    Calling,
}

/// A service, which is down until it is loaded. A crash, or a failure to load or prepare, takes it
/// down again. A method's answer is `None` if it was no longer wanted.
pub struct Supervisor {
    launch: Launch,
    child: Option<Ranks>,
    here: Option<Box<dyn Service + Send>>,
    /// What has been begun, and whose answer has not been given out. A service in this process has
    /// answered already.
    begun: VecDeque<(Activity, Option<Outcome>)>,
    /// Until when a child that has been dismissed may take to exit.
    exit_by: Option<Instant>,
}

impl Supervisor {
    /// A supervisor whose service is down until it is loaded.
    pub fn new(launch: Launch) -> Self {
        Self { launch, child: None, here: None, begun: VecDeque::new(), exit_by: None }
    }

    /// A supervisor of the same code, whose service is down.
    pub(crate) fn another(&self) -> Self {
        Self::new(self.launch.clone())
    }

    /// Whether some answer is still to come.
    pub(crate) fn is_busy(&self) -> bool {
        !self.begun.is_empty()
    }

    /// Whether the service can take a call.
    pub fn is_idle(&mut self) -> bool {
        if !self.is_busy() {
            self.child.take_if(|child| child.has_any_exited());
        }
        !self.is_busy() && (self.child.is_some() || self.here.is_some())
    }

    /// The socket that becomes readable when there is something to poll for.
    pub fn socket(&self) -> Option<BorrowedFd<'_>> {
        self.child.as_ref().map(Ranks::socket)
    }

    /// Ends the service at once, with all that it has started.
    pub fn stop(&mut self) {
        (self.child, self.here) = (None, None);
        self.begun.clear();
    }

    /// Lets an idle child begin to exit, so that several can do so side by side before they are dropped.
    pub fn dismiss(&mut self) {
        if self.is_busy() {
            self.stop();
        } else if let Some(child) = self.child.as_mut().filter(|_| self.exit_by.is_none()) {
            child.dismiss();
            self.exit_by = Some(Instant::now() + GRACE);
        }
    }

    /// Loads the code anew. The answer is the service's [`Description`](crate::Description).
    pub fn begin_loading(&mut self) -> Result<()> {
        // The old service frees its memory first.
        self.stop();
        let answer = match &self.launch.code {
            Code::Here(make) => Some(record::to_value(&self.here.insert(make()).describe())),
            Code::Program(program) => {
                self.child = Some(Ranks::spawn(program, &self.launch)?);
                None
            }
        };
        self.begun.push_back((Activity::Loading, answer.map(Outcome::Returned)));
        Ok(())
    }

    /// Loads the code anew, and waits for that.
    pub fn load(&mut self, is_wanted: IsWanted<'_>) -> Result<Option<Outcome>> {
        self.begin_loading()?;
        Ok(self.wait(is_wanted)?.map(|(_, outcome)| outcome))
    }

    /// Has the service get ready for a run, as soon as it has been loaded.
    pub fn begin_preparing(&mut self, options: &ServiceOptions, opening: &Value) -> Result<()> {
        let mut answer = None;
        if let Some(here) = &mut self.here {
            answer =
                Some(here.prepare(options.clone(), opening.clone()).map(|()| Value::None).into());
        } else if let Some(child) = &mut self.child {
            let message = |rank| {
                let (options, opening) =
                    (options.for_rank(rank, self.launch.processes), opening.clone());
                ToChild { prepare: Some(Preparation { options, opening }), ..ToChild::default() }
            };
            child.send(message, false)?;
        }
        self.begun.push_back((Activity::Preparing, answer));
        Ok(())
    }

    /// Sends a call to an idle child. `shared` must be kept until it has answered, or is stopped.
    pub fn begin_call(
        &mut self,
        target: &str,
        function: &str,
        argument: Value,
        shared: Option<&StagedValue>,
    ) -> Result<()> {
        if let Some(child) = &mut self.child {
            let serial = shared.map_or(0, |shared| shared.serial);
            let bytes = || shared.map(StagedValue::for_child).unwrap_or_default();
            let is_new = serial != child.shared;
            let message = |rank| {
                // A function runs only in rank 0. The other ranks answer a check.
                let function = if rank > 0 && function == INVOKE { CHECK } else { function };
                let (target, function, argument) =
                    (target.into(), function.into(), argument.clone());
                let call =
                    Some(ChildCall { target, function, argument, shared: is_new.then(bytes) });
                ToChild { call, ..ToChild::default() }
            };
            child.send(message, shared.is_some())?;
            child.shared = serial;
        }
        self.begun.push_back((Activity::Calling, None));
        Ok(())
    }

    /// Makes a call, and waits for it. A child whose answer is no longer wanted is ended.
    pub fn call(
        &mut self,
        target: &str,
        function: &str,
        argument: Value,
        shared: Option<&StagedValue>,
        is_wanted: IsWanted<'_>,
    ) -> Result<Option<Outcome>> {
        if let Some(here) = &mut self.here {
            let shared = shared.map(StagedValue::value).transpose()?.unwrap_or(&Value::None);
            let request = Request { target, function, argument, shared };
            return match here.passes_calls_on() {
                true => while_wanted(|| here.call(request).into(), is_wanted),
                false => Ok(Some(here.call(request).into())),
            };
        }
        self.begin_call(target, function, argument, shared)?;
        let answer = self.wait(is_wanted)?;
        if answer.is_none() {
            self.stop();
        }
        Ok(answer.map(|(_, outcome)| outcome))
    }

    /// The next answer, or the child's end, if either comes within `wait`.
    pub fn poll(&mut self, wait: Duration) -> Option<(Activity, Outcome)> {
        let given = self.begun.front_mut().and_then(|(_, answer)| answer.take());
        let outcome = given.or_else(|| self.child.as_mut()?.poll(wait))?;
        let activity = self.begun.pop_front().map_or(Activity::Idle, |(activity, _)| activity);
        let has_failed_to_start =
            activity != Activity::Calling && !matches!(outcome, Outcome::Returned(_));
        if has_failed_to_start || self.child.as_ref().is_some_and(Ranks::are_killed) {
            self.stop();
        }
        Some((activity, outcome))
    }

    /// Waits for the next answer. The work goes on if it is not wanted now, but not after Ctrl-C.
    pub fn wait(&mut self, is_wanted: IsWanted<'_>) -> Result<Option<(Activity, Outcome)>> {
        loop {
            if let Some(answer) = self.poll(LOOK) {
                return Ok(Some(answer));
            }
            interrupt::check().inspect_err(|_| self.stop())?;
            if self.child.is_none() || !is_wanted() {
                return Ok(None);
            }
        }
    }
}

/// Does `work` on another thread, which is interrupted once it is not wanted.
fn while_wanted(
    work: impl FnOnce() -> Outcome + Send,
    is_wanted: IsWanted<'_>,
) -> Result<Option<Outcome>> {
    let (stop, (report, reports)) = (Arc::new(AtomicBool::new(false)), mpsc::channel());
    let flag = stop.clone();
    let outcome = std::thread::scope(|scope| {
        scope.spawn(move || _ = report.send(interrupt::watching_flag(flag, work)));
        let outcome = loop {
            match reports.recv_timeout(LOOK) {
                Err(RecvTimeoutError::Timeout) if interrupt::check().is_ok() && is_wanted() => {}
                other => break other.ok(),
            }
        };
        stop.store(true, Ordering::Relaxed);
        outcome
    });
    Ok(interrupt::check().map(|()| outcome)?)
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.dismiss();
        if let Some((child, until)) = self.child.as_ref().zip(self.exit_by) {
            child.wait_for_exit(until);
        }
    }
}
