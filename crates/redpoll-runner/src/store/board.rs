//! What the coordinator and its workers put where, as `docs/formats.md` describes it.

use redpoll_store::{Address, Condition, Error, Id, Result, Space};
use redpoll_tensor::Value;

use crate::{Fault, Outcome};

const PROTOCOL: i64 = 1;

/// The key of the coordinator's claim.
pub(super) const COORDINATOR: &str = "coordinator";
/// Beside it, the key that is written when a run has played its rounds.
pub(super) const ENDED: &str = "ended";

pub(super) struct Board {
    pub(super) address: Address,
    pub(super) run: Space,
    /// Each worker's claim on its name.
    pub(super) workers: Space,
    /// What many calls need. The opening is under the token of the coordinator's claim.
    pub(super) shared: Space,
    pub(super) calls: Space,
    pub(super) replies: Space,
}

impl Board {
    pub(super) fn at(address: &Address) -> Self {
        let [run, workers, shared, calls, replies] =
            ["run", "workers", "shared", "calls", "replies"]
                .map(|name| Space::new(address, format!("train/{name}")));
        Self { address: address.clone(), run, workers, shared, calls, replies }
    }

    /// Removes all that is on its way.
    pub(super) fn clear(&self) -> Result<()> {
        [&self.calls, &self.replies, &self.shared].into_iter().try_for_each(Space::clear)
    }
}

/// Whether the same request may work in a moment.
pub(super) fn is_passing(error: &Error) -> bool {
    matches!(error, Error::Unreachable(_) | Error::Damaged(_) | Error::Contended(_))
}

/// Reads `key`, whose writer puts it again if it is missing. So a damaged value is removed.
pub(super) fn read_or_discard<T>(
    space: &Space,
    key: &str,
    read: impl FnOnce(&Space) -> Result<T>,
) -> Result<T> {
    let found = read(space);
    if let Err(Error::Damaged(_)) = found {
        space.remove(key, Condition::Always)?;
    }
    found
}

/// What a claim says of a worker or a coordinator.
#[derive(Debug, PartialEq)]
pub(super) struct Badge {
    protocol: i64,
    version: String,
    /// The coordinator for which a worker has run its `setup`.
    pub(super) prepared_for: Option<Id>,
    /// The call whose reply a worker holds, and for which the store has no room.
    pub(super) no_room_for: Option<Id>,
}

impl Badge {
    pub(super) fn new(version: &str, prepared_for: Option<Id>) -> Self {
        Self { protocol: PROTOCOL, version: version.into(), prepared_for, no_room_for: None }
    }

    /// Why this worker can't serve the `run`.
    pub(super) fn mismatch_with(&self, run: &Self) -> Option<String> {
        if self.protocol != run.protocol {
            let (own, other) = (self.protocol, run.protocol);
            Some(format!(
                "its Redpoll speaks protocol {own}, and the run's {other}: upgrade the older"
            ))
        } else {
            crate::mismatch(&self.version, &run.version)
        }
    }

    pub(super) fn to_value(&self) -> Value {
        Value::dict([
            ("protocol", self.protocol.into()),
            ("version", self.version.as_str().into()),
            ("prepared_for", self.prepared_for.map(|id| id.to_string()).into()),
            ("no_room_for", self.no_room_for.map(|id| id.to_string()).into()),
        ])
    }

    /// One that can't be read has protocol 0.
    pub(super) fn from_value(mut value: Value) -> Self {
        Self {
            protocol: value.take("protocol").unwrap_or(0),
            version: value.take("version").unwrap_or_default(),
            prepared_for: take_id(&mut value, "prepared_for").ok(),
            no_room_for: take_id(&mut value, "no_room_for").ok(),
        }
    }
}

fn take_id(value: &mut Value, name: &str) -> Result<Id> {
    Ok(value.take::<String>(name)?.parse()?)
}

/// What a worker hears before its first call.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Opening {
    /// It stays the same when the run is resumed.
    pub(super) run: String,
    pub(super) content: Value,
}

impl Opening {
    pub(super) fn to_value(&self) -> Value {
        Value::dict([("run", self.run.as_str().into()), ("content", self.content.clone())])
    }

    pub(super) fn from_value(mut value: Value) -> Result<Self> {
        Ok(Self { run: value.take("run")?, content: value.take("content")? })
    }
}

/// A call, as it lies under its worker's name.
#[derive(Debug, PartialEq)]
pub(super) struct Order {
    /// The key of its reply.
    pub(super) id: Id,
    /// The token of its coordinator's claim.
    pub(super) from: Id,
    pub(super) function: String,
    pub(super) argument: Value,
    /// The key of its shared value.
    pub(super) shared: Id,
}

impl Order {
    pub(super) fn to_value(&self) -> Value {
        Value::dict([
            ("id", self.id.to_string().into()),
            ("from", self.from.to_string().into()),
            ("function", self.function.as_str().into()),
            ("argument", self.argument.clone()),
            ("shared", self.shared.to_string().into()),
        ])
    }

    pub(super) fn from_value(mut value: Value) -> Result<Self> {
        Ok(Self {
            id: take_id(&mut value, "id")?,
            from: take_id(&mut value, "from")?,
            function: value.take("function")?,
            argument: value.take("argument")?,
            shared: take_id(&mut value, "shared")?,
        })
    }
}

pub(super) fn reply_to_value(outcome: Outcome) -> Value {
    match outcome {
        Outcome::Returned(value) => Value::dict([("returned", value)]),
        Outcome::Raised(fault) => {
            Value::dict([("raised", fault.kind.into()), ("detail", fault.detail.into())])
        }
        Outcome::Crashed(how) => Value::dict([("crashed", how.into())]),
    }
}

pub(super) fn reply_from_value(mut value: Value) -> Outcome {
    let mut read = || {
        Ok(
            match (
                value.take::<Option<String>>("raised")?,
                value.take::<Option<String>>("crashed")?,
            ) {
                (Some(kind), _) => {
                    Outcome::Raised(Fault::new(kind, &value.take::<String>("detail")?))
                }
                (_, Some(how)) => Outcome::Crashed(Fault::new("", &how).detail),
                _ => Outcome::Returned(value.take("returned")?),
            },
        )
    };
    read().unwrap_or_else(|error: redpoll_sys::Error| Outcome::Raised(error.into()))
}
