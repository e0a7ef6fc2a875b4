//! Converts a reply of Redis to the type that the caller expects.

use redis::FromRedisValue;

use crate::{Error, Result};

pub(super) fn parse<T: FromRedisValue>(reply: redis::Value) -> Result<T> {
    T::from_redis_value(reply)
        .map_err(|_| Error::Damaged("Redis gave an answer that is not of a Redpoll store".into()))
}
