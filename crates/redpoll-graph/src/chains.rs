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

    /// The chains that Dask fuses in a graph of nodes. No chain continues past a `kept` task, and a
    /// `blocked` task is a chain of its own.
    ///
    /// Tasks from `self.len()` on are inputs from outside the graph, and are in no chain. `kept`
    /// has an entry for them too, and `blocked` does not.
    pub fn fusable_chains(mut self, kept: &[bool], mut blocked: Vec<bool>) -> Vec<Vec<TaskId>> {
        let inside = self.len();
        self.pad(kept.len());
        blocked.resize(kept.len(), true);
        // As in Dask, a task at which chains meet is not the start of another.
        let readers = self.reversed();
        for task in self.ids().filter(|task| self.of(*task).len() > 1) {
            blocked[task as usize] |=
                self.of(task).iter().any(|input| readers.of(*input).len() == 1);
        }
        let mut chains = self.chains(|input, reader| {
            !(kept[input as usize] || blocked[input as usize] || blocked[reader as usize])
        });
        chains.retain(|chain| (chain[0] as usize) < inside);
        chains
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chains_end_at_kept_and_blocked_tasks_and_leave_out_outside_inputs() {
        let graph: Graph = [[5], [0], [1], [2], [3]].into_iter().collect();
        let only = |task, len| (0..len).map(|other| other == task).collect::<Vec<_>>();
        let chains = graph.fusable_chains(&only(1, 6), only(4, 5));
        assert_eq!(chains, [vec![0, 1], vec![2, 3], vec![4]]);
    }
}
