//! A service that is asked one thing at a time, and started again after a crash.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use redpoll_tensor::codec::decode;
use redpoll_tensor::{Data, Value};

use super::{Child, Launch, Program, description};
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

/// Each answer is `None` if it was no longer wanted. The service is then down, as after a crash.
pub(crate) struct Supervised {
    code: Code,
    scratch: PathBuf,
    threads: Option<usize>,
    child: Option<Child>,
    here: Option<Box<dyn Service + Send>>,
}

impl Supervised {
    /// It is down until it is started.
    pub(crate) fn new(code: Code, scratch: PathBuf, threads: Option<usize>) -> Self {
        Self { code, scratch, threads, child: None, here: None }
    }

    pub(crate) fn is_up(&mut self) -> bool {
        self.child.take_if(|child| child.has_exited());
        self.child.is_some() || self.here.is_some()
    }

    pub(crate) fn stop(&mut self) {
        (self.child, self.here) = (None, None);
    }

    /// Loads the code anew. The answer is its [`description`].
    pub(crate) fn start(&mut self, is_wanted: IsWanted<'_>) -> Result<Option<Outcome>> {
        // The old one frees its memory first.
        self.stop();
        match &self.code {
            Code::Here(make) => {
                Ok(Some(Outcome::Returned(description(self.here.insert(make()).as_ref()))))
            }
            Code::Program(program) => {
                let launch = Launch::new(program.clone(), self.scratch.clone(), self.threads);
                self.child = Some(Child::spawn(&launch, None)?);
                let outcome = Child::outcome(&mut self.child, is_wanted)?;
                Ok(self.stop_unless_returned(outcome))
            }
        }
    }

    pub(crate) fn prepare(
        &mut self,
        place: Place,
        opening: &Value,
        is_wanted: IsWanted<'_>,
    ) -> Result<Option<Outcome>> {
        self.child.iter_mut().try_for_each(|child| child.prepare(&place, opening))?;
        let outcome = match &mut self.here {
            Some(here) => Some(here.prepare(place, opening.clone()).map(|()| Value::None).into()),
            None => Child::outcome(&mut self.child, is_wanted)?,
        };
        Ok(self.stop_unless_returned(outcome))
    }

    /// Executes a function whose shared value, if it has one, is in the file at `shared`.
    pub(crate) fn call(
        &mut self,
        target: &str,
        function: &str,
        argument: Value,
        shared: Option<&Path>,
        is_wanted: IsWanted<'_>,
    ) -> Result<Option<Outcome>> {
        if let Some(here) = &mut self.here {
            let shared = shared.map(|path| decode(&Data::open(path)?.to_vec()?.into()));
            let shared = &shared.transpose()?.unwrap_or_default();
            return Ok(Some(here.call(Request { target, function, argument, shared }).into()));
        }
        let shared = shared.unwrap_or(Path::new(""));
        self.child
            .iter_mut()
            .try_for_each(|child| child.call(target, function, &argument, shared))?;
        Child::outcome(&mut self.child, is_wanted)
    }

    fn stop_unless_returned(&mut self, outcome: Option<Outcome>) -> Option<Outcome> {
        if !matches!(outcome, Some(Outcome::Returned(_))) {
            self.stop();
        }
        outcome
    }
}

impl Drop for Supervised {
    fn drop(&mut self) {
        self.child.take().into_iter().for_each(Child::retire);
    }
}

impl From<Result<Value, Fault>> for Outcome {
    fn from(result: Result<Value, Fault>) -> Self {
        result.map_or_else(Self::Raised, Self::Returned)
    }
}
