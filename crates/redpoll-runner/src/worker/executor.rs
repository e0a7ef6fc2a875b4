//! A worker's one child, and what the coordinator may hear of its failures.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use redpoll_store::{check_name, file_name};
use redpoll_tensor::lock::Lock;
use redpoll_tensor::{IoContext, Value, text};
use tempfile::TempPath;

use super::Worker;
use crate::child::{Child, Launch, Program, check_threads};
use crate::{Error, Fault, Notify, Outcome, Place, Result};

pub(crate) struct Executor<'a> {
    worker: &'a Worker,
    child: Option<Child>,
    /// The run and the opening that the child has heard.
    prepared: Option<(String, Value)>,
    version: String,
    launch: Launch,
    dir: PathBuf,
    log: Notify,
    _lock: Lock,
}

impl<'a> Executor<'a> {
    /// Takes the worker's folder, and loads the program.
    pub(crate) fn start(worker: &'a Worker, program: Program, log: Notify) -> Result<Self> {
        check_name("a worker's name", &worker.name)?;
        worker.threads.map(check_threads).transpose()?;
        let dir = std::path::absolute(&worker.dir).cannot("use the folder", &worker.dir)?;
        fs::create_dir_all(&dir).cannot("make the folder", &dir)?;
        let Some(_lock) = Lock::try_take(&dir.join("redpoll.lock"))? else {
            let dir = text::path(&dir);
            return Err(Error::Taken(format!(
                "{dir} is in use by another worker: give this one another name or dir"
            )));
        };
        let scratch = dir.join("redpoll-scratch");
        let _ = fs::remove_dir_all(&scratch);
        fs::create_dir(&scratch).cannot("make the folder", &scratch)?;
        let launch = Launch::new(program, scratch, worker.threads);
        let mut this = Self {
            worker,
            child: None,
            prepared: None,
            version: String::new(),
            launch,
            dir,
            log,
            _lock,
        };
        this.reload()?;
        Ok(this)
    }

    /// That of the program, when it was last loaded.
    pub(crate) fn version(&self) -> &str {
        &self.version
    }

    /// Loads the program anew.
    pub(crate) fn reload(&mut self) -> Result<()> {
        let loaded = self.load(&mut || true)?;
        self.child.take_if(|_| !matches!(loaded, Some(Outcome::Returned(_))));
        match loaded {
            Some(Outcome::Returned(version)) => {
                self.version =
                    if let Value::Str(version) = version { version } else { String::new() };
                Ok(())
            }
            Some(Outcome::Raised(fault)) => Err(Error::Start(fault)),
            Some(Outcome::Crashed(how)) => Err(Error::Start(Fault::new("Crash", &how))),
            None => Ok(()),
        }
    }

    fn load(&mut self, is_wanted: &mut dyn FnMut() -> bool) -> Result<Option<Outcome>> {
        // The old one frees its memory first.
        (self.child, self.prepared) = (None, None);
        self.child = Some(Child::spawn(&self.launch, None)?);
        Child::outcome(&mut self.child, is_wanted)
    }

    /// Makes sure that the child has heard `opening`. `None` if that was no longer wanted.
    pub(crate) fn prepare(
        &mut self,
        run: &str,
        opening: &Value,
        is_wanted: &mut dyn FnMut() -> bool,
    ) -> Result<Option<Outcome>> {
        self.child.take_if(|child| child.has_exited());
        match (&self.child, &self.prepared) {
            (Some(_), Some(heard)) if (heard.0.as_str(), &heard.1) == (run, opening) => {
                return Ok(Some(Outcome::Returned(Value::None)));
            }
            (Some(_), None) => {}
            _ => match self.load(is_wanted)? {
                Some(Outcome::Returned(Value::Str(version))) if version != self.version => {
                    let why = format!(
                        "its app has changed from version {:?} to {version:?}",
                        self.version
                    );
                    return Err(Error::TurnedAway(why));
                }
                Some(Outcome::Returned(_)) => {}
                failed => {
                    self.child = None;
                    return Ok(failed.map(|failed| self.censor("loading the app", failed)));
                }
            },
        }
        let place = Place {
            dir: self.dir.join("state").join(file_name(run)),
            device: self.worker.device.clone(),
            threads: None,
            overrides: self.worker.set.clone(),
        };
        self.child.iter_mut().try_for_each(|child| child.prepare(&place, opening))?;
        let outcome = Child::outcome(&mut self.child, is_wanted)?;
        match outcome {
            Some(Outcome::Returned(_)) => self.prepared = Some((run.into(), opening.clone())),
            _ => self.child = None,
        }
        Ok(outcome.map(|outcome| self.censor("setup", outcome)))
    }

    /// Puts a shared value where the child can map it.
    pub(crate) fn stage(&self, value: &Value) -> Result<TempPath> {
        self.launch.stage(value)
    }

    /// Executes a function in the prepared child. `None` if it was no longer wanted.
    pub(crate) fn call(
        &mut self,
        function: &str,
        argument: &Value,
        shared: &Path,
        is_wanted: &mut dyn FnMut() -> bool,
    ) -> Result<Option<Outcome>> {
        let name = &self.worker.name;
        self.child.iter_mut().try_for_each(|child| child.call(name, function, argument, shared))?;
        let (start, function) = (Instant::now(), text::line(function));
        let outcome = Child::outcome(&mut self.child, is_wanted)?;
        if let Some(Outcome::Returned(_)) = outcome {
            (self.log)(&format!("{function} took {:.2} s", start.elapsed().as_secs_f64()));
        }
        Ok(outcome.map(|outcome| self.censor(&function, outcome)))
    }

    /// Logs a failure of `what`, and gives as much of it as may leave the device.
    fn censor(&self, what: &str, outcome: Outcome) -> Outcome {
        const MORE: &str = "the worker's log has more";
        match &outcome {
            Outcome::Returned(_) => {}
            Outcome::Raised(fault) => (self.log)(&format!("{what} failed: {fault}")),
            Outcome::Crashed(how) => (self.log)(&format!("{what} crashed: {}", text::block(how))),
        }
        match outcome {
            _ if self.worker.send_tracebacks => outcome,
            Outcome::Returned(_) => outcome,
            Outcome::Raised(Fault { kind, .. }) => {
                Outcome::Raised(Fault::new(&kind, &format!("{what} raised {kind}; {MORE}")))
            }
            Outcome::Crashed(how) => {
                Outcome::Crashed(format!("{}; {MORE}", how.lines().next().unwrap_or_default()))
            }
        }
    }
}

impl Drop for Executor<'_> {
    fn drop(&mut self) {
        self.child.take().into_iter().for_each(Child::retire);
        let _ = fs::remove_dir_all(&self.launch.scratch);
    }
}
