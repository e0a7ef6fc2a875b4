//! The Redis keys of one space, and the calls of `space.lua`, which maintains them.

use std::fmt::Display;
use std::sync::LazyLock;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use redis::{FromRedisValue, Script, ToRedisArgs, cmd};
use redpoll_sys::text;

use super::pool::{RedisPool, RedisRequest};
use super::topology::slot;
use crate::{Entry, Error, Id, Result, chunk};

const SOURCE: &str = include_str!("space.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'/');
/// How many short requests are pipelined at a time.
const BATCH: usize = 256;
/// No arguments.
pub(super) const NO_ARGUMENTS: Option<&str> = None;

pub(super) struct SpaceIndex<'a> {
    pub(super) pool: &'a RedisPool,
    /// The braces put all of the space's keys in one slot.
    key_prefix: String,
    slot: u16,
    /// How long a call of the script waits for a server that can't serve yet.
    pub(super) max_wait: Duration,
}

impl<'a> SpaceIndex<'a> {
    pub(super) fn new(pool: &'a RedisPool, space: &str) -> Self {
        let tag = utf8_percent_encode(space, ESCAPED).to_string();
        let key_prefix = format!("{}:{{{tag}}}", pool.url.prefix);
        Self { pool, key_prefix, slot: slot(&tag), max_wait: pool.url.timeout }
    }

    /// A glob that matches one key of each space.
    pub(super) fn pattern(pool: &RedisPool) -> String {
        format!("{}:{{*}}:heads", pool.url.prefix)
    }

    pub(super) fn space_of(key: &str) -> Option<String> {
        let (tag, _) = key.split_once('{')?.1.split_once('}')?;
        Some(percent_decode_str(tag).decode_utf8().ok()?.into_owned())
    }

    /// How long a writer or a reader may be silent before it counts as dead.
    pub(super) fn lease(&self) -> Duration {
        2 * self.pool.url.timeout
    }

    pub(super) fn lease_ms(&self) -> u64 {
        self.lease().as_millis() as u64
    }

    pub(super) fn call<T: FromRedisValue>(
        &self,
        verb: &str,
        arguments: impl ToRedisArgs,
    ) -> Result<T> {
        let keys = ["heads", "expiry", "bodies", "loose", "readers"]
            .map(|key| format!("{}:{key}", self.key_prefix));
        let command = |name: &str, script: &str| {
            let mut command = cmd(name);
            command.arg(script).arg(keys.len()).arg(&keys).arg(verb).arg(&arguments);
            RedisRequest::at(self.slot, &command)
        };
        match self.pool.ask_within(self.max_wait, command("EVALSHA", SCRIPT.get_hash())) {
            Err(Error::Refused(cause)) if cause.contains("NOSCRIPT") => {
                self.pool.ask_within(self.max_wait, command("EVAL", SOURCE))
            }
            other => other,
        }
    }

    /// Calls a verb of the script that returns a count and unused chunks, and deletes those chunks.
    pub(super) fn change(&self, verb: &str, arguments: impl ToRedisArgs) -> Result<i64> {
        let (count, garbage): (i64, Vec<String>) = self.call(verb, arguments)?;
        // The change has been made. What is not deleted now is reported again.
        let _ = garbage.chunks(BATCH).try_for_each(|blobs| self.delete(blobs));
        Ok(count)
    }

    fn delete(&self, blobs: &[String]) -> Result<()> {
        let most = chunk::MAX_SIZE.div_ceil(chunk::STRIDE as u64) as usize;
        let chunks =
            blobs.iter().filter_map(|blob| blob.split_once(':')).flat_map(|(id, count)| {
                (0..count.parse().unwrap_or(0).min(most)).map(move |index| (id, index))
            });
        self.run_all(
            chunks.map(|(id, index)| self.on_chunk("DEL", id, index, NO_ARGUMENTS)),
            |_| Ok(()),
        )?;
        self.pool.ask(RedisRequest::at(
            self.slot,
            cmd("ZREM").arg(format!("{}:loose", self.key_prefix)).arg(blobs),
        ))
    }

    /// A command whose key is that of a chunk.
    pub(super) fn on_chunk(
        &self,
        command: &str,
        id: impl Display,
        index: usize,
        rest: impl ToRedisArgs,
    ) -> RedisRequest {
        let key = format!("{}:chunk:{id}:{index}", self.pool.url.prefix);
        RedisRequest::at(slot(&key), cmd(command).arg(&key).arg(rest))
    }

    /// Makes any number of short requests.
    pub(super) fn run_all(
        &self,
        requests: impl Iterator<Item = RedisRequest>,
        mut visit: impl FnMut(redis::Value) -> Result<()>,
    ) -> Result<()> {
        let mut requests = requests.peekable();
        while requests.peek().is_some() {
            let batch: Vec<_> = requests.by_ref().take(BATCH).collect();
            self.pool.run(&batch, |_, reply| visit(reply))?;
        }
        Ok(())
    }
}

pub(super) fn blob(id: Id, count: usize) -> String {
    format!("{id}:{count}")
}

/// The entry of a key that the index knows. An `expires` of 0 is never.
pub(super) fn entry(key: String, head: Option<String>, expires: Option<u64>) -> Result<Entry> {
    let what = || format!("the value of {}", text::line(&key));
    let (Some(head), Some(expires)) = (head, expires) else {
        return Err(Error::Damaged(format!(
            "Redis has evicted {}: write it again, or clear the rest",
            what()
        )));
    };
    let fields = match head.split(' ').collect::<Vec<_>>()[..] {
        ["1", id, _, size, written] => {
            id.parse().ok().zip(size.parse().ok()).zip(written.parse().ok())
        }
        [version, ..] if version.parse().is_ok_and(|version: u8| version > 1) => {
            return Err(Error::too_new(&what(), version));
        }
        _ => None,
    };
    match fields {
        Some(((id, size), written)) if (1..=chunk::MAX_SIZE).contains(&(size as u64)) => {
            Ok(Entry { key, id, size, written, expires: (expires != 0).then_some(expires) })
        }
        _ => Err(Error::Damaged(format!("{} is damaged", what()))),
    }
}
