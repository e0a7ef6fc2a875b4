//! Which device each name belongs to.
//!
//! A request gives a kind or a name, so no text may be both: else a device could draw to itself what
//! is meant for another.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::PathBuf;

use redpoll_sys::names::file_name;
use redpoll_sys::{IoContext, atomic, text};
use redpoll_tensor::codec::sealed::Format;
use redpoll_tensor::record;
use serde::{Deserialize, Serialize};

use super::folder::ManagerFolder;
use crate::net::tls::sha256;
use crate::{Error, Result};

const FORMAT: Format = Format { name: "worker's name", version: 1 };
const MAX_NAMES: usize = 100_000;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) struct Binding {
    name: String,
    kind: String,
    /// The hash of the device's secret.
    hash: String,
}

impl Binding {
    pub(super) fn new(name: &str, kind: &str, secret: &[u8]) -> Self {
        Self { name: name.into(), kind: kind.into(), hash: hex::encode(sha256(secret)) }
    }

    pub(super) fn save(&self, path: PathBuf) -> Result<()> {
        Ok(FORMAT.save_private(record::to_value(self), &path)?)
    }
}

pub(super) struct Names {
    bound: BTreeMap<String, Binding>,
    /// How many names have each kind.
    kinds: HashMap<String, usize>,
    folder: PathBuf,
}

impl Names {
    pub(super) fn open(folder: &ManagerFolder) -> Result<Self> {
        let folder = folder.path("names");
        let entries = fs::read_dir(&folder).cannot("list", &folder)?;
        let mut names = Self { bound: BTreeMap::new(), kinds: HashMap::new(), folder };
        for entry in
            entries.flatten().filter(|entry| !entry.file_name().to_string_lossy().starts_with('.'))
        {
            names.insert(record::from_value(FORMAT.open(&entry.path())?)?);
        }
        Ok(names)
    }

    /// Binds a name to its device. For a new binding, gives the path at which the caller must save it.
    pub(super) fn bind(&mut self, binding: &Binding) -> Result<Option<PathBuf>> {
        let (name, kind) = (text::line(&binding.name), text::line(&binding.kind));
        let old = self.bound.get(&binding.name);
        let own = usize::from(old.is_some_and(|old| old.kind == binding.name));
        Err(Error::AccessDenied(if old == Some(binding) {
            return Ok(None);
        } else if old.is_some_and(|old| old.hash != binding.hash) {
            format!(
                "the name {name} belongs to another device, or to another --dir. If that is lost, have an admin run `redpoll release ADMIN_URL {name}`; otherwise choose another name"
            )
        } else if self.kinds.get(&binding.name).is_some_and(|count| *count > own) {
            format!("{name} is the kind of other workers, so it can't be this one's name")
        } else if binding.kind != binding.name && self.bound.contains_key(&binding.kind) {
            format!("{kind} is the name of another worker, so it can't be this one's kind")
        } else if old.is_none() && self.bound.len() >= MAX_NAMES {
            format!("a manager knows at most {MAX_NAMES} names: have an admin release some")
        } else {
            self.insert(binding.clone());
            return Ok(Some(self.folder.join(file_name(&binding.name))));
        }))
    }

    fn insert(&mut self, binding: Binding) {
        self.forget(&binding.name);
        *self.kinds.entry(binding.kind.clone()).or_default() += 1;
        self.bound.insert(binding.name.clone(), binding);
    }

    pub(super) fn forget(&mut self, name: &str) {
        let Some(Binding { kind, .. }) = self.bound.remove(name) else { return };
        if self.kinds.get_mut(&kind).is_some_and(|count| {
            *count -= 1;
            *count == 0
        }) {
            self.kinds.remove(&kind);
        }
    }

    pub(super) fn release(&mut self, name: &str) -> Result<()> {
        if !self.bound.contains_key(name) {
            return Err(Error::Invalid(format!("no worker has the name {}", text::line(name))));
        }
        let path = self.folder.join(file_name(name));
        fs::remove_file(&path)
            .and_then(|()| atomic::sync_folder(&self.folder))
            .cannot("remove", &path)?;
        self.forget(name);
        Ok(())
    }

    pub(super) fn holds(&self, binding: &Binding) -> bool {
        self.bound.get(&binding.name) == Some(binding)
    }

    /// All names, in order.
    pub(super) fn all(&self) -> impl Iterator<Item = &String> {
        self.bound.keys()
    }
}
