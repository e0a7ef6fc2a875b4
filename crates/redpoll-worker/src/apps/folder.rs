//! A site's `--apps` folder: the apps that it has been offered, and which of them it has approved.
//!
//! Workers add offers, and the site's staff approve and revoke. Each step is one rename, so any of
//! them can be at work at once.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use redpoll_privacy::masking::PublicKey;
use redpoll_sys::seconds::unix_now;
use redpoll_sys::{Error, IoContext, Result, atomic, sha256, text};
use redpoll_tensor::codec::sealed::Format;
use redpoll_tensor::record;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::identity::{AppIdentity, short_digest};
use super::manifest::Manifest;
use super::offer::{AppSignature, Offer};

const OFFER: Format = Format { name: "offer", version: 1 };
const DECISION: Format = Format { name: "decision", version: 1 };
const FILES: &str = "files";
const DECISIONS: &str = "decisions";
/// The most unsigned offers that may wait for a decision. Offers with a trusted signature have a limit of
/// the same size, which is counted apart.
const MAX_UNAPPROVED: usize = 16;
/// How many approved apps a worker announces, of those that it was last offered.
const MAX_ANNOUNCED: usize = 32;

/// What a site has decided about an app, and when, in Unix seconds.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Approval {
    /// False if it has been revoked.
    pub is_approved: bool,
    #[allow(missing_docs)]
    pub time: f64,
}

/// An offer that a site has.
#[derive(Serialize, Deserialize)]
pub struct StoredApp {
    /// Its name and version, by the run's word, and its digest.
    pub identity: AppIdentity,
    #[allow(missing_docs)]
    pub manifest: Manifest,
    /// When it was last offered, in Unix seconds.
    pub offered: f64,
    /// Its signature, if the worker that took the offer trusted that.
    pub signature: Option<AppSignature>,
    /// The digest of `manifest`.
    #[serde(skip)]
    pub digest: String,
    /// `None` while it waits.
    #[serde(skip)]
    pub approval: Option<Approval>,
}

impl StoredApp {
    /// Whether a worker that trusts `signers` may run it. A revocation outweighs a signature.
    fn may_run(&self, signers: &[PublicKey]) -> bool {
        let is_signed =
            || self.signature.as_ref().is_some_and(|it| it.is_by(signers, &self.digest));
        self.approval.map_or_else(is_signed, |approval| approval.is_approved)
    }

    /// As `may_run`, but `None` while it waits for a decision.
    fn verdict(&self, signers: &[PublicKey]) -> Option<bool> {
        Some(self.may_run(signers)).filter(|may_run| *may_run || self.approval.is_some())
    }
}

/// An `--apps` folder, by its path.
pub struct AppsFolder(pub PathBuf);

impl AppsFolder {
    /// The folder that has the files of the app with `digest`.
    pub fn files_of(&self, digest: &str) -> PathBuf {
        self.0.join(digest).join(FILES)
    }

    fn decision_of(&self, digest: &str) -> PathBuf {
        self.0.join(DECISIONS).join(digest)
    }

    /// The offer with `digest`, if it is there.
    pub fn get(&self, digest: &str) -> Result<Option<StoredApp>> {
        let path = self.0.join(digest).join(OFFER.name);
        if !sha256::is_a_hash(digest) {
            return Ok(None);
        }
        let Some(app) = open::<StoredApp>(&OFFER, &path)? else { return Ok(None) };
        if app.manifest.digest() != digest {
            return Err(Error::invalid("it is the offer of another app").in_file(&path));
        }
        let approval = open(&DECISION, &self.decision_of(digest))?;
        Ok(Some(StoredApp { digest: digest.into(), approval, ..app }))
    }

    /// All offers, the oldest first, and the errors of those that can't be read.
    pub fn list(&self) -> Result<(Vec<StoredApp>, Vec<Error>)> {
        let (mut apps, mut errors) = (Vec::new(), Vec::new());
        for entry in fs::read_dir(&self.0).cannot("list", &self.0)?.flatten() {
            match self.get(&entry.file_name().to_string_lossy()) {
                Ok(app) => apps.extend(app),
                Err(error) => errors.push(error),
            }
        }
        apps.sort_by(|a, b| a.offered.total_cmp(&b.offered));
        Ok((apps, errors))
    }

    /// The one offer whose digest begins with `start`.
    pub fn find(&self, start: &str) -> Result<StoredApp> {
        let (start, folder) =
            (start.trim().trim_end_matches(['.', ':']).to_lowercase(), text::path(&self.0));
        if start.len() < 4 {
            return Err(Error::invalid("give at least the first 4 digits of the app's digest"));
        }
        let names = fs::read_dir(&self.0).cannot("list", &self.0)?.flatten();
        let names = names.map(|entry| entry.file_name().to_string_lossy().into_owned());
        let found: Vec<_> =
            names.filter(|it| it.starts_with(&start) && sha256::is_a_hash(it)).collect();
        let why = match &found[..] {
            [_, _, ..] => format!("several apps in {folder} begin with {start}: give more digits"),
            _ => match found.first().map(|digest| self.get(digest)).transpose()?.flatten() {
                Some(app) => return Ok(app),
                None => {
                    format!("{folder} has no app whose digest begins with {}", text::line(&start))
                }
            },
        };
        Err(Error::Invalid(why))
    }

    /// The files of `app`. Fails unless they are still the bytes that its digest stands for.
    pub fn read(&self, app: &StoredApp) -> Result<Offer> {
        let folder = self.files_of(&app.digest);
        let mut offer = Offer::read(&folder, &app.manifest).map_err(|error| match error {
            Error::Invalid(why) => Error::invalid(format!(
                "{why} since it was offered. To get the app again, remove {}",
                text::path(&self.0.join(&app.digest))
            ))
            .in_file(&folder),
            other => other,
        })?;
        offer.signature = app.signature.clone();
        Ok(offer)
    }

    /// Approves `app`, or revokes it.
    pub fn decide(&self, app: &StoredApp, is_approved: bool) -> Result<()> {
        if is_approved {
            self.read(app)?;
        }
        let (path, approval) =
            (self.decision_of(&app.digest), Approval { is_approved, time: unix_now() });
        let folder = atomic::folder_of(&path);
        fs::create_dir_all(folder).cannot("make the folder", folder)?;
        DECISION.save(record::to_value(&approval), &path)
    }

    /// The app with `digest`, if a worker that trusts `signers` may run it now.
    pub(crate) fn runnable(
        &self,
        digest: &str,
        signers: &[PublicKey],
    ) -> Result<Option<StoredApp>> {
        Ok(self.get(digest)?.filter(|app| app.may_run(signers)))
    }

    /// The sorted digests that a worker which trusts `signers` announces as approved, and how many offers wait.
    pub(crate) fn announced(&self, signers: &[PublicKey]) -> (Vec<String>, u32) {
        let apps = self.list().unwrap_or_default().0;
        let waiting = apps.iter().filter(|app| app.verdict(signers).is_none()).count();
        let runnable = apps.into_iter().rev().filter(|app| app.may_run(signers));
        let mut digests: Vec<_> = runnable.take(MAX_ANNOUNCED).map(|app| app.digest).collect();
        digests.sort_unstable();
        (digests, waiting as u32)
    }

    /// Stores `offer`, which a run has called `app`, for a worker that trusts `signers`. Gives whether
    /// that worker may run it, or `None` if it waits for a decision.
    pub(crate) fn add(
        &self,
        offer: &Offer,
        app: &AppIdentity,
        signers: &[PublicKey],
    ) -> Result<Option<bool>> {
        let (manifest, digest) = (offer.manifest().clone(), offer.manifest().digest());
        let signature = offer.signature.clone().filter(|it| it.is_by(signers, &digest));
        let (known, folder) = (self.get(&digest)?, self.0.join(&digest));
        if let Some(mut known) = known {
            // What the site's staff have read stays as it is.
            (known.offered, known.signature) = (unix_now(), signature.or(known.signature));
            OFFER.save(record::to_value(&known), &folder.join(OFFER.name))?;
            return Ok(known.verdict(signers));
        }
        // The folder of this app may have been removed. An approval goes with it, and a revocation stays.
        let decision = self.decision_of(&digest);
        let mut approval: Option<Approval> = open(&DECISION, &decision)?;
        if approval.take_if(|it| it.is_approved).is_some() {
            fs::remove_file(&decision).cannot("remove", &decision)?;
        }
        if approval.is_none() {
            self.make_room(signature.is_some())?;
        }
        let identity = AppIdentity { digest: Some(digest.clone()), ..app.shortened() };
        let app =
            StoredApp { identity, manifest, offered: unix_now(), signature, digest, approval };
        let draft = TempDir::with_prefix_in(atomic::DRAFT, &self.0).cannot("write in", &self.0)?;
        let inner = draft.path().join("app");
        offer.write(&inner.join(FILES), true)?;
        OFFER.save(record::to_value(&app), &inner.join(OFFER.name))?;
        match fs::rename(&inner, &folder).and_then(|()| atomic::sync_folder(&self.0)) {
            // Another worker of this site has been quicker.
            Err(_) if self.get(&app.digest)?.is_some() => {}
            other => other.cannot("write", &folder)?,
        }
        Ok(app.verdict(signers))
    }

    /// Fails if too many unsigned offers wait. If the new offer `is_signed`, the oldest signed offer is removed
    /// instead.
    fn make_room(&self, is_signed: bool) -> Result<()> {
        let mut apps = self.list()?.0;
        apps.retain(|app| app.approval.is_none() && app.signature.is_some() == is_signed);
        let excess = &apps[..apps.len().saturating_sub(MAX_UNAPPROVED - 1)];
        if let Some(oldest) = excess.first().filter(|_| !is_signed) {
            return Err(Error::invalid(format!(
                "{MAX_UNAPPROVED} offers wait there already: the site must first approve or revoke one, such as {}",
                short_digest(&oldest.digest)
            )));
        }
        let folders = excess.iter().map(|app| self.0.join(&app.digest));
        folders.into_iter().try_for_each(|it| fs::remove_dir_all(&it).cannot("remove", &it))
    }
}

fn open<T: serde::de::DeserializeOwned>(format: &Format, path: &Path) -> Result<Option<T>> {
    match format.open(path) {
        Err(Error::Io { cause, .. }) if cause.kind() == ErrorKind::NotFound => Ok(None),
        content => record::from_value(content?).map(Some).map_err(|error| error.in_file(path)),
    }
}
