//! Runs of tasks that could be one task at no cost in parallelism.

use crate::{Graph, Id};

impl Graph {
    /// Splits the tasks into chains, each from first to last. Within a chain, a task is the only
    /// input and the only reader of its neighbours, and `may_join(input, reader)` holds.
    ///
    /// Tasks on a cycle of such links are chains of one.
    pub fn chains(&self, may_join: impl Fn(Id, Id) -> bool) -> Vec<Vec<Id>> {
        let readers = self.reversed();
        let next = |task: &Id| match *readers.of(*task) {
            [reader] if self.of(reader).len() == 1 && may_join(*task, reader) => Some(reader),
            _ => None,
        };
        let is_first = |task: &Id| !matches!(self.of(*task), [input] if next(input).is_some());
        let firsts = self.ids().filter(is_first);
        let mut chains: Vec<Vec<_>> =
            firsts.map(|first| std::iter::successors(Some(first), next).collect()).collect();
        let places = self.places(&chains.concat());
        chains.extend(self.ids().filter(|task| places[*task as usize] == Id::MAX).map(|t| vec![t]));
        chains
    }
}
