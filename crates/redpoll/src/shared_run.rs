//! A [`Run`] for a language without borrowing, where hooks, threads and forks can all reach it.
//!
//! The caller keeps its own copy of the config, which users may change at any time. That copy is
//! saved before each round, and replaced if the round or another process has changed it.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use redpoll_sys::exclusive::{Exclusive, Reentered};
use redpoll_sys::process::lock;

use crate::{Dict, Model, Run, RunError, Value};

/// A run that does one round at a time, and whose progress can be read during a round.
pub struct SharedRun {
    /// `None` once it is closed.
    run: Exclusive<Option<Run>>,
    /// The number and the model of the last committed round.
    latest: Mutex<(u64, Model)>,
    is_playing: AtomicBool,
    is_closed: AtomicBool,
    process: u32,
}

/// Why a call on a [`SharedRun`] failed.
#[derive(Debug, thiserror::Error)]
pub enum SharedRunError {
    /// A round is under way, or this process is a fork.
    #[error(
        "a run does one round at a time, in the process that made it; within a round, its hook calls clients through its server"
    )]
    Busy,
    /// The run was called from its own callback.
    #[error(transparent)]
    Reentered(#[from] Reentered),
    /// The run's own error.
    #[error(transparent)]
    Run(#[from] RunError),
}

type Result<T = ()> = std::result::Result<T, SharedRunError>;

impl SharedRun {
    /// Takes over `run`, for this process.
    pub fn new(run: Run) -> Self {
        Self {
            latest: Mutex::new((run.round(), run.model().clone())),
            run: Exclusive::new(Some(run)),
            is_playing: false.into(),
            is_closed: false.into(),
            process: std::process::id(),
        }
    }

    /// The number of the last committed round.
    pub fn round(&self) -> u64 {
        lock(&self.latest).0
    }

    /// The last committed round's model, or the first model.
    pub fn model(&self) -> Model {
        lock(&self.latest).1.clone()
    }

    /// Whether a round, or a call outside of one, is under way.
    pub fn is_playing(&self) -> bool {
        self.is_playing.load(Ordering::SeqCst)
    }

    /// Whether the run is open, between rounds, and in the process that made it.
    pub fn is_idle(&self) -> bool {
        !self.is_playing() && !self.is_fork() && !self.is_closed.load(Ordering::SeqCst)
    }

    fn is_fork(&self) -> bool {
        std::process::id() != self.process
    }

    /// Runs `work` on the run, once no other thread uses it.
    pub fn with<T>(
        &self,
        work: impl FnOnce(&mut Run) -> std::result::Result<T, RunError>,
    ) -> Result<T> {
        let closed = || RunError::Invalid("the run is closed".into());
        Ok(self.run.with(|run| work(run.as_mut().ok_or_else(closed)?))??)
    }

    /// Checkpoints `config`. During a round it does nothing: the next round saves the caller's copy.
    pub fn set_config(&self, config: Dict) -> Result {
        if self.is_playing() { Ok(()) } else { self.with(|run| run.set_config(config)) }
    }

    /// Saves `config`, and runs `work` that calls clients, such as a round.
    ///
    /// If `work` changes the run's config, `newer` gets the config that must replace the caller's copy.
    /// That holds after an error too, which may have come after the commit.
    pub fn play<T>(
        &self,
        config: Dict,
        newer: &mut Option<Dict>,
        work: impl FnOnce(&mut Run) -> std::result::Result<T, RunError>,
    ) -> Result<T> {
        struct Playing<'a>(&'a AtomicBool);
        impl Drop for Playing<'_> {
            fn drop(&mut self) {
                self.0.store(false, Ordering::SeqCst);
            }
        }
        if self.is_fork() || self.is_playing.swap(true, Ordering::SeqCst) {
            return Err(SharedRunError::Busy);
        }
        let _playing = Playing(&self.is_playing);
        self.with(|run| {
            run.set_config(config)?;
            let (before, result) = (run.config().clone(), work(run));
            *lock(&self.latest) = (run.round(), run.model().clone());
            let has_changed = !Value::are_identical_dicts(&before, run.config());
            *newer = has_changed.then(|| run.config().clone());
            result
        })
    }

    /// Ends the workers and frees the folder, if the run is idle.
    pub fn pause(&self) -> Result {
        if self.is_idle() {
            self.run.with(|run| run.iter_mut().for_each(Run::pause))?;
        }
        Ok(())
    }

    /// Drops the run, if it is idle.
    pub fn close(&self) -> Result {
        if self.is_idle() {
            self.run.with(|run| *run = None)?;
            self.is_closed.store(true, Ordering::SeqCst);
        }
        Ok(())
    }
}
