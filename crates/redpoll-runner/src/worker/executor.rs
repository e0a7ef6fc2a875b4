//! A worker's children, and what a caller may hear of their failures.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use redpoll_store::{check_name, file_name};
use redpoll_tensor::codec::Encoded;
use redpoll_tensor::lock::Lock;
use redpoll_tensor::{IoContext, Value, text};
use tempfile::TempPath;

use super::Worker;
use crate::child::{Code, IsWanted, Program, Supervised, check_threads, stage};
use crate::functions::Invocation;
use crate::{Error, Fault, Notify, Outcome, Place, Result};

/// Runs the code that a worker serves. An answer is `None` if it was no longer wanted.
pub struct Executor {
    worker: Worker,
    app: Supervised,
    /// Modules have a child of their own, so that none outlasts its sender's turn.
    modules: Option<Supervised>,
    /// The run and the opening that the app has heard.
    prepared: Option<(String, Value)>,
    version: String,
    functions: Vec<String>,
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
            return Err(Error::Taken(format!(
                "{dir} is in use by another worker: give this one another name or dir"
            )));
        };
        let scratch = dir.join("redpoll-scratch");
        let _ = fs::remove_dir_all(&scratch);
        redpoll_tensor::atomic::make_private_folder(&scratch)?;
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
        check_name("a worker's name", &worker.name)?;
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
            app: supervised(code),
            modules: modules.map(supervised),
            prepared: None,
            version: String::new(),
            functions: Vec::new(),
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

    /// A folder for files that end with the worker.
    pub fn scratch(&self) -> &Path {
        &self.folder.scratch
    }

    /// Loads the app anew.
    pub fn reload(&mut self) -> Result<()> {
        self.load(&mut || true)?.map(Outcome::into_started).transpose().map(drop)
    }

    fn load(&mut self, is_wanted: IsWanted<'_>) -> Result<Option<Outcome>> {
        self.prepared = None;
        let mut loaded = self.app.start(is_wanted)?;
        if let Some(Outcome::Returned(description)) = &mut loaded {
            self.version = description.take("version")?;
            self.functions = description.take("functions")?;
        }
        Ok(loaded)
    }

    /// Makes sure that the app has heard `opening`.
    pub fn prepare(
        &mut self,
        run: &str,
        opening: &Value,
        is_wanted: IsWanted<'_>,
    ) -> Result<Option<Outcome>> {
        match (self.app.is_up(), &self.prepared) {
            (true, Some(heard)) if (heard.0.as_str(), &heard.1) == (run, opening) => {
                return Ok(Some(Outcome::Returned(Value::None)));
            }
            (true, None) => {}
            _ => match (self.version.clone(), self.load(is_wanted)?) {
                (before, Some(Outcome::Returned(_))) if before != self.version => {
                    let now = &self.version;
                    let why = format!("its app has changed from version {before:?} to {now:?}");
                    return Err(Error::TurnedAway(why));
                }
                (_, Some(Outcome::Returned(_))) => {}
                (_, failed) => return Ok(self.censor("loading the app", failed)),
            },
        }
        let place = Place {
            dir: self.folder.dir.join("state").join(file_name(run)),
            device: self.worker.device.clone(),
            threads: None,
            overrides: self.worker.set.clone(),
        };
        let outcome = self.app.prepare(place, opening, is_wanted)?;
        if let Some(Outcome::Returned(_)) = outcome {
            self.prepared = Some((run.into(), opening.clone()));
        }
        Ok(self.censor("setup", outcome))
    }

    /// Puts a shared value where the child can map it.
    pub(crate) fn stage(&self, value: &Value) -> Result<TempPath> {
        Ok(stage(&Encoded::new(value)?, self.scratch())?)
    }

    /// Executes a hook of the prepared app.
    pub fn call(
        &mut self,
        function: &str,
        argument: &Value,
        shared: &Path,
        is_wanted: IsWanted<'_>,
    ) -> Result<Option<Outcome>> {
        if function == crate::functions::VERB {
            // A run must not get at functions, or at modules, by way of a hook's name.
            return Ok(Some(Outcome::Raised(Fault::new("Error", "that is no hook"))));
        }
        let (start, name) = (Instant::now(), &self.worker.name);
        let outcome = self.app.call(name, function, argument.clone(), Some(shared), is_wanted)?;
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
        if !self.app.is_up() {
            let loaded = self.load(is_wanted)?;
            if !matches!(loaded, Some(Outcome::Returned(_))) {
                return Ok(self.censor("loading the app", loaded));
            }
        }
        let name = text::line(&invocation.name);
        let outcome = invocation.perform(&mut self.app, is_wanted)?;
        Ok(self.censor(&name, outcome))
    }

    /// Ends the process of the modules, and all that it has started.
    pub fn unload_modules(&mut self) {
        self.modules.iter_mut().for_each(Supervised::stop);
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
