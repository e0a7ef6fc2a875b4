//! Runs a real worker's app for run after run, whether its calls come from a fleet or a store.

mod copies;
mod folder;

use std::time::Instant;

use redpoll_sys::names::check_name;
use redpoll_sys::notice::Notify;
use redpoll_sys::{atomic, text};
use redpoll_tensor::file_pool::FilePool;
use redpoll_tensor::{Value, record};

use crate::child::{
    Activity, Code, IsWanted, Launch, Program, StagedValue, Supervisor, check_threads,
};
use crate::client::details::{MASK, OPEN, TRAIN, hook_of};
use crate::functions::{self, Invocation};
use crate::guard::{Admission, Guard, GuardError};
use crate::stages::{Redaction, Stages};
use crate::{
    Description, END, Error, Fault, Outcome, Result, RunInfo, Seeding, ServiceOptions, Worker,
    version_mismatch,
};
use copies::AppCopies;
use folder::WorkerFolder;

const LOADING: &str = "loading the app";

/// Runs the code that a worker serves. An answer is `None` if it was no longer wanted.
pub struct Executor {
    worker: Worker,
    apps: AppCopies,
    /// Uploaded modules have a child of their own, so that none outlasts its sender's lease.
    modules: Option<Supervisor>,
    /// The last coordinator whose version made it look at the app's file again.
    checked_for: String,
    description: Description,
    stages: Stages,
    guard: Guard,
    redaction: Redaction,
    log: Notify,
    files: FilePool,
    folder: WorkerFolder,
}

impl Executor {
    /// Takes the worker's folder, and loads the code.
    pub fn start(worker: &Worker, code: Code, log: Notify) -> Result<Self> {
        check_name("a worker's name", &worker.name).map_err(Error::Invalid)?;
        worker.threads.map(check_threads).transpose()?;
        let folder = WorkerFolder::take(worker)?;
        let files = FilePool::new(&folder.scratch);
        let supervisor = |code| Supervisor::new(Launch::new(code, files.clone(), worker.threads));
        let modules = match &code {
            Code::Program(Program { command, .. }) => {
                Some(Code::Program(Program { command: command.clone(), payload: Value::None }))
            }
            Code::Here(_) => None,
        };
        let mut this = Self {
            worker: worker.clone(),
            apps: AppCopies::new(supervisor(code)),
            modules: modules.map(supervisor),
            checked_for: String::new(),
            description: Description::default(),
            stages: Stages::default(),
            guard: Guard::start(worker, folder.dir.clone(), log.clone())?,
            redaction: Redaction { send_tracebacks: worker.send_tracebacks, log: log.clone() },
            log,
            files,
            folder,
        };
        this.reload()?;
        Ok(this)
    }

    /// What the app said of itself when it was last loaded.
    pub fn description(&self) -> &Description {
        &self.description
    }

    /// The worker's temporary files.
    pub fn files(&self) -> &FilePool {
        &self.files
    }

    /// Loads the app anew.
    pub fn reload(&mut self) -> Result<()> {
        self.load(&mut || true)?.map(Outcome::into_started).transpose().map(drop)
    }

    fn load(&mut self, is_wanted: IsWanted<'_>) -> Result<Option<Outcome>> {
        let copy = &mut self.apps.current;
        (copy.serves, copy.loaded) = (None, Instant::now());
        let loaded = copy.app.load(is_wanted)?;
        self.keep_description(loaded.as_ref()).map(|()| loaded)
    }

    fn keep_description(&mut self, loaded: Option<&Outcome>) -> Result<()> {
        if let Some(Outcome::Returned(description)) = loaded {
            self.description = record::from_value(description.clone())?;
        }
        Ok(())
    }

    fn check_version(&self, run: &RunInfo) -> Result<()> {
        let idle = (!self.description.trains).then(|| "its app has no train hook".into());
        idle.or(version_mismatch(&self.description.version, &run.version))
            .map_or(Ok(()), |why| Err(Error::TurnedAway(why)))
    }

    /// Fails unless the app has the version of `run`, or its file has been changed to that, and unless the
    /// site accepts the run's privacy terms.
    pub fn admit(&mut self, run: &RunInfo) -> Result<()> {
        if self.apps.follows(&run.coordinator) {
            return Ok(());
        }
        if let Some(why) = self.guard.objection_to(run) {
            return Err(Error::TurnedAway(why));
        }
        if self.check_version(run).is_err() && self.checked_for != run.coordinator {
            self.checked_for.clone_from(&run.coordinator);
            let loaded = self.apps.current.app.another().load(&mut || true)?;
            self.keep_description(loaded.as_ref())?;
            self.redact(LOADING, loaded);
        }
        self.check_version(run)
    }

    /// Has the app load and run its `setup` for `run`, unless it has, and does not wait for that.
    pub fn begin_preparing(&mut self, run: &RunInfo) -> Result<()> {
        self.admit(run)?;
        self.apps.switch_to(run);
        let copy = &mut self.apps.current;
        // The guard signs for this run's state and opening, so the app must have been prepared with
        // exactly those. A coordinator could give the same name for itself in two runs.
        let has_heard = copy.follows(&run.coordinator)
            && !copy.is_of_another(&run.id)
            && copy.opening.is_identical(&run.opening);
        if has_heard && (copy.app.is_busy() || copy.app.is_idle()) {
            return Ok(());
        }
        let is_fresh = copy.serves.is_none() && run.began.is_none_or(|began| began <= copy.loaded);
        if !is_fresh || !copy.app.is_idle() {
            copy.app.begin_loading()?;
        }
        let options = ServiceOptions {
            dir: self.folder.state_of(&run.id),
            device: self.worker.device.clone(),
            threads: None,
            overrides: self.worker.set.clone(),
            seeding: Seeding::on_a_device(self.worker.secret_seed),
        };
        // The app's last process may have been ended as it saved its state.
        atomic::remove_drafts(&options.dir);
        copy.app.begin_preparing(&options, &run.opening)?;
        copy.serves = Some((run.id.clone(), run.coordinator.clone()));
        copy.opening = run.opening.clone().copied()?;
        Ok(())
    }

    /// Makes sure that the app is ready for the calls of `run`. If that is no longer wanted it goes
    /// on all the same, so that a `setup` which outlasts a deadline still ends.
    pub fn prepare(&mut self, run: &RunInfo, is_wanted: IsWanted<'_>) -> Result<Option<Outcome>> {
        self.begin_preparing(run)?;
        while self.apps.current.app.is_busy() {
            match self.apps.current.app.wait(is_wanted)? {
                None => return Ok(None),
                Some((Activity::Loading, loaded @ Outcome::Returned(_))) => {
                    self.keep_description(Some(&loaded))?;
                    self.check_version(run).inspect_err(|_| self.apps.end(&run.coordinator))?;
                }
                Some((_, Outcome::Returned(_))) => {}
                Some((Activity::Loading, failed)) => return Ok(self.redact(LOADING, Some(failed))),
                Some((_, failed)) => return Ok(self.redact("setup", Some(failed))),
            }
        }
        Ok(Some(Outcome::Returned(Value::None)))
    }

    /// Answers a call of `run`: by one of the app's hooks, whose answer passes through the stages and
    /// the guard, or by the guard alone.
    pub fn call_hook(
        &mut self,
        run: &RunInfo,
        function: &str,
        argument: &Value,
        shared: &StagedValue,
        is_wanted: IsWanted<'_>,
    ) -> Result<Option<Outcome>> {
        if [functions::VERB, END].contains(&function) {
            // A run must not get at functions, or at modules, by way of a hook's name.
            return Ok(Some(Outcome::Raised(Fault::new("Error", "that is no hook"))));
        }
        let (hook, value) = (text::line(hook_of(function)), shared.value()?);
        if [MASK, OPEN].contains(&function) {
            let answer =
                if function == MASK { self.guard.mask(value) } else { self.guard.open(value) };
            return self.outcome_of(&hook, answer).map(Some);
        }
        self.begin_preparing(run)?;
        let call =
            match self.guard.admit((run, self.folder.state_of(&run.id)), function, argument, value)
            {
                Ok(Admission::Admitted(call)) => call,
                Ok(Admission::Answered(answer)) => return Ok(Some(Outcome::Returned(answer))),
                Err(error) => return self.outcome_of(&hook, Err(error)).map(Some),
            };
        match self.prepare(run, is_wanted)? {
            Some(Outcome::Returned(_)) => {}
            Some(failed) if call.hides_failures() => {
                let released = self.guard.release(*call, failed);
                return self.outcome_of(&hook, released.map(|it| it.answer)).map(Some);
            }
            unprepared => return Ok(unprepared),
        }
        let (start, app, client) = (Instant::now(), &mut self.apps.current.app, &self.worker.name);
        let Some(outcome) =
            app.call(client, function, call.argument.clone(), Some(shared), is_wanted)?
        else {
            (self.log)(&format!("{hook} was called off"));
            return self.begin_preparing(run).map(|()| None);
        };
        if let Outcome::Returned(_) = outcome {
            (self.log)(&format!("{hook} took {:.2} s", start.elapsed().as_secs_f64()));
        }
        let released = self.guard.release(*call, self.stages.apply(value, outcome));
        let is_abandoned = !released.as_ref().is_ok_and(|it| !it.is_in_place_of_a_failure);
        if is_abandoned && self.guard.counts_steps() && hook == TRAIN {
            // Steps that nobody has paid for may be in its memory.
            self.apps.current.app.stop();
        }
        let outcome = self.outcome_of(&hook, released.map(|it| it.answer))?;
        // If the app's process is gone, the next one starts now, and not in the next call's time.
        self.begin_preparing(run).map(|()| Some(outcome))
    }

    /// As much of the guard's `result` for `what` as may leave the device.
    fn outcome_of(&self, what: &str, result: Result<Value, GuardError>) -> Result<Outcome> {
        match result {
            Ok(answer) => Ok(Outcome::Returned(answer)),
            Err(GuardError::Refused(fault)) => {
                (self.log)(&format!("{what}: {fault}"));
                Ok(Outcome::Raised(fault))
            }
            Err(GuardError::Failed(outcome)) => Ok(self.redaction.apply(what, outcome)),
            Err(GuardError::Files(error)) => Err(error.into()),
        }
    }

    /// Frees what `run` has held. Its final model is `shared`, if the worker has been sent it.
    pub fn end(
        &mut self,
        run: &RunInfo,
        shared: Option<&StagedValue>,
        is_wanted: IsWanted<'_>,
    ) -> Result<()> {
        // A worker that is not in the run has heard no opening.
        let is_member = run.opening != Value::None;
        if is_member
            && self.apps.current.app.passes_calls_on()
            && self.prepare(run, is_wanted)?.is_some()
        {
            let outcome = self.apps.current.app.call("", END, Value::None, shared, is_wanted)?;
            self.redact("ending the run", outcome);
        }
        self.apps.end(&run.coordinator);
        Ok(())
    }

    /// Uses a function of the app's, or of a module's.
    pub fn invoke(
        &mut self,
        mut invocation: Invocation,
        is_wanted: IsWanted<'_>,
    ) -> Result<Option<Outcome>> {
        if invocation.device.is_empty() {
            invocation.device = self.worker.device.clone();
        }
        let Some(modules) = &mut self.modules else {
            // The app runs in this process, whose working folder must stay as it is.
            invocation.folder = None;
            return self.invoke_own(invocation, is_wanted);
        };
        if invocation.module.is_none() {
            return self.invoke_own(invocation, is_wanted);
        }
        // Nothing is redacted: whoever may send code can read all that a failure could tell.
        match (!modules.is_idle()).then(|| modules.load(is_wanted)).transpose()? {
            None | Some(Some(Outcome::Returned(_))) => invocation.perform(modules, is_wanted),
            Some(failed) => Ok(failed),
        }
    }

    fn invoke_own(
        &mut self,
        invocation: Invocation,
        is_wanted: IsWanted<'_>,
    ) -> Result<Option<Outcome>> {
        if !self.apps.current.app.is_idle() {
            let loaded = self.load(is_wanted)?;
            if !matches!(loaded, Some(Outcome::Returned(_))) {
                return Ok(self.redact(LOADING, loaded));
            }
        }
        let name = text::line(&invocation.name);
        let outcome = invocation.perform(&mut self.apps.current.app, is_wanted)?;
        Ok(self.redact(&name, outcome))
    }

    /// Ends the process of the modules, and all that it has started.
    pub fn unload_modules(&mut self) {
        self.modules.iter_mut().for_each(Supervisor::stop);
    }

    /// Logs trouble with the worker's own files, and gives as much of it as may leave the device.
    /// `None` if `error` is of another kind.
    pub fn file_trouble(&self, error: &redpoll_sys::Error) -> Option<String> {
        self.redaction.file_trouble(error)
    }

    fn redact(&self, what: &str, outcome: Option<Outcome>) -> Option<Outcome> {
        outcome.map(|outcome| self.redaction.apply(what, outcome))
    }
}
