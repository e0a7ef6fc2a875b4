//! Finds chains of tasks that could be one task at no cost in parallelism.

use crate::{Graph, TaskId};

impl Graph {
    /// Splits the tasks into chains, each from first to last. Within a chain, a task is the only
    /// input and the only reader of its neighbours, and `may_join(input, reader)` holds.
    ///
    /// Tasks on a cycle of such links are chains of one.
    pub fn chains(&self, may_join: impl Fn(TaskId, TaskId) -> bool) -> Vec<Vec<TaskId>> {
        let readers = self.reversed();
        let next = |task: &TaskId| match *readers.of(*task) {
            [reader] if self.of(reader).len() == 1 && may_join(*task, reader) => Some(reader),
            _ => None,
        };
        let is_first = |task: &TaskId| !matches!(self.of(*task), [input] if next(input).is_some());
        let firsts = self.ids().filter(is_first);
        let mut chains: Vec<Vec<_>> =
            firsts.map(|first| std::iter::successors(Some(first), next).collect()).collect();
        let indices = self.indices(&chains.concat());
        chains.extend(
            self.ids().filter(|task| indices[*task as usize] == TaskId::MAX).map(|t| vec![t]),
        );
        chains
    }
}
