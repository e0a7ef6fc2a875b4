//! Guesses from a graph's shape which results are large.
//!
//! No guess is right for all graphs, so there is a low and a high one, and an order must do well
//! under both. Both take for large what is loaded, what several tasks read, and the slices of a chunk.

use super::Survey;
use crate::{Id, Kind};

/// The guessed size of a result that is not large, where a large one's is 1.
pub(crate) const SMALL: f32 = 1.0 / 128.0;

/// Each task's size, as a share of a large result's.
pub(super) struct Guesses {
    /// What a task makes for a single reader is small.
    pub(super) low: Vec<f32>,
    /// It is small only if nothing that follows from it is shared, as in the tree of a final sum.
    pub(super) high: Vec<f32>,
}

impl Guesses {
    /// `kinds` is by task, or empty.
    pub(super) fn new(survey: &Survey<'_>, kinds: &[Kind]) -> Self {
        let Survey { inputs, readers, .. } = survey;
        let (mut low, mut high) = (vec![SMALL; inputs.len()], vec![SMALL; inputs.len()]);
        for &task in survey.sorted.iter().rev() {
            let task_is_large = inputs.of(task).is_empty() || readers.of(task).len() > 1;
            if task_is_large {
                low[task as usize] = 1.0;
            }
            if task_is_large || readers.of(task).iter().any(|next| high[*next as usize] == 1.0) {
                high[task as usize] = 1.0;
            }
        }
        // Tasks of one layer that read the same chunk slice it, and a slice may be all of it.
        let slices = |task: Id| {
            let kind = kinds.get(task as usize).filter(|_| inputs.of(task).len() == 1);
            kind.filter(|kind| matches!(kind, Kind::Layer(_)))
        };
        for pair in inputs.ids().flat_map(|task| readers.of(task).windows(2)) {
            if slices(pair[0]).is_some() && slices(pair[0]) == slices(pair[1]) {
                for &slice in pair {
                    (low[slice as usize], high[slice as usize]) = (1.0, 1.0);
                    // What is made of a slice alone, such as a selection, may be as large.
                    if let &[reader] = readers.of(slice)
                        && inputs.of(reader).len() == 1
                    {
                        high[reader as usize] = 1.0;
                    }
                }
            }
        }
        Self { low, high }
    }
}
