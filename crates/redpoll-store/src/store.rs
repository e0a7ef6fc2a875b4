//! The `Store` trait that each back end implements, and the types in its methods.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use redpoll_sys::random;
use redpoll_tensor::codec::Encoded;

use crate::Result;

/// Values by key, in spaces that are independent of each other. Each change to a key is atomic.
pub(crate) trait Store: Send + Sync {
    /// The names of the spaces that hold something, in any order.
    fn spaces(&self) -> Result<Vec<String>>;

    /// The values that have not expired, in any order.
    fn list(&self, space: &str) -> Result<Listing>;

    /// A snapshot of the present values of `keys`.
    fn open(&self, space: &str, keys: &[&str]) -> Result<Box<dyn Snapshot + '_>>;

    /// The entry of `key`, if it has a value.
    fn entry(&self, space: &str, key: &str) -> Result<Option<Entry>> {
        Ok(self.open(space, &[key])?.entries().first().cloned())
    }

    /// Gives the new value's id, unless the condition does not hold.
    fn put(&self, space: &str, key: &str, value: &Encoded<'_>, terms: Terms) -> Result<Option<Id>>;

    /// Removes each key whose condition holds, and counts them.
    fn remove(&self, space: &str, keys: &[(&str, Condition)]) -> Result<usize>;

    /// Removes everything, whatever state it is in.
    fn clear(&self, space: &str) -> Result<()>;

    /// Frees what has expired, and what killed writers have left.
    fn sweep(&self, space: &str) -> Result<()>;

    /// Fails with the cause, if the store has kept this process waiting within the last `period`.
    fn check_no_outage(&self, _period: Duration) -> Result<()> {
        Ok(())
    }
}

/// Values that stay readable while they are replaced, as far as the back end can ensure that.
pub(crate) trait Snapshot: Sync {
    /// The keys that had a value, in the order in which they were asked for.
    fn entries(&self) -> &[Entry];

    /// Hands `visit` each of `wanted` in turn, as it is stored, or `None` if it is gone.
    fn read(&self, wanted: &[Part], visit: &mut Visit<'_>) -> Result<()>;
}

pub(crate) type Visit<'a> = dyn FnMut(Part, Option<&[u8]>) -> Result<()> + 'a;

/// One chunk of one of a snapshot's entries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Part {
    pub(crate) entry: usize,
    pub(crate) chunk: usize,
}

/// A random number that names one writing of a value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub(crate) u128);

impl Id {
    /// A new id. It comes from the system, since a fork would copy a generator's state.
    pub fn new() -> Result<Self> {
        let bytes = random::bytes().map_err(|cause| crate::Error::Refused(cause.to_string()))?;
        Ok(Self(u128::from_le_bytes(bytes)))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl FromStr for Id {
    type Err = redpoll_sys::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let id = u128::from_str_radix(text, 16).map(Self);
        id.map_err(|_| redpoll_sys::Error::Invalid("an id is not hexadecimal".into()))
    }
}

/// What is known of a value without reading it. Times are Unix milliseconds by the store's clock,
/// so devices' own clocks may be wrong.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub struct Entry {
    pub key: String,
    pub id: Id,
    /// The bytes of its encoding.
    pub size: usize,
    pub written: u64,
    pub expires: Option<u64>,
}

/// A space's entries at the time `now`.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Listing {
    pub now: u64,
    pub entries: Vec<Entry>,
}

/// What a key must hold for a change to happen.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(missing_docs)]
pub enum Condition {
    #[default]
    Always,
    Absent,
    Is(Id),
}

impl Condition {
    /// The condition that the key still holds what was `seen`.
    pub fn unchanged(seen: Option<Id>) -> Self {
        seen.map_or(Self::Absent, Self::Is)
    }
}

/// The options of a write.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct Terms {
    pub ttl: Option<Duration>,
    pub condition: Condition,
    /// Whether even a full Redis must take the value. It is meant for small heartbeats.
    pub vital: bool,
}

impl Terms {
    /// The time to live in milliseconds, which a Lua number holds exactly.
    pub(crate) fn ttl_ms(&self) -> Option<u64> {
        self.ttl.map(|ttl| ttl.as_millis().clamp(1, 1 << 48) as u64)
    }
}

/// In a record, an id is its text.
impl serde::Serialize for Id {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> serde::Deserialize<'de> for Id {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
