//! The messages of `fleet.proto`, and its limits.

use std::time::Duration;

#[allow(missing_docs, unreachable_pub, clippy::all, clippy::undocumented_unsafe_blocks)]
mod generated {
    tonic::include_proto!("redpoll.fleet.v1");
}

pub use generated::*;

impl Hook {
    /// Whether a worker goes on with this request when its line is cut, and keeps the answer.
    pub(crate) fn outlasts_a_cut(&self) -> bool {
        !self.request.is_empty() && matches!(self.step(), hook::Step::Call | hook::Step::End)
    }
}

/// The longest message.
pub(crate) const MAX_MESSAGE: usize = 1 << 20;
/// The longest of a manager's answers that list things.
pub(crate) const MAX_LISTING: usize = 256 << 20;
pub(crate) const MAX_PROFILE: usize = 64 << 10;

/// How often each end of a connection says that it is there.
pub(crate) const BEAT: Duration = Duration::from_secs(5);
/// After this long without a byte, the other end counts as gone.
pub(crate) const SILENCE: Duration = Duration::from_secs(20);

/// The heartbeats that one end of a connection sends.
pub(crate) fn beats() -> impl futures_util::Stream<Item = Nothing> {
    use futures_util::StreamExt;
    let mut interval = tokio::time::interval(BEAT);
    interval.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    tokio_stream::wrappers::IntervalStream::new(interval).map(|_| Nothing {})
}
