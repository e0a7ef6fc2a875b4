//! A store in Redis, Valkey or a cluster of either.
//!
//! A space's index lies in one slot, and only `space.lua` changes it. A large value's chunks lie
//! wherever their keys hash to. They are written under a lease before the index names them, and
//! deleted once the index no longer names them and no reader has them pinned.

mod connection;
mod index;
mod pool;
mod reply;
mod snapshot;
mod socket;
mod topology;
mod upload;

use std::collections::HashMap;
use std::time::Duration;

use redis::cmd;
use redpoll_tensor::codec::Encoded;

use crate::address::RedisUrl;
use crate::store::{Snapshot, Store};
use crate::{Condition, Error, Id, Listing, Result, Terms, chunk};
use index::{NO_ARGUMENTS, SpaceIndex};
use pool::{RedisPool, RedisRequest};

pub(crate) struct Redis {
    pool: RedisPool,
}

impl Redis {
    pub(crate) fn new(url: RedisUrl) -> Self {
        Self { pool: RedisPool::new(url) }
    }

    fn index(&self, space: &str) -> SpaceIndex<'_> {
        SpaceIndex::new(&self.pool, space)
    }
}

fn condition_argument(condition: Condition) -> String {
    match condition {
        Condition::Always => "always".into(),
        Condition::Absent => "absent".into(),
        Condition::Is(id) => id.to_string(),
    }
}

impl Store for Redis {
    fn spaces(&self) -> Result<Vec<String>> {
        let mut spaces = Vec::new();
        for slot in self.pool.a_slot_of_each_node()? {
            let mut cursor = 0;
            loop {
                let mut scan = cmd("SCAN");
                scan.arg(cursor)
                    .arg("MATCH")
                    .arg(SpaceIndex::pattern(&self.pool))
                    .arg("COUNT")
                    .arg(1000);
                let (next, keys): (u64, Vec<String>) =
                    self.pool.ask(RedisRequest::at(slot, &scan))?;
                spaces.extend(keys.iter().filter_map(|key| SpaceIndex::space_of(key)));
                if next == 0 {
                    break;
                }
                cursor = next;
            }
        }
        Ok(spaces)
    }

    fn list(&self, space: &str) -> Result<Listing> {
        type Reply = (u64, HashMap<String, String>, HashMap<String, f64>);
        let (now, mut heads, expiry): Reply = self.index(space).call("list", NO_ARGUMENTS)?;
        let mut entries = Vec::with_capacity(heads.len());
        for (key, expires) in expiry {
            let (head, expires) = (heads.remove(&key), expires as u64);
            if expires == 0 || now < expires {
                entries.push(index::entry(key, head, Some(expires))?);
            }
        }
        for (key, head) in heads {
            entries.push(index::entry(key, Some(head), None)?);
        }
        Ok(Listing { now, entries })
    }

    fn open(&self, space: &str, keys: &[&str]) -> Result<Box<dyn Snapshot + '_>> {
        Ok(Box::new(snapshot::PinnedValues::open(self.index(space), keys)?))
    }

    fn put(&self, space: &str, key: &str, value: &Encoded<'_>, terms: Terms) -> Result<Option<Id>> {
        let (index, id, size) = (self.index(space), Id::new()?, value.size());
        let commit = |count: usize, body: &[u8]| {
            let (condition, ttl) =
                (condition_argument(terms.condition), terms.ttl_ms().unwrap_or(0));
            match index.change(
                "put",
                (key, condition, id.to_string(), count, size, ttl, terms.vital, body),
            )? {
                -1 => {
                    Err(Error::Contended("its chunks were cleared away, or took too long".into()))
                }
                done => Ok((done == 1).then_some(id)),
            }
        };
        if size <= chunk::SMALL {
            let mut body = Vec::new();
            chunk::cut(value, id, |_, stored| {
                body.extend(stored);
                Ok(())
            })?;
            return commit(0, &body);
        }
        let result = upload::upload(&index, value, id, terms.ttl_ms())
            .and_then(|()| commit(chunk::count(size), &[]));
        if !matches!(result, Ok(Some(_)) | Err(Error::Unreachable(_))) {
            let _ = index.change("abandon", (index::blob(id, chunk::count(size)), key));
        }
        result
    }

    fn remove(&self, space: &str, keys: &[(&str, Condition)]) -> Result<usize> {
        let keys: Vec<_> =
            keys.iter().map(|(key, condition)| (*key, condition_argument(*condition))).collect();
        Ok(self.index(space).change("remove", keys)? as usize)
    }

    fn clear(&self, space: &str) -> Result<()> {
        self.index(space).change("clear", NO_ARGUMENTS).map(drop)
    }

    fn sweep(&self, space: &str) -> Result<()> {
        self.index(space).change("sweep", "").map(drop)
    }

    fn check_no_outage(&self, period: Duration) -> Result<()> {
        self.pool.check_no_outage(period)
    }
}
