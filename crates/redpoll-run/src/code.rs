//! A run's own code: its identity and, if the run ships it, its files.

use std::path::Path;

use redpoll_privacy::masking::{Peers, SigningKey};
use redpoll_sys::{IoContext, atomic, process, text};
use redpoll_worker::apps::{AppIdentity, AppSource, Manifest, Offer};
use redpoll_worker::guard::keys::{SIGNING_KEY, signing_key};
use redpoll_worker::{App, ShippedApp, Worker};
use tempfile::TempDir;

use crate::{Error, Result, Settings};

/// The folder in a run's own that has a copy of each app that it has shipped.
pub(crate) const SHIPPED: &str = "shipped";

pub(crate) struct RunCode {
    pub(crate) identity: AppIdentity,
    pub(crate) manifest: Option<Manifest>,
    pub(crate) offer: Option<Offer>,
}

impl RunCode {
    /// Hashes the files of `app`. They may be unknown, unless `settings` rely on them.
    pub(crate) fn of(app: &App, settings: &Settings) -> Result<Self> {
        let manifest = app.source.as_ref().map(|source| source.manifest(&settings.include));
        let manifest = match settings.ship || settings.same_code || !settings.include.is_empty() {
            true => Some(manifest.transpose()?.ok_or_else(|| Error::Invalid(
                "ship, same_code and include need an app that is a variable of a file, and not one in a notebook or a function".into(),
            ))?),
            false => manifest.and_then(|it| it.ok()),
        };
        let shipped = app.source.as_ref().zip(manifest.as_ref()).filter(|_| settings.ship);
        let offer = shipped.map(|(source, manifest)| offer_of(source, manifest, settings));
        let offer = offer
            .transpose()
            .map_err(|why| Error::Invalid(format!("cannot ship the app: {why}")))?;
        let (name, version) = (app.name.clone(), app.version.clone());
        let identity =
            AppIdentity { name, version, digest: manifest.as_ref().map(Manifest::digest) };
        Ok(Self { identity, manifest, offer })
    }

    /// The code of a site that passes a larger run's app on, with the signature that it came with.
    pub(crate) fn passed_on(ShippedApp { identity, offer, .. }: ShippedApp) -> Self {
        Self { identity, manifest: Some(offer.manifest().clone()), offer: Some(offer) }
    }

    /// The notice that lists each file that is shipped, if any is.
    pub(crate) fn shipping_notice(&self) -> Option<String> {
        let (offer, digest) = self.offer.as_ref().zip(self.identity.digest.as_ref())?;
        let file =
            |(name, bytes): (&String, &Vec<u8>)| format!("\n  {name} ({} bytes)", bytes.len());
        let signer = offer.signature.as_ref().map(|it| Peers::fingerprint(&it.signer));
        let signed = signer.map_or(String::new(), |key| format!(", signed by {key}"));
        let files: String = offer.files().iter().map(file).collect();
        Some(format!("shipping app {digest}{signed}:{files}"))
    }

    /// Keeps a copy of the shipped files in the run's folder `out`, for whoever asks later what has run.
    pub(crate) fn keep_in(&self, out: &Path) -> Result<()> {
        let Some((offer, digest)) = self.offer.as_ref().zip(self.identity.digest.as_ref()) else {
            return Ok(());
        };
        let (all, own) = (out.join(SHIPPED), out.join(SHIPPED).join(digest));
        if !own.exists() {
            std::fs::create_dir_all(&all).cannot("make the folder", &all)?;
            let draft = TempDir::with_prefix_in(atomic::DRAFT, &all).cannot("write in", &all)?;
            offer.write(&draft.path().join(digest), true)?;
            std::fs::rename(draft.path().join(digest), &own).cannot("write", &own)?;
        }
        Ok(())
    }
}

fn offer_of(source: &AppSource, manifest: &Manifest, settings: &Settings) -> Result<Offer> {
    let out = settings.out.as_deref().and_then(|out| out.canonicalize().ok());
    let root = source.root.canonicalize().cannot("open", &source.root)?;
    let is_the_runs =
        |name: &&String| out.as_ref().is_some_and(|out| root.join(name).starts_with(out));
    if let Some(name) =
        manifest.files.keys().filter(|it| !source.files.contains(it)).find(is_the_runs)
    {
        let why = format!("include finds {}, which is in the run's own folder", text::line(name));
        return Err(Error::Invalid(why));
    }
    let mut offer = Offer::read(&source.root, manifest)?;
    offer.check_no_secrets()?;
    signer(settings)?.inspect(|key| offer.sign(key));
    Ok(offer)
}

/// The key of the given identity, or else of the one that `redpoll identity` makes without flags.
fn signer(settings: &Settings) -> Result<Option<SigningKey>> {
    let dir = settings.identity.clone().unwrap_or_else(|| Worker::new(process::host_name()).dir);
    match (dir.join(SIGNING_KEY).exists(), &settings.identity) {
        (true, _) => Ok(Some(signing_key(&dir)?)),
        (false, None) => Ok(None),
        (false, Some(_)) => Err(Error::Invalid(format!(
            "{} has no {SIGNING_KEY}: make one with `redpoll identity --dir`",
            text::path(&dir)
        ))),
    }
}
