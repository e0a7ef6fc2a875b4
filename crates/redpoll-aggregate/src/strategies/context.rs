//! What a strategy is given beside a round's updates.

use redpoll_tensor::Dict;

pub(crate) struct RoundContext<'a> {
    /// From 1.
    pub(crate) round: u64,
    pub(crate) state: &'a Dict,
    /// For an optimiser, the state before that one, whose memory it may use.
    pub(crate) spare: Dict,
    /// For an optimiser, whether each tensor is a buffer.
    pub(crate) buffers: &'a [bool],
}
