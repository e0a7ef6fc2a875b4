//! What a Mapper remembers from one step of `all_reduce` to the next.

use std::collections::HashSet;

use crate::Id;

#[derive(Default)]
pub(super) struct StepState {
    pub(super) next_step: u64,
    /// The step result that was returned last. A repeat of that step must not return it again.
    pub(super) last_result: Option<Id>,
    /// The steps that this Mapper's threads are in.
    pub(super) under_way: HashSet<u64>,
    /// The digest of the last value that was left in the store after a timeout, or written twice.
    pub(super) leftover_digest: Option<blake3::Hash>,
}
