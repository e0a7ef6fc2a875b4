//! Guesses from a graph's shape which results are large.
//!
//! No guess is right for all graphs, so there is a low and a high one, and an order must do well
//! under both. Both count as large: sources, results that several tasks read, and slices of a
//! chunk.

use super::shape::GraphShape;
use crate::{TaskId, TaskKind};

/// The guessed size of a result that is not large, where a large one's is 1.
pub(crate) const SMALL: f32 = 1.0 / 128.0;

/// Each task's size, as a share of a large result's.
pub(super) struct SizeGuesses {
    /// Assumes that a result with a single reader is small.
    pub(super) low: Vec<f32>,
    /// Assumes that a result with a single reader is small only if no result downstream is shared,
    /// as in the tree of a final sum.
    pub(super) high: Vec<f32>,
}

impl SizeGuesses {
    /// `kinds` is by task, or empty.
    pub(super) fn new(shape: &GraphShape<'_>, kinds: &[TaskKind]) -> Self {
        let GraphShape { inputs, readers, .. } = shape;
        let (mut low, mut high) = (vec![SMALL; inputs.len()], vec![SMALL; inputs.len()]);
        for &task in shape.sorted.iter().rev() {
            let task_is_large = inputs.of(task).is_empty() || readers.of(task).len() > 1;
            if task_is_large {
                low[task as usize] = 1.0;
            }
            if task_is_large || readers.of(task).iter().any(|next| high[*next as usize] == 1.0) {
                high[task as usize] = 1.0;
            }
        }
        // Tasks of one layer that read the same chunk slice it, and a slice may be all of it.
        let slices = |task: TaskId| {
            let kind = kinds.get(task as usize).filter(|_| inputs.of(task).len() == 1);
            kind.filter(|kind| matches!(kind, TaskKind::Layer(_)))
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
