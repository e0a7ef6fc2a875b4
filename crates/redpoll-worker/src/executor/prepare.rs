//! Before a run's calls: takes its offer, picks the app that is to serve it, and has that set up.

use redpoll_sys::names::file_name;
use redpoll_sys::{atomic, text};
use redpoll_tensor::Value;

use super::served::ServedApp;
use super::state::{Executor, LOADING};
use crate::apps::{AppChoice, Obstacle, short_digest};
use crate::audit::bounded_json;
use crate::child::{Activity, IsWanted};
use crate::client::messages::entry;
use crate::served_runs::{ServedRun, ServedWith};
use crate::{Error, Outcome, Result, RunInfo, Seeding, ServiceOptions};

/// How many forks back a client's state is looked for.
const MAX_ANCESTORS: usize = 100;

impl Executor {
    /// Stores the app that `run` ships. Nothing of it is imported.
    pub fn take_offer(&mut self, run: &RunInfo, offer: Value) -> Result<()> {
        let (may_run, folder) = self.apps.take_offer(run, offer)?;
        let (digest, folder) = (
            short_digest(run.header.app.digest.as_deref().unwrap_or_default()),
            text::path(folder),
        );
        (self.log)(&match may_run {
            Some(true) => format!("a run offers app {digest}, which is approved"),
            Some(false) => format!("a run offers app {digest}, which has been revoked"),
            None => format!(
                "a run offers app {digest}, which waits for approval:\n  redpoll apps show {folder} {digest}\n  redpoll apps approve {folder} {digest}"
            ),
        });
        Ok(())
    }

    /// The index of the app that is to serve `run`. Fails unless one fits, if need be after another
    /// look at its file, and unless the site accepts the run's privacy terms.
    pub fn admit(&mut self, run: &RunInfo) -> Result<usize> {
        let follows = |app: &ServedApp| app.copies.follows(&run.coordinator);
        if let Some(index) = self.apps.own().iter().position(follows) {
            return Ok(index);
        }
        if !self.apps.all.iter().any(follows)
            && let Some(why) = self.guard.objection_to(run)
        {
            return Err(Error::TurnedAway(why));
        }
        let mut choice = self.apps.choose(run)?;
        if matches!(choice, Err(Obstacle::Code(_))) && self.checked_for != run.coordinator {
            self.checked_for.clone_from(&run.coordinator);
            for index in 0..self.apps.own_count {
                let loaded =
                    self.apps.all[index].copies.current.app.another().load(&mut || true)?;
                self.apps.describe(index, loaded.as_ref())?;
                self.redact(LOADING, loaded);
            }
            choice = self.apps.choose(run)?;
        }
        match choice {
            Ok(AppChoice::Own(index)) => {
                self.apps.unload_shipped(run);
                Ok(index)
            }
            Ok(AppChoice::Shipped(digest)) => self.apps.shipped(run, &digest),
            Err(obstacle) => {
                self.apps.unload_shipped(run);
                Err(obstacle.into())
            }
        }
    }

    /// Starts loading the app and running its `setup` for `run`, if that is still needed. Gives the app's index
    /// without waiting.
    pub fn begin_preparing(&mut self, run: &RunInfo) -> Result<usize> {
        let index = self.admit(run)?;
        // `setup` must not see a config that the site does not allow.
        if self.policy.check_config(&run.opening).is_err() {
            return Ok(index);
        }
        let ServedApp { copies, identity, .. } = &mut self.apps.all[index];
        copies.switch_to(run);
        let copy = &mut copies.current;
        // The guard signs for this run's state and opening, so the app must have been prepared with exactly
        // those. The run's id is compared too, since a coordinator could use one id for itself in two runs.
        let has_heard = copy.follows(&run.coordinator)
            && !copy.is_of_another(&run.id)
            && copy.opening.is_identical(&run.opening);
        if has_heard && (copy.app.is_busy() || copy.app.is_idle()) {
            return Ok(index);
        }
        let is_fresh = copy.serves.is_none()
            && copy.identity == *identity
            && run.began.is_none_or(|began| began <= copy.loaded);
        if !is_fresh || !copy.app.is_idle() {
            copy.app.begin_loading()?;
        }
        let options = ServiceOptions {
            dir: self.folder.state_of(&run.id),
            forked_from: ancestors_of(run).map(|id| file_name(id)).collect(),
            device: self.worker.device.clone(),
            threads: None,
            overrides: self.worker.set.clone(),
            seeding: Seeding::on_a_device(self.worker.secret_seed),
            ..ServiceOptions::default()
        };
        // The app's last process may have been ended as it saved its state.
        atomic::remove_drafts(&options.dir);
        copy.app.begin_preparing(&options, &run.opening)?;
        copy.serves = Some((run.id.clone(), run.coordinator.clone()));
        (copy.opening, copy.is_recorded) = (run.opening.clone().copied()?, false);
        Ok(index)
    }

    /// Makes sure that the app is ready for the calls of `run`. If that is no longer wanted it goes
    /// on all the same, so that a `setup` which outlasts a deadline still ends.
    pub fn prepare(&mut self, run: &RunInfo, is_wanted: IsWanted<'_>) -> Result<Option<Outcome>> {
        let index = self.begin_preparing(run)?;
        self.finish_preparing(index, run, is_wanted)
    }

    /// Waits for what `begin_preparing` has begun in the app at `index`.
    pub(super) fn finish_preparing(
        &mut self,
        index: usize,
        run: &RunInfo,
        is_wanted: IsWanted<'_>,
    ) -> Result<Option<Outcome>> {
        if let Err(refusal) = self.policy.check_config(&run.opening) {
            return Ok(self.redact("setup", Some(Outcome::Raised(refusal))));
        }
        while self.apps.all[index].copies.current.app.is_busy() {
            match self.apps.all[index].copies.current.app.wait(is_wanted)? {
                None => return Ok(None),
                Some((Activity::Loading, loaded @ Outcome::Returned(_))) => {
                    self.apps.describe_current(index, Some(&loaded))?;
                    self.check_loaded(index, run)?;
                }
                Some((_, Outcome::Returned(_))) => {}
                Some((Activity::Loading, failed)) => return Ok(self.redact(LOADING, Some(failed))),
                Some((_, failed)) => return Ok(self.redact("setup", Some(failed))),
            }
        }
        Ok(Some(Outcome::Returned(Value::None)))
    }

    /// Fails, and ends the app at `index`, if its file has been changed so that it no longer fits `run`.
    fn check_loaded(&mut self, index: usize, run: &RunInfo) -> Result<()> {
        let obstacle = match self.apps.choose(run)? {
            _ if self.apps.all[index].is_shipped() => return Ok(()),
            Ok(choice) if choice == AppChoice::Own(index) => return Ok(()),
            Ok(_) => Obstacle::Code("its app has been changed".into()),
            Err(obstacle) => obstacle,
        };
        self.apps.all[index].copies.end(&run.coordinator);
        Err(obstacle.into())
    }

    /// Notes for the worker's report that the app at `index` is about to answer `run`.
    pub(super) fn record_serving(&mut self, index: usize, run: &RunInfo) -> Result<()> {
        let app = &mut self.apps.all[index];
        if !app.copies.current.is_recorded {
            let config = bounded_json(entry(&run.opening, "config").unwrap_or(&Value::None));
            let mut served = ServedRun::of(&self.folder.dir, &run.id)?;
            let (is_shipped, policy) = (app.is_shipped(), self.policy.clone());
            if served.note(ServedWith {
                app: app.copies.current.identity.shortened(),
                is_shipped,
                config: config.to_string(),
                policy,
            }) {
                served.save(&self.folder.dir)?;
            }
            app.copies.current.is_recorded = true;
        }
        Ok(())
    }
}

/// The ids of the runs that `run` is a fork of, its parent first.
pub(super) fn ancestors_of(run: &RunInfo) -> impl Iterator<Item = &String> {
    run.header.forked_from.iter().take(MAX_ANCESTORS)
}
