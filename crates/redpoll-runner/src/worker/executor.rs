//! A worker's children, and what a caller may hear of their failures.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use redpoll_sys::lock::Lock;
use redpoll_sys::names::{check_name, file_name};
use redpoll_sys::notice::Notify;
use redpoll_sys::{Error as DataError, IoContext, text};
use redpoll_tensor::Value;

use super::apps::Apps;
use super::{Engagement, Worker, mismatch};
use crate::child::{Code, IsWanted, Parcel, Program, Supervised, check_threads};
use crate::functions::Invocation;
use crate::{END, Error, Fault, Outcome, Place, Result, Seeding};

pub(super) const SCRATCH: &str = "redpoll-scratch";

/// Runs the code that a worker serves. An answer is `None` if it was no longer wanted.
pub struct Executor {
    worker: Worker,
    apps: Apps,
    /// Modules have a child of their own, so that none outlasts its sender's turn.
    modules: Option<Supervised>,
    /// The last coordinator whose version made it look at the app's file again.
    checked_for: String,
    version: String,
    functions: Vec<String>,
    trains: bool,
    log: Notify,
    folder: Folder,
}

struct Folder {
    dir: PathBuf,
    scratch: PathBuf,
    _lock: Lock,
}

impl Folder {
    fn take(dir: &Path) -> Result<Self> {
        let dir = std::path::absolute(dir).cannot("use the folder", dir)?;
        fs::create_dir_all(&dir).cannot("make the folder", &dir)?;
        let Some(_lock) = Lock::try_take(&dir.join("redpoll.lock"))? else {
            let dir = text::path(&dir);
            return Err(Error::InUse(format!(
                "{dir} is in use by another worker: give this one another name or dir"
            )));
        };
        let scratch = dir.join(SCRATCH);
        let _ = fs::remove_dir_all(&scratch);
        redpoll_sys::atomic::make_private_folder(&scratch)?;
        Ok(Self { dir, scratch, _lock })
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.scratch);
    }
}

impl Executor {
    /// Takes the worker's folder, and loads the code.
    pub fn start(worker: &Worker, code: Code, log: Notify) -> Result<Self> {
        check_name("a worker's name", &worker.name).map_err(Error::Invalid)?;
        worker.threads.map(check_threads).transpose()?;
        let folder = Folder::take(&worker.dir)?;
        let supervised = |code| Supervised::new(code, folder.scratch.clone(), worker.threads);
        let modules = match &code {
            Code::Program(Program { command, .. }) => {
                Some(Code::Program(Program { command: command.clone(), payload: Value::None }))
            }
            Code::Here(_) => None,
        };
        let mut this = Self {
            worker: worker.clone(),
            apps: Apps::new(supervised(code)),
            modules: modules.map(supervised),
            checked_for: String::new(),
            version: String::new(),
            functions: Vec::new(),
            trains: false,
            log,
            folder,
        };
        this.reload()?;
        Ok(this)
    }

    /// That of the app, when it was last loaded.
    pub fn version(&self) -> &str {
        &self.version
    }

    /// The names of the app's, when it was last loaded.
    pub fn functions(&self) -> &[String] {
        &self.functions
    }

    /// Whether the app could be a client, when it was last loaded.
    pub fn trains(&self) -> bool {
        self.trains
    }

    /// A folder for files that end with the worker.
    pub fn scratch(&self) -> &Path {
        &self.folder.scratch
    }

    /// Loads the app anew.
    pub fn reload(&mut self) -> Result<()> {
        self.load(&mut || true)?.map(Outcome::into_started).transpose().map(drop)
    }

    fn load(&mut self, is_wanted: IsWanted<'_>) -> Result<Option<Outcome>> {
        let copy = &mut self.apps.current;
        (copy.serves, copy.loaded) = (None, Instant::now());
        let mut loaded = copy.app.start(is_wanted)?;
        self.note(&mut loaded)?;
        Ok(loaded)
    }

    /// Keeps what an app that has been loaded says of itself.
    fn note(&mut self, loaded: &mut Option<Outcome>) -> Result<()> {
        if let Some(Outcome::Returned(description)) = loaded {
            self.version = description.take("version")?;
            self.functions = description.take("functions")?;
            self.trains = description.take("trains")?;
        }
        Ok(())
    }

    fn check_version(&self, run: &Engagement) -> Result<()> {
        let idle = (!self.trains).then(|| "its app has no train hook".into());
        idle.or(mismatch(&self.version, &run.version))
            .map_or(Ok(()), |why| Err(Error::TurnedAway(why)))
    }

    /// Fails unless the app has the version of `run`, or its file has been changed to that.
    pub fn admit(&mut self, run: &Engagement) -> Result<()> {
        if self.apps.follows(&run.coordinator) {
            return Ok(());
        }
        if self.check_version(run).is_err() && self.checked_for != run.coordinator {
            self.checked_for.clone_from(&run.coordinator);
            let mut loaded = self.apps.current.app.another().start(&mut || true)?;
            self.note(&mut loaded)?;
            self.censor("loading the app", loaded);
        }
        self.check_version(run)
    }

    /// Has the app load and run its `setup` for `run`, unless it has, and does not wait for that.
    pub fn begin_preparing(&mut self, run: &Engagement) -> Result<()> {
        self.admit(run)?;
        self.apps.switch_to(run);
        let copy = &mut self.apps.current;
        if copy.follows(&run.coordinator) && (copy.app.owed() > 0 || copy.app.is_up()) {
            return Ok(());
        }
        let is_fresh = copy.serves.is_none() && run.began.is_none_or(|began| began <= copy.loaded);
        if !is_fresh || !copy.app.is_up() {
            copy.app.begin_loading()?;
        }
        let place = Place {
            dir: self.folder.dir.join("state").join(file_name(&run.id)),
            device: self.worker.device.clone(),
            threads: None,
            overrides: self.worker.set.clone(),
            seeding: Seeding::on_a_device(self.worker.secret_seed),
        };
        // Its last process may have been ended as it saved its state.
        redpoll_sys::atomic::remove_drafts(&place.dir);
        copy.app.begin_preparing(place, &run.opening)?;
        copy.serves = Some((run.id.clone(), run.coordinator.clone()));
        Ok(())
    }

    /// Makes sure that the app is ready for the calls of `run`. If that is no longer wanted it goes
    /// on all the same, so that a `setup` which outlasts a deadline still ends.
    pub fn prepare(
        &mut self,
        run: &Engagement,
        is_wanted: IsWanted<'_>,
    ) -> Result<Option<Outcome>> {
        self.begin_preparing(run)?;
        while let owed @ 1.. = self.apps.current.app.owed() {
            let (mut outcome, is_loading) =
                (self.apps.current.app.next_answer(is_wanted)?, owed > 1);
            if !matches!(outcome, Some(Outcome::Returned(_))) {
                return Ok(
                    self.censor(if is_loading { "loading the app" } else { "setup" }, outcome)
                );
            }
            if is_loading {
                self.note(&mut outcome)?;
                self.check_version(run).inspect_err(|_| self.apps.end(&run.coordinator))?;
            }
        }
        Ok(Some(Outcome::Returned(Value::None)))
    }

    /// Frees what `run` has held. Its result is `shared`, if the worker has got it.
    pub fn end(
        &mut self,
        run: &Engagement,
        shared: Option<&Parcel>,
        is_wanted: IsWanted<'_>,
    ) -> Result<()> {
        // One that is no member has heard no opening.
        let is_member = run.opening != Value::None;
        if is_member
            && self.apps.current.app.passes_calls_on()
            && self.prepare(run, is_wanted)?.is_some()
        {
            let outcome = self.apps.current.app.call("", END, Value::None, shared, is_wanted)?;
            self.censor("ending the run", outcome);
        }
        self.apps.end(&run.coordinator);
        Ok(())
    }

    /// Puts a shared value where the child can map it.
    pub(crate) fn stage(&self, value: &Value) -> Result<Parcel> {
        Ok(Parcel::of(value, self.scratch())?)
    }

    /// Executes a hook of the prepared app.
    pub fn call(
        &mut self,
        function: &str,
        argument: &Value,
        shared: &Parcel,
        is_wanted: IsWanted<'_>,
    ) -> Result<Option<Outcome>> {
        if [crate::functions::VERB, END].contains(&function) {
            // A run must not get at functions, or at modules, by way of a hook's name.
            return Ok(Some(Outcome::Raised(Fault::new("Error", "that is no hook"))));
        }
        let (start, name) = (Instant::now(), &self.worker.name);
        let outcome = self.apps.current.app.call(
            name,
            function,
            argument.clone(),
            Some(shared),
            is_wanted,
        )?;
        let function = text::line(function);
        if let Some(Outcome::Returned(_)) = outcome {
            (self.log)(&format!("{function} took {:.2} s", start.elapsed().as_secs_f64()));
        }
        Ok(self.censor(&function, outcome))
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
            // The working folder is the whole process's.
            invocation.folder = None;
            return self.invoke_own(invocation, is_wanted);
        };
        if invocation.module.is_none() {
            return self.invoke_own(invocation, is_wanted);
        }
        // Whoever may send code can read all that a failure could tell.
        match (!modules.is_up()).then(|| modules.start(is_wanted)).transpose()? {
            None | Some(Some(Outcome::Returned(_))) => invocation.perform(modules, is_wanted),
            Some(failed) => Ok(failed),
        }
    }

    fn invoke_own(
        &mut self,
        invocation: Invocation,
        is_wanted: IsWanted<'_>,
    ) -> Result<Option<Outcome>> {
        if !self.apps.current.app.is_up() {
            let loaded = self.load(is_wanted)?;
            if !matches!(loaded, Some(Outcome::Returned(_))) {
                return Ok(self.censor("loading the app", loaded));
            }
        }
        let name = text::line(&invocation.name);
        let outcome = invocation.perform(&mut self.apps.current.app, is_wanted)?;
        Ok(self.censor(&name, outcome))
    }

    /// Ends the process of the modules, and all that it has started.
    pub fn unload_modules(&mut self) {
        self.modules.iter_mut().for_each(Supervised::stop);
    }

    /// Logs trouble with the worker's own files, and gives as much of it as may leave the device.
    /// `None` if `error` is of another kind.
    pub fn file_trouble(&self, error: &DataError) -> Option<String> {
        let cause = match error {
            DataError::Io { cause, .. } => cause.kind().to_string(),
            DataError::BadFile { .. } => "it is damaged".into(),
            _ => return None,
        };
        (self.log)(&error.to_string());
        Some(match self.worker.send_tracebacks {
            true => error.to_string(),
            false => format!("the worker can't use a file: {cause}; its log has more"),
        })
    }

    /// Logs a failure of `what`, and gives as much of it as may leave the device.
    fn censor(&self, what: &str, outcome: Option<Outcome>) -> Option<Outcome> {
        const MORE: &str = "the worker's log has more";
        let outcome = outcome?;
        match &outcome {
            Outcome::Returned(_) => {}
            Outcome::Raised(fault) => (self.log)(&format!("{what} failed: {fault}")),
            Outcome::Crashed(how) => (self.log)(&format!("{what} crashed: {}", text::block(how))),
        }
        Some(match outcome {
            _ if self.worker.send_tracebacks => outcome,
            Outcome::Returned(_) => outcome,
            Outcome::Raised(Fault { kind, .. }) => {
                Outcome::Raised(Fault::new(&kind, &format!("{what} raised {kind}; {MORE}")))
            }
            Outcome::Crashed(how) => {
                Outcome::Crashed(format!("{}; {MORE}", how.lines().next().unwrap_or_default()))
            }
        })
    }
}
