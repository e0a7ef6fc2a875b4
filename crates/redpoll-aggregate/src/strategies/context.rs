//! What a strategy is given beside a round's updates.

use redpoll_tensor::Dict;

pub(crate) struct RoundContext<'a> {
    /// The round's number, from 1.
    pub(crate) round: u64,
    /// How many clients the run has; `None` outside a run.
    pub(crate) roster: Option<usize>,
    pub(crate) state: &'a Dict,
    /// For an optimiser, the state that came before `state`. Its memory may be reused for the new
    /// state.
    pub(crate) spare: Dict,
    /// For a strategy that steps from the model, whether each tensor is a buffer.
    pub(crate) buffers: &'a [bool],
}
