//! Computes once the facts about a graph that all ordering heuristics need.

use crate::{Cycle, Graph, TaskId};

/// A graph's edges in both directions, and what follows from them for each task.
pub(super) struct GraphShape<'a> {
    pub(super) inputs: &'a Graph,
    pub(super) readers: Graph,
    /// All tasks, each after its inputs.
    pub(super) sorted: Vec<TaskId>,
    /// The tasks that nothing reads.
    pub(super) finals: Vec<TaskId>,
    /// How many tasks each one needs, counting a task once for each path to it.
    pub(super) weights: Vec<f64>,
    /// Whether each task downstream of a task has only one input. All of them can then run at once
    /// after it, and leave no result alive.
    pub(super) is_unary_tail: Vec<bool>,
}

impl<'a> GraphShape<'a> {
    pub(super) fn new(inputs: &'a Graph) -> Result<Self, Cycle> {
        let (sorted, readers) = (inputs.toposort()?, inputs.reversed());
        let (mut weights, mut is_unary_tail) = (vec![0.0; inputs.len()], vec![false; inputs.len()]);
        for &task in &sorted {
            let below = inputs.of(task).iter().map(|input| weights[*input as usize]);
            weights[task as usize] = 1.0 + below.sum::<f64>();
        }
        for &task in sorted.iter().rev() {
            let follows =
                |reader: &TaskId| is_unary_tail[*reader as usize] && inputs.of(*reader).len() == 1;
            is_unary_tail[task as usize] = readers.of(task).iter().all(follows);
        }
        let finals = inputs.ids().filter(|task| readers.of(*task).is_empty()).collect();
        Ok(Self { inputs, readers, sorted, finals, weights, is_unary_tail })
    }
}
