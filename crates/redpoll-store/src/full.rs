//! Tells a store that has no room from one that refuses for another reason.

use crate::Error;

impl Error {
    /// Whether the same write may work once there is room.
    #[doc(hidden)]
    pub fn is_full(&self) -> bool {
        match self {
            // These are the words of `redis/connection.rs` for Redis's `OOM`.
            Self::Refused(text) => text.contains(" is full"),
            Self::Data(redpoll_sys::Error::Io { cause, .. }) => redpoll_sys::is_full(cause),
            _ => false,
        }
    }
}
