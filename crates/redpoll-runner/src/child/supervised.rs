//! A service that is asked one thing at a time, and started again after a crash.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};

use redpoll_sys::interrupt;
use redpoll_tensor::Value;
use redpoll_tensor::codec::decode;

use super::process::LOOK;
use super::{Child, Launch, Parcel, Program, description};
use crate::{Fault, Outcome, Place, Request, Result, Service};

/// Says whether to go on waiting. It is asked a few times a second.
pub type IsWanted<'a> = &'a mut dyn FnMut() -> bool;

/// Where a service comes from.
#[derive(Clone)]
pub enum Code {
    /// A child process, which can be stopped and whose crash costs only its call.
    Program(Program),
    /// This process, which it takes down with it.
    Here(Arc<dyn Fn() -> Box<dyn Service + Send> + Send + Sync>),
}

/// Each answer is `None` if it was no longer wanted.
pub(crate) struct Supervised {
    code: Code,
    scratch: PathBuf,
    threads: Option<usize>,
    child: Option<Child>,
    here: Option<Box<dyn Service + Send>>,
    /// An entry for each answer that has not been collected. A service in this process has given it.
    owed: VecDeque<Option<Outcome>>,
}

impl Supervised {
    /// It is down until it is started.
    pub(crate) fn new(code: Code, scratch: PathBuf, threads: Option<usize>) -> Self {
        Self { code, scratch, threads, child: None, here: None, owed: VecDeque::new() }
    }

    /// One of the same code, which is down.
    pub(crate) fn another(&self) -> Self {
        Self::new(self.code.clone(), self.scratch.clone(), self.threads)
    }

    /// Whether it can take a call.
    pub(crate) fn is_up(&mut self) -> bool {
        if self.owed.is_empty() {
            self.child.take_if(|child| child.has_exited());
        }
        self.owed.is_empty() && (self.child.is_some() || self.here.is_some())
    }

    pub(crate) fn passes_calls_on(&self) -> bool {
        self.here.as_ref().is_some_and(|here| here.passes_calls_on())
    }

    pub(crate) fn stop(&mut self) {
        (self.child, self.here) = (None, None);
        self.owed.clear();
    }

    /// Loads the code anew, and waits for its [`description`].
    pub(crate) fn start(&mut self, is_wanted: IsWanted<'_>) -> Result<Option<Outcome>> {
        self.begin_loading()?;
        self.next_answer(is_wanted)
    }

    pub(crate) fn begin_loading(&mut self) -> Result<()> {
        // The old one frees its memory first.
        self.stop();
        self.owed.push_back(match &self.code {
            Code::Here(make) => Some(Outcome::Returned(description(&**self.here.insert(make())))),
            Code::Program(program) => {
                let launch = Launch::new(program.clone(), self.scratch.clone(), self.threads);
                self.child = Some(Child::spawn(&launch, None)?);
                None
            }
        });
        Ok(())
    }

    pub(crate) fn begin_preparing(&mut self, place: Place, opening: &Value) -> Result<()> {
        self.child.iter_mut().try_for_each(|child| child.prepare(&place, opening))?;
        let prepared = self.here.as_mut().map(|here| here.prepare(place, opening.clone()));
        self.owed.push_back(prepared.map(|result| result.map(|()| Value::None).into()));
        Ok(())
    }

    /// How many answers to what was begun are still to be collected.
    pub(crate) fn owed(&self) -> usize {
        self.owed.len()
    }

    /// The oldest of those. The work goes on if it is not wanted now; a failure takes the service down.
    pub(crate) fn next_answer(&mut self, is_wanted: IsWanted<'_>) -> Result<Option<Outcome>> {
        let outcome = match self.owed.front_mut().and_then(Option::take) {
            None => Child::outcome_for_now(&mut self.child, is_wanted),
            given => Ok(given),
        };
        match outcome {
            Ok(Some(Outcome::Returned(_))) => drop(self.owed.pop_front()),
            Ok(None) => {}
            _ => self.stop(),
        }
        outcome
    }

    /// Executes a function. A child whose answer is no longer wanted is ended.
    pub(crate) fn call(
        &mut self,
        target: &str,
        function: &str,
        argument: Value,
        shared: Option<&Parcel>,
        is_wanted: IsWanted<'_>,
    ) -> Result<Option<Outcome>> {
        if let Some(here) = &mut self.here {
            let shared = shared.map(|parcel| decode(&parcel.open()?.to_vec()?.into()));
            let shared = &shared.transpose()?.unwrap_or_default();
            let request = Request { target, function, argument, shared };
            return match here.passes_calls_on() {
                true => while_wanted(|| here.call(request).into(), is_wanted),
                false => Ok(Some(here.call(request).into())),
            };
        }

        self.child
            .iter_mut()
            .try_for_each(|child| child.call(target, function, &argument, shared))?;
        Child::outcome(&mut self.child, is_wanted)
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

impl Drop for Supervised {
    fn drop(&mut self) {
        self.child.take().filter(|_| self.owed.is_empty()).into_iter().for_each(Child::retire);
    }
}

impl From<Result<Value, Fault>> for Outcome {
    fn from(result: Result<Value, Fault>) -> Self {
        result.map_or_else(Self::Raised, Self::Returned)
    }
}
