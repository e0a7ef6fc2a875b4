//! The Mapper, which is the public API of a store.

mod all_reduce;
mod step_result;
mod step_state;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use redpoll_aggregate::fold::Op;
use redpoll_sys::names::check_name;
use redpoll_sys::process::{PerProcess, host_name};
use redpoll_tensor::Value;

use crate::reduce::Reduction;
use crate::{Address, Claim, Condition, Error, Id, Listing, Result, Space, Terms};
use step_state::StepState;

/// The prefix of the name of the space that holds a Mapper's values.
const VALUES: &str = "map/";

/// Values that devices share under one name, each under its key.
///
/// A reader gets a whole value or an error. Threads can share a Mapper, and a forked process can go
/// on using it.
pub struct Mapper {
    name: String,
    address: Address,
    key: String,
    ttl: Option<Duration>,
    values: Space,
    /// Who holds which key.
    claims: Space,
    /// What `all_reduce` exchanges.
    steps: Space,
    own: PerProcess<Registration>,
    /// Held while a thread makes a claim.
    claiming: PerProcess<()>,
}

#[derive(Default)]
struct Registration {
    /// Whether this process registered the key, and so needs its claim to publish under it.
    is_registered: bool,
    claim: Option<Arc<Claim>>,
    step_state: StepState,
}

impl Mapper {
    /// The Mapper called `name` in `store`: a directory, a URL, or a file that holds a URL. It gets
    /// a unique key. The store is not touched until it is needed.
    pub fn new(name: &str, store: impl AsRef<OsStr>) -> Result<Self> {
        check_name("a Mapper's name", name).map_err(Error::Invalid)?;
        if name.contains("://") && name.starts_with("redis") {
            return Err(Error::Invalid(
                "a store's URL was given in the place of a Mapper's name".into(),
            ));
        }
        let address = Address::parse(store)?;
        let [values, claims, steps] =
            [VALUES, "claims/", "steps/"].map(|kind| Space::new(&address, format!("{kind}{name}")));
        let key =
            format!("{}-{}-{}", host_name(), std::process::id(), &Id::new()?.to_string()[..12]);
        Ok(Self {
            name: name.into(),
            address,
            key,
            ttl: None,
            values,
            claims,
            steps,
            own: PerProcess::new(),
            claiming: PerProcess::new(),
        })
    }

    /// Registers `key` as this device's, until the Mapper is dropped. Fails if a live device has it.
    /// An older Mapper in this process loses the key, and its next [`Mapper::map`] fails.
    pub fn with_key(self, key: &str) -> Result<Self> {
        let mapper = self.with_unregistered_key(key)?;
        let claim = Claim::take(&mapper.claims, key, Value::None, true)?;
        *mapper.own.lock() = Registration {
            is_registered: true,
            claim: Some(claim.into()),
            ..Registration::default()
        };
        Ok(mapper)
    }

    /// Lets the values that this Mapper publishes expire after `ttl`.
    pub fn with_ttl(self, ttl: Duration) -> Self {
        Self { ttl: Some(ttl), ..self }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// This device's key.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// Publishes `value` under this device's key, in one atomic step.
    pub fn map(&self, value: &Value) -> Result<()> {
        self.map_as(&self.key, value, None)
    }

    /// Publishes `value` under `key`. Without a `ttl`, the Mapper's own applies; `Duration::MAX` is
    /// forever.
    pub fn map_as(&self, key: &str, value: &Value, ttl: Option<Duration>) -> Result<()> {
        check_name("a key", key).map_err(Error::Invalid)?;
        let ttl = ttl.or(self.ttl).filter(|ttl| *ttl != Duration::MAX);
        if ttl.is_some_and(|ttl| ttl.is_zero()) {
            return Err(Error::Invalid("ttl must be above 0 seconds".into()));
        }
        if key == self.key && self.own.lock().is_registered {
            self.claim()?;
        }
        self.values.put(key, value, Terms { ttl, ..Terms::default() }).map(drop)
    }

    /// The value of `key`.
    pub fn get(&self, key: &str) -> Result<Option<Value>> {
        Ok(self.values.get(key)?.map(|(_, value)| value))
    }

    /// The keys that have a value, in byte order.
    pub fn keys(&self) -> Result<Vec<String>> {
        Ok(self.list()?.entries.into_iter().map(|entry| entry.key).collect())
    }

    /// Every value, by its key.
    pub fn all_gather(&self) -> Result<BTreeMap<String, Value>> {
        let mut all = BTreeMap::new();
        self.values.for_each(&self.list()?.entries, |entry, value| {
            all.insert(entry.key, value);
            Ok(())
        })?;
        Ok(all)
    }

    /// Combines all values element by element, in key order. `initial` counts as one more, ahead of
    /// them; a bare number stands for a value full of it.
    pub fn reduce(&self, op: Op, initial: Option<&Value>) -> Result<Value> {
        self.reduce_without(None, op, initial)
    }

    /// Frees what has expired or been abandoned, and gives the keys.
    pub fn refresh(&self) -> Result<Vec<String>> {
        self.values.sweep()?;
        self.steps.sweep()?;
        self.keys()
    }

    /// Publishes `value` under every key that has one, and gives those keys.
    pub fn reset_all(&self, value: &Value) -> Result<Vec<String>> {
        let keys = self.keys()?;
        keys.iter().try_for_each(|key| self.map_as(key, value, None))?;
        Ok(keys)
    }

    /// Removes the value of `key`, and says whether there was one.
    pub fn remove(&self, key: &str) -> Result<bool> {
        self.values.remove(key, Condition::Always)
    }

    /// Removes every value, and what `all_reduce` has left.
    pub fn clear(&self) -> Result<()> {
        self.values.clear()?;
        self.steps.clear()
    }

    /// The claim on this device's key. One that is missing or has been lost is made anew.
    fn claim(&self) -> Result<Arc<Claim>> {
        let _guard = self.claiming.lock();
        let held = self.own.lock().claim.clone();
        if let Some(claim) = held.filter(|claim| claim.check().is_ok()) {
            return Ok(claim);
        }
        let claim = Arc::new(Claim::take(&self.claims, &self.key, Value::None, false)?);
        let _lost = self.own.lock().claim.replace(claim.clone());
        Ok(claim)
    }
}

/// For the other crates of the workspace.
#[doc(hidden)]
impl Mapper {
    /// The names of the Mappers at `address` that have values.
    pub fn names(address: &Address) -> Result<Vec<String>> {
        let spaces = Space::names(address)?;
        Ok(spaces.iter().filter_map(|space| space.strip_prefix(VALUES)).map(Into::into).collect())
    }

    /// For a copy of a Mapper that another process has registered.
    pub fn with_unregistered_key(self, key: &str) -> Result<Self> {
        check_name("a key", key).map_err(Error::Invalid)?;
        Ok(Self { key: key.into(), own: PerProcess::new(), ..self })
    }

    /// [`Mapper::reduce`], leaving out the value of `key`.
    pub fn reduce_without(
        &self,
        key: Option<&str>,
        op: Op,
        initial: Option<&Value>,
    ) -> Result<Value> {
        let mut entries = self.list()?.entries;
        entries.retain(|entry| Some(entry.key.as_str()) != key);
        Ok(Reduction { op, initial, label: |key| key }.run(&self.values, &entries)?.0)
    }

    /// Whether this Mapper took its key from an older Mapper in this process.
    pub fn has_displaced(&self) -> bool {
        self.own.lock().claim.as_ref().is_some_and(|claim| claim.has_displaced())
    }

    /// Gives up the key.
    pub fn release(&self) {
        let _claim = self.own.lock().claim.take();
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn list(&self) -> Result<Listing> {
        self.values.list()
    }
}

impl fmt::Debug for Mapper {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Mapper");
        fields
            .field("name", &self.name)
            .field("store", &self.address)
            .field("key", &self.key)
            .finish()
    }
}
