//! A snapshot of values in Redis. Their chunks are pinned, so that a writer does not delete them.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use redpoll_sys::process::lock;

use super::index::{NO_ARGUMENTS, SpaceIndex, entry};
use crate::store::{Part, Snapshot, Visit};
use crate::{Entry, Error, Id, Result, chunk};

pub(super) struct PinnedValues<'a> {
    index: SpaceIndex<'a>,
    reader: String,
    entries: Vec<Entry>,
    /// The one chunk of each small value.
    bodies: Vec<Option<Vec<u8>>>,
    pinned_at: Mutex<Instant>,
    is_unreachable: AtomicBool,
}

impl<'a> PinnedValues<'a> {
    pub(super) fn open(index: SpaceIndex<'a>, keys: &[&str]) -> Result<Self> {
        type Found = (Option<String>, Option<u64>, Option<Vec<u8>>);
        let (reader, pinned_at) = (Id::new()?.to_string(), Instant::now().into());
        let found: Vec<redis::Value> = index.call("open", (&reader, index.lease_ms(), keys))?;
        let (entries, bodies) = Default::default();
        let mut this =
            Self { index, reader, entries, bodies, pinned_at, is_unreachable: false.into() };
        for (key, found) in keys.iter().zip(found) {
            let (head, expires, body): Found = super::reply::parse(found)?;
            if head.is_some() || expires.is_some() {
                this.entries.push(entry((*key).into(), head, expires)?);
                this.bodies.push(body);
            }
        }
        Ok(this)
    }

    fn large(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.size > chunk::SMALL)
    }

    fn keep_pins(&self) -> Result<()> {
        let mut pinned_at = lock(&self.pinned_at);
        if pinned_at.elapsed() > self.index.lease() / 4 {
            *pinned_at = Instant::now();
            let ids: Vec<_> = self.large().map(|entry| entry.id.to_string()).collect();
            self.index.call::<()>("pin", (&self.reader, self.index.lease_ms(), ids.join(" ")))?;
        }
        Ok(())
    }

    fn fetch(&self, wanted: &[Part], visit: &mut Visit<'_>) -> Result<()> {
        let is_small = |part: &Part| self.entries[part.entry].size <= chunk::SMALL;
        let large: Vec<_> = wanted.iter().filter(|part| !is_small(part)).collect();
        let get = |part: &&Part| {
            self.index.on_chunk("GET", self.entries[part.entry].id, part.chunk, NO_ARGUMENTS)
        };
        let mut rest = wanted.iter().copied();
        // Visits the small values up to the next large one, and returns that one.
        let mut next_large = |visit: &mut Visit<'_>| -> Result<Option<Part>> {
            loop {
                match rest.next() {
                    Some(part) if is_small(&part) => {
                        visit(part, self.bodies[part.entry].as_deref())?
                    }
                    other => return Ok(other),
                }
            }
        };
        if !large.is_empty() {
            self.keep_pins()?;
            self.index.pool.run(&large.iter().map(get).collect::<Vec<_>>(), |_, reply| {
                let stored: Option<Vec<u8>> = super::reply::parse(reply)?;
                next_large(visit)?.map_or(Ok(()), |part| visit(part, stored.as_deref()))
            })?;
        }
        next_large(visit).map(drop)
    }
}

impl Snapshot for PinnedValues<'_> {
    fn entries(&self) -> &[Entry] {
        &self.entries
    }

    fn read(&self, wanted: &[Part], visit: &mut Visit<'_>) -> Result<()> {
        let result = self.fetch(wanted, visit);
        self.is_unreachable
            .fetch_or(matches!(result, Err(Error::Unreachable(_))), Ordering::Relaxed);
        result
    }
}

impl Drop for PinnedValues<'_> {
    fn drop(&mut self) {
        // Pins expire by themselves, so there is no need to wait for a server that takes no writes.
        self.index.max_wait = Duration::ZERO;
        if !*self.is_unreachable.get_mut() && self.large().next().is_some() {
            let _ = self.index.change("sweep", &self.reader);
        }
    }
}
