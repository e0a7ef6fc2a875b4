//! Revises an order so that each task runs as soon as its inputs exist.
//!
//! A source then starts only when nothing else can run, so a large result is never held for the
//! sake of a small one, whatever the sizes are. Dask's local schedulers treat any order this way.

use super::shape::GraphShape;
use crate::TaskId;

/// The old order `tasks` decides among sources, and among tasks that become ready together. Its
/// first `given` tasks stay first.
pub(super) fn eager(shape: &GraphShape<'_>, tasks: &[TaskId], given: TaskId) -> Vec<TaskId> {
    let GraphShape { inputs, readers, .. } = shape;
    let (indices, mut pending) = (inputs.indices(tasks), inputs.counts());
    let mut order = Vec::with_capacity(tasks.len());
    order.extend(0..given);
    let given_readers = (0..given).flat_map(|task| readers.of(task));
    given_readers.for_each(|reader| pending[*reader as usize] -= 1);
    let rest = tasks[given as usize..].iter().rev().copied();
    let mut ready: Vec<_> = rest.filter(|task| pending[*task as usize] == 0).collect();
    while let Some(task) = ready.pop() {
        order.push(task);
        let start = ready.len();
        for &reader in readers.of(task) {
            pending[reader as usize] -= 1;
            if pending[reader as usize] == 0 {
                ready.push(reader);
            }
        }
        ready[start..].sort_unstable_by_key(|task| !indices[*task as usize]);
    }
    order
}
