//! Writes the chunks of a large value, ahead of its commit.

use std::time::Instant;

use redpoll_tensor::codec::Encoded;

use super::index::{NO_ARGUMENTS, SpaceIndex, blob};
use super::reply::parse;
use crate::{Error, Id, Result, chunk};

/// The chunks that are sent at a time.
const BATCH: usize = 4;
/// Each chunk has this expiry until all are written, in case the record of their lease is lost.
const DRAFT_MS: u64 = 24 * 60 * 60 * 1000;

pub(super) fn upload(
    index: &SpaceIndex<'_>,
    value: &Encoded<'_>,
    id: Id,
    ttl: Option<u64>,
) -> Result<()> {
    let count = chunk::count(value.size());
    let lease = (blob(id, count), index.lease_ms());
    index.change("begin", &lease)?;
    let (mut leased, mut batch) = (Instant::now(), Vec::new());
    chunk::cut(value, id, |number, stored| {
        batch.push(index.on_chunk("SET", id, number, (stored, "PX", DRAFT_MS)));
        if batch.len() == BATCH || number + 1 == count {
            index.pool.run(&batch, |_, _| Ok(()))?;
            batch.clear();
        }
        if leased.elapsed() > index.lease() / 4 {
            leased = Instant::now();
            index.call::<()>("extend", &lease)?;
        }
        Ok(())
    })?;

    let keep = |number| match ttl {
        Some(ttl) => index.on_chunk("PEXPIRE", id, number, ttl + index.lease_ms()),
        None => index.on_chunk("PERSIST", id, number, NO_ARGUMENTS),
    };
    index.run_all((0..count).map(keep), |_| Ok(()))?;
    // A value that has already lost a chunk must not replace an intact value.
    index.run_all(
        (0..count).map(|number| index.on_chunk("EXISTS", id, number, NO_ARGUMENTS)),
        |exists| {
            let cause =
                "Redis evicted or lost a chunk of it meanwhile: it may be full, or have restarted";
            parse::<bool>(exists)?.then_some(()).ok_or_else(|| Error::Contended(cause.into()))
        },
    )
}
