//! The apps that a worker serves: its own, and the shipped ones that it may run.

use std::path::{Path, PathBuf};

use redpoll_privacy::masking::PublicKey;
use redpoll_sys::{Error as DataError, IoContext, text};
use redpoll_tensor::file_pool::FilePool;
use redpoll_tensor::{Value, record};
use tempfile::TempDir;

use super::copies::AppCopies;
use crate::apps::{AppChoice, AppIdentity, AppsFolder, Obstacle, Offer, ServedApps};
use crate::child::{Code, Launch, Supervisor};
use crate::hardware::cores;
use crate::{Description, Error, Outcome, Result, RunInfo, Worker};

/// How many runs' shipped apps stay loaded.
const MAX_SHIPPED: usize = 4;

/// An approved app that is about to be loaded.
#[derive(Clone)]
pub struct ShippedApp {
    /// What to load, as `redpoll worker` takes an app. It is in a new copy of the verified files.
    pub path: PathBuf,
    /// Its name and version by the run's word, and its digest.
    pub identity: AppIdentity,
    /// Its files.
    pub offer: Offer,
}

/// Says how to run a shipped app.
pub type ShippedLoader = Box<dyn Fn(ShippedApp) -> Code>;

/// What a worker can run.
pub struct WorkerCode {
    /// The apps that it is started with.
    pub own: Vec<Code>,
    /// `None` where shipped apps can't run.
    pub shipped: Option<ShippedLoader>,
    /// See [`Service::passes_calls_on`](crate::Service::passes_calls_on).
    pub passes_calls_on: bool,
}

impl From<Code> for WorkerCode {
    fn from(code: Code) -> Self {
        Self { own: vec![code], shipped: None, passes_calls_on: false }
    }
}

pub(super) struct ServedApp {
    pub(super) copies: AppCopies,
    /// What it said of itself when it was last loaded.
    pub(super) description: Description,
    pub(super) identity: AppIdentity,
    shipped: Option<ShippedCopy>,
}

/// A copy of a shipped app's files, and the start of a run that it is loaded for.
struct ShippedCopy {
    run: String,
    coordinator: String,
    _files: TempDir,
}

impl ServedApp {
    pub(super) fn is_shipped(&self) -> bool {
        self.shipped.is_some()
    }
}

/// The apps that a worker serves. Its own come first in `all`.
pub(super) struct AppList {
    pub(super) all: Vec<ServedApp>,
    pub(super) own_count: usize,
    include: Vec<String>,
    shipping: Option<(AppsFolder, ShippedLoader)>,
    signers: Vec<PublicKey>,
    files: FilePool,
    threads: Option<usize>,
    processes: usize,
}

impl AppList {
    /// Loads nothing yet.
    pub(super) fn new(worker: &Worker, code: WorkerCode, files: FilePool) -> Result<Self> {
        let shipping = match (&worker.apps, code.shipped) {
            (Some(dir), Some(loader)) => {
                std::fs::create_dir_all(dir).cannot("make the folder", dir)?;
                Some((AppsFolder(dir.clone()), loader))
            }
            (Some(_), None) => return Err(Error::Invalid("shipped apps need Python".into())),
            (None, _) => None,
        };
        let mut list = Self {
            all: Vec::new(),
            own_count: code.own.len(),
            include: worker.include.clone(),
            shipping,
            signers: worker.approve_from.clone(),
            files,
            // Each process would otherwise take all cores.
            threads: worker
                .threads
                .or((worker.processes > 1).then(|| (cores() / worker.processes).max(1))),
            processes: worker.processes,
        };
        code.own.into_iter().for_each(|code| list.add(code, AppIdentity::default(), None));
        Ok(list)
    }

    fn add(&mut self, code: Code, identity: AppIdentity, shipped: Option<ShippedCopy>) {
        let launch = Launch::new(code, self.files.clone(), self.threads);
        let copies =
            AppCopies::new(Supervisor::new(Launch { processes: self.processes, ..launch }));
        self.all.push(ServedApp { copies, description: Description::default(), identity, shipped });
    }

    pub(super) fn own(&self) -> &[ServedApp] {
        &self.all[..self.own_count]
    }

    /// Keeps what the app at `index` has said of itself, if it has `loaded`, and hashes its files.
    pub(super) fn describe(&mut self, index: usize, loaded: Option<&Outcome>) -> Result<()> {
        let (Some(Outcome::Returned(description)), app) = (loaded, &mut self.all[index]) else {
            return Ok(());
        };
        app.description = record::from_value(description.clone())?;
        let Description { name, version, source, .. } = app.description.clone();
        if !app.is_shipped() {
            // A worker may have several apps, and a glob of `include` may be meant for only one of them.
            let manifest = source.and_then(|source| {
                let own = self.include.iter().filter(|pattern| source.has_match(pattern));
                source.manifest(&own.cloned().collect::<Vec<_>>()).ok()
            });
            app.identity = AppIdentity { name, version, digest: manifest.map(|it| it.digest()) };
        }
        Ok(())
    }

    /// As `describe`, and also sets the identity of the app's current copy, which is the one that has `loaded`.
    pub(super) fn describe_current(
        &mut self,
        index: usize,
        loaded: Option<&Outcome>,
    ) -> Result<()> {
        self.describe(index, loaded)?;
        let ServedApp { copies, identity, .. } = &mut self.all[index];
        copies.current.identity = identity.clone();
        Ok(())
    }

    /// Fails unless runs can tell the worker's own apps apart, and each glob of `include` finds a file.
    pub(super) fn check_own(&self) -> Result<()> {
        let names: Vec<_> = self.served().own.into_iter().map(|app| app.name).collect();
        if let Some(index) = (1..names.len()).find(|at| names[..*at].contains(&names[*at])) {
            let name = names[index].as_deref().map_or("no name".into(), text::line);
            return Err(Error::Invalid(format!(
                "two of the apps have {name}: give each its own, with App(name=...)"
            )));
        }
        for pattern in &self.include {
            let sources = || self.own().iter().filter_map(|app| app.description.source.as_ref());
            if !sources().any(|source| source.has_match(pattern)) {
                sources()
                    .try_for_each(|it| it.manifest(std::slice::from_ref(pattern)).map(drop))?;
            }
        }
        Ok(())
    }

    /// Its own apps that train. The approved apps are left out, so that this does not read their folder.
    fn served(&self) -> ServedApps {
        let own = self.own().iter().filter(|app| app.description.trains);
        let own = own.map(|app| app.identity.clone()).collect();
        ServedApps { own, takes_offers: self.shipping.is_some(), ..ServedApps::default() }
    }

    /// What the worker announces.
    pub(super) fn announced(&self) -> ServedApps {
        let offers = self.shipping.as_ref().map(|(folder, _)| folder.announced(&self.signers));
        let (approved, waiting) = offers.unwrap_or_default();
        ServedApps { approved, waiting, ..self.served() }
    }

    /// Which app is to serve `run`, by the approvals as they are now.
    pub(super) fn choose(&self, run: &RunInfo) -> Result<Result<AppChoice, Obstacle>> {
        let mut served = self.served();
        if let Some(((folder, _), digest)) =
            self.shipping.as_ref().zip(run.header.app.digest.as_ref())
        {
            served.approved.extend(folder.runnable(digest, &self.signers)?.map(|app| app.digest));
        }
        Ok(served.choose(&run.header).map(|choice| match choice {
            AppChoice::Own(number) => {
                let mut training =
                    (0..self.own_count).filter(|at| self.all[*at].description.trains);
                AppChoice::Own(training.nth(number).unwrap_or_default())
            }
            shipped => shipped,
        }))
    }

    /// The index of the shipped app with `digest`, in a copy of its files that `run` has to itself.
    pub(super) fn shipped(&mut self, run: &RunInfo, digest: &str) -> Result<usize> {
        let is_loaded = |app: &ServedApp| {
            app.shipped.as_ref().is_some_and(|copy| copy.coordinator == run.coordinator)
                && app.identity.digest.as_deref() == Some(digest)
        };
        if let Some(index) = self.all.iter().position(is_loaded) {
            return Ok(index);
        }
        self.unload_shipped(run);
        let unapproved = || Error::Unapproved(digest.into());
        let (folder, loader) = self.shipping.as_ref().ok_or_else(unapproved)?;
        let offer =
            folder.read(&folder.runnable(digest, &self.signers)?.ok_or_else(unapproved)?)?;
        // The copy is made of the bytes that were hashed, so no edit and no other file gets into it.
        let scratch = self.files.folder();
        let copy = TempDir::with_prefix_in("app-", scratch).cannot("make a folder in", scratch)?;
        offer.write(copy.path(), false)?;
        let (path, identity) = (copy.path().join(&offer.manifest().entry), run.header.app.clone());
        let code = loader(ShippedApp { path, identity: identity.clone(), offer });
        let excess = (self.all.len() - self.own_count).saturating_sub(MAX_SHIPPED - 1);
        self.all.drain(self.own_count..self.own_count + excess);
        let (run, coordinator) = (run.id.clone(), run.coordinator.clone());
        self.add(code, identity, Some(ShippedCopy { run, coordinator, _files: copy }));
        Ok(self.all.len() - 1)
    }

    /// Ends the shipped apps that serve `run`, or an earlier start of it.
    pub(super) fn unload_shipped(&mut self, run: &RunInfo) {
        self.all.retain(|app| app.shipped.as_ref().is_none_or(|copy| copy.run != run.id));
    }

    /// Whether the shipped app with this `identity` may run now. Not if its approval can't be read.
    pub(super) fn may_run(&self, identity: &AppIdentity) -> bool {
        let found = self.shipping.as_ref().zip(identity.digest.as_ref());
        found.is_some_and(|((folder, _), digest)| {
            folder.runnable(digest, &self.signers).is_ok_and(|app| app.is_some())
        })
    }

    /// Ends the shipped apps that may no longer run.
    pub(super) fn unload_revoked(&mut self) {
        let mut all = std::mem::take(&mut self.all);
        all.retain(|app| !app.is_shipped() || self.may_run(&app.identity));
        self.all = all;
    }

    /// Stores what `run` offers. Gives whether it may run (`None` while it waits), and its folder.
    pub(super) fn take_offer(&self, run: &RunInfo, offer: Value) -> Result<(Option<bool>, &Path)> {
        let refuse = |why: &str| Error::TurnedAway(format!("it refuses the shipped app: {why}"));
        let (folder, _) = self.shipping.as_ref().ok_or_else(|| refuse("it has no --apps"))?;
        let store = || {
            let offer = Offer::from_value(offer)?;
            if Some(offer.manifest().digest()) != run.header.app.digest {
                return Err(DataError::invalid("its files do not have the run's digest"));
            }
            folder.add(&offer, &run.header.app, &self.signers)
        };
        match store() {
            Err(DataError::Invalid(why)) => Err(refuse(&why)),
            other => Ok((other?, &folder.0)),
        }
    }
}
