//! A worker's reply as it has arrived, and the limits within which it is decoded.

use redpoll_runner::Result;
use redpoll_tensor::Data;
use redpoll_tensor::codec::decode_at_most;
use redpoll_worker::{Fault, Origin, Outcome};

/// The bytes that a reply may take beyond its limit, for its metrics.
pub(super) const EXTRA_BYTES: usize = 1 << 20;
/// The items that a reply may have beyond its limit, for its metrics.
pub(super) const EXTRA_ITEMS: usize = 1 << 15;

pub(super) enum RawReply {
    /// An encoded value, and the most items that it may have.
    Body(Data, usize, Origin),
    /// A failure, and the hash of the model that the worker already held, if the transfer relied on one.
    Failed(Outcome, Option<String>),
}

impl RawReply {
    pub(super) fn origin(&self) -> Origin {
        match self {
            Self::Body(.., origin) => origin.clone(),
            Self::Failed(_, held) => Origin { held_model: held.clone(), ..Origin::default() },
        }
    }

    pub(super) fn into_outcome(self) -> Result<Outcome> {
        let decoded = match self {
            Self::Body(data, most_items, _) => decode_at_most(&data, most_items),
            Self::Failed(outcome, _) => return Ok(outcome),
        };
        match decoded {
            Err(redpoll_sys::Error::Invalid(why)) => {
                Ok(Outcome::Raised(Fault::new("Error", &format!("its reply is refused: {why}"))))
            }
            value => Ok(Outcome::Returned(value?)),
        }
    }
}
