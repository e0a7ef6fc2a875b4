//! The messages of `fleet.proto`, and its limits.

use std::time::Duration;

#[allow(missing_docs, unreachable_pub, clippy::all, clippy::undocumented_unsafe_blocks)]
mod generated {
    tonic::include_proto!("redpoll.fleet.v1");
}

pub use generated::*;

/// The longest message.
pub(crate) const MAX_MESSAGE: usize = 1 << 20;
/// The longest of a manager's answers that list things.
pub(crate) const MAX_LISTING: usize = 256 << 20;
pub(crate) const MAX_PROFILE: usize = 64 << 10;

/// How often each end of a connection says that it is there.
pub(crate) const BEAT: Duration = Duration::from_secs(5);
/// After this long without a byte, the other end counts as gone.
pub(crate) const SILENCE: Duration = Duration::from_secs(20);

/// The bytes that a stream may have on their way. It allows 100 MB/s with 150 ms to a round trip.
pub(crate) const STREAM_WINDOW: u32 = 16 << 20;
/// As large as it can be, so that a stream that is not read holds up no other.
pub(crate) const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
/// The longest frame of HTTP/2.
pub(crate) const MAX_HTTP_FRAME: u32 = 512 << 10;

/// The beats of one end.
pub(crate) fn beats() -> impl futures_util::Stream<Item = Nothing> {
    use futures_util::StreamExt;
    let mut interval = tokio::time::interval(BEAT);
    interval.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    tokio_stream::wrappers::IntervalStream::new(interval).map(|_| Nothing {})
}
