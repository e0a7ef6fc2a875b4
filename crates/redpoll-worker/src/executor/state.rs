//! What a real worker keeps from call to call, and how it loads its own apps.

use std::time::Instant;

use redpoll_sys::names::check_name;
use redpoll_sys::notice::Notify;
use redpoll_tensor::Value;
use redpoll_tensor::checkpoint::Files;
use redpoll_tensor::file_pool::FilePool;

use super::final_model;
use super::folder::WorkerFolder;
use super::served::{AppList, WorkerCode};
use crate::apps::ServedApps;
use crate::child::{Code, IsWanted, Launch, Program, Supervisor, check_processes, check_threads};
use crate::guard::Guard;
use crate::stages::{Redaction, Stages};
use crate::{Error, Outcome, Result, Worker, WorkerPolicy};

pub(super) const LOADING: &str = "loading the app";

/// Runs the code that a worker serves. An answer is `None` if it was no longer wanted.
pub struct Executor {
    pub(super) worker: Worker,
    pub(super) apps: AppList,
    pub(super) passes_calls_on: bool,
    /// Uploaded modules have a child of their own, so that none outlasts its sender's lease.
    pub(super) modules: Option<Supervisor>,
    /// The last coordinator for which the worker has read its own apps' files again, because none of the apps
    /// fitted.
    pub(super) checked_for: String,
    /// The digest of the app that has answered the last call, if an app has.
    pub(super) last_code: Option<String>,
    pub(super) stages: Stages,
    pub(super) policy: WorkerPolicy,
    pub(super) guard: Guard,
    pub(super) redaction: Redaction,
    pub(super) log: Notify,
    /// What the final model is saved through.
    pub(super) model_files: Files,
    files: FilePool,
    pub(super) folder: WorkerFolder,
}

impl Executor {
    /// Takes the worker's folder, and loads its own apps.
    pub fn start(
        worker: &Worker,
        code: WorkerCode,
        model_files: Files,
        log: Notify,
    ) -> Result<Self> {
        check_name("a worker's name", &worker.name).map_err(Error::Invalid)?;
        worker.threads.map(check_threads).transpose()?;
        check_processes(worker.processes, worker.device.split(',').count())?;
        if worker.processes > 1 && code.own.iter().any(|code| matches!(code, Code::Here(_))) {
            return Err(Error::Invalid(
                "an app that runs in this process can't have several processes".into(),
            ));
        }
        worker.save_model.iter().try_for_each(|path| final_model::check(path, &model_files))?;
        worker
            .save_model
            .iter()
            .flat_map(|it| final_model::unknown_field(it))
            .for_each(|it| log(&it));
        let folder = WorkerFolder::take(worker)?;
        let files = FilePool::new(&folder.scratch);
        let modules = code.own.first().and_then(|code| {
            let Code::Program(Program { command, .. }) = code else { return None };
            let code = Code::Program(Program { command: command.clone(), payload: Value::None });
            Some(Supervisor::new(Launch::new(code, files.clone(), worker.threads)))
        });
        let mut this = Self {
            worker: worker.clone(),
            passes_calls_on: code.passes_calls_on,
            apps: AppList::new(worker, code, files.clone())?,
            modules,
            checked_for: String::new(),
            last_code: None,
            stages: Stages::default(),
            policy: WorkerPolicy::of(worker),
            guard: Guard::start(worker, folder.dir.clone(), log.clone())?,
            redaction: Redaction { send_tracebacks: worker.send_tracebacks, log: log.clone() },
            log,
            model_files,
            files,
            folder,
        };
        this.reload()?;
        // Whether a shipped app has the hook is known only at the end of its run.
        let may_export =
            worker.apps.is_some() || this.apps.own().iter().any(|it| it.description.exports);
        if let Some(path) =
            worker.save_model.as_ref().filter(|_| !may_export || this.passes_calls_on)
        {
            final_model::check_is_a_file(path)?;
        }
        this.apps.check_own().map(|()| this)
    }

    /// The apps that it can serve now. With `--apps`, this reads that folder.
    pub fn served(&self) -> ServedApps {
        self.apps.announced()
    }

    /// Ends the processes of the shipped apps that have been revoked. An idle worker must call this
    /// regularly: a run stops calling a worker that has revoked its app, so no call would end the process.
    pub fn unload_revoked(&mut self) {
        self.apps.unload_revoked();
    }

    /// The version of its first app, which is all that a run of the first release knows of it.
    pub fn version(&self) -> String {
        self.apps.own().first().map(|app| app.identity.version.clone()).unwrap_or_default()
    }

    /// The worker's temporary files.
    pub fn files(&self) -> &FilePool {
        &self.files
    }

    /// Loads the worker's own apps again. If one fails, the others are still loaded.
    pub fn reload(&mut self) -> Result<()> {
        let count = self.apps.own_count;
        let reload = |index| self.load(index, &mut || true)?.map(Outcome::into_started).transpose();
        let results: Vec<_> = (0..count).map(reload).collect();
        results.into_iter().try_for_each(|result| result.map(drop))
    }

    pub(super) fn load(
        &mut self,
        index: usize,
        is_wanted: IsWanted<'_>,
    ) -> Result<Option<Outcome>> {
        let copy = &mut self.apps.all[index].copies.current;
        (copy.serves, copy.loaded) = (None, Instant::now());
        let loaded = copy.app.load(is_wanted)?;
        self.apps.describe_current(index, loaded.as_ref()).map(|()| loaded)
    }

    /// Logs trouble with the worker's own files, and gives as much of it as may leave the device.
    /// `None` if `error` is of another kind.
    pub fn file_trouble(&self, error: &redpoll_sys::Error) -> Option<String> {
        self.redaction.file_trouble(error)
    }

    pub(super) fn redact(&self, what: &str, outcome: Option<Outcome>) -> Option<Outcome> {
        outcome.map(|outcome| self.redaction.apply(what, outcome))
    }
}
