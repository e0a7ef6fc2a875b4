//! Whole values by key, on any back end.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use redpoll_sys::process::PerProcess;
use redpoll_sys::text;
use redpoll_tensor::codec::{Encoded, decode};
use redpoll_tensor::{Spool, Value};

use crate::address::StoreLocation;
use crate::directory::Directory;
use crate::reader::{SnapshotReader, batches};
use crate::redis::Redis;
use crate::store::Store;
use crate::{Address, Condition, Entry, Error, Id, Listing, Result, Terms, chunk};

/// The bytes of values that are held at a time, while many are read.
const BATCH: usize = 16 << 20;
/// The most tries of a read whose value keeps changing.
const READS: usize = 20;

/// All spaces of one store share its connections.
static OPEN: PerProcess<HashMap<Address, Weak<dyn Store>>> = PerProcess::new();

/// The values under one name in a store. Making one does no I/O.
#[derive(Clone)]
pub struct Space {
    store: Arc<dyn Store>,
    name: String,
}

impl Space {
    /// The space called `name` in the store at `address`.
    pub fn new(address: &Address, name: impl Into<String>) -> Self {
        let mut open = OPEN.lock();
        open.retain(|_, store| store.strong_count() > 0);
        let store = open.get(address).and_then(Weak::upgrade).unwrap_or_else(|| match &address.0 {
            StoreLocation::Directory(root) => Arc::new(Directory::new(root.clone())),
            StoreLocation::Redis(url) => Arc::new(Redis::new((**url).clone())),
        });
        open.insert(address.clone(), Arc::downgrade(&store));
        Self { store, name: name.into() }
    }

    /// The names of the spaces at `address` that hold something, in order.
    pub fn names(address: &Address) -> Result<Vec<String>> {
        let mut names = Self::new(address, "").store.spaces()?;
        names.sort_unstable();
        names.dedup();
        Ok(names)
    }

    /// The entries, in the byte order of their keys.
    pub fn list(&self) -> Result<Listing> {
        let mut listing = self.store.list(&self.name)?;
        listing.entries.sort_unstable_by(|a, b| a.key.cmp(&b.key));
        Ok(listing)
    }

    pub(crate) fn check_no_outage(&self, period: Duration) -> Result<()> {
        self.store.check_no_outage(period)
    }

    /// The entry of `key`.
    pub fn entry(&self, key: &str) -> Result<Option<Entry>> {
        self.store.entry(&self.name, key)
    }

    /// Stores `value` under `key`, in one atomic step. Gives the new id, or `None` if the condition
    /// does not hold.
    pub fn put(&self, key: &str, value: &Value, terms: Terms) -> Result<Option<Id>> {
        let value = Encoded::new(value)?;
        if value.size() as u64 > chunk::MAX_SIZE {
            return Err(Error::Invalid("a stored value takes at most 1 TiB".into()));
        }
        retry_if_contended(2, || self.store.put(&self.name, key, &value, terms)).map_err(|error| {
            match error {
                Error::Contended(cause) => Error::Contended(format!(
                    "the value of {} was not written: {cause}",
                    text::line(key)
                )),
                other => other,
            }
        })
    }

    /// The value of `key`, in memory.
    pub fn get(&self, key: &str) -> Result<Option<(Entry, Value)>> {
        Ok(self.get_all(&[key])?.pop())
    }

    fn get_all(&self, keys: &[&str]) -> Result<Vec<(Entry, Value)>> {
        self.read(keys, |reader| {
            Ok(reader.entries().iter().cloned().zip(reader.values()?).collect())
        })
    }

    /// Hands `visit` the present value of each of `entries` that still has one.
    pub(crate) fn for_each(
        &self,
        entries: &[Entry],
        mut visit: impl FnMut(Entry, Value) -> Result<()>,
    ) -> Result<()> {
        // Small values count as 4 KiB, so that no request keeps Redis busy for long.
        for batch in batches(entries, BATCH, |entry| entry.size.max(BATCH / 4096)) {
            let keys: Vec<_> = batch.iter().map(|entry| entry.key.as_str()).collect();
            self.get_all(&keys)?.into_iter().try_for_each(|(entry, value)| visit(entry, value))?;
        }
        Ok(())
    }

    /// The value of `key`. A large one is kept in `spool`, and never held in memory.
    pub fn download(&self, key: &str, spool: &mut Spool) -> Result<Option<Value>> {
        self.read(&[key], |reader| {
            if reader.entries().first().is_none_or(|entry| entry.size <= chunk::STRIDE) {
                return Ok(reader.values()?.pop());
            }
            let mut read = Ok(());
            let data = spool.append(|writer| {
                let mut written = Ok(());
                // After a write error the stream is still read to its end, so that the error is not
                // mistaken for one of the store.
                read = reader.stream(0, |bytes| {
                    if written.is_ok() {
                        written = writer.write_all(bytes);
                    }
                    Ok(())
                });
                written
            })?;
            read.and_then(|()| reader.with_key_in_error(0, decode(&data)).map(Some))
        })
    }

    /// Runs `work` on the values of `keys`, and again if a writer replaced one meanwhile.
    pub(crate) fn read<T>(
        &self,
        keys: &[&str],
        mut work: impl FnMut(&SnapshotReader<'_>) -> Result<T>,
    ) -> Result<T> {
        retry_if_contended(READS, || work(&SnapshotReader::open(&*self.store, &self.name, keys)?))
    }

    /// Removes `key` if `condition` holds, and says whether it did.
    pub fn remove(&self, key: &str, condition: Condition) -> Result<bool> {
        Ok(self.store.remove(&self.name, &[(key, condition)])? > 0)
    }

    /// Removes each of `entries` that has not been replaced.
    pub fn remove_all<'a>(&self, entries: impl IntoIterator<Item = &'a Entry>) -> Result<()> {
        let keys: Vec<_> =
            entries.into_iter().map(|entry| (&*entry.key, Condition::Is(entry.id))).collect();
        keys.chunks(4096).try_for_each(|keys| self.store.remove(&self.name, keys).map(drop))
    }

    /// Removes everything, even if it is damaged.
    pub fn clear(&self) -> Result<()> {
        self.store.clear(&self.name)
    }

    /// Frees what has expired, and what killed writers have left.
    pub fn sweep(&self) -> Result<()> {
        self.store.sweep(&self.name)
    }
}

fn retry_if_contended<T>(tries: usize, mut work: impl FnMut() -> Result<T>) -> Result<T> {
    (1..tries).fold(work(), |result, _| match result {
        Err(Error::Contended(_)) => work(),
        other => other,
    })
}
