//! Runs each task as soon as its inputs exist, and so starts a source only when nothing else can run.
//!
//! That never holds a large result for the sake of a small one, whatever the sizes are. It is also
//! what Dask's local schedulers make of any order that they are given.

use super::Survey;
use crate::Id;

/// `tasks` decides among sources, and among tasks that become ready together. The first `given` stay.
pub(super) fn eager(survey: &Survey<'_>, tasks: &[Id], given: Id) -> Vec<Id> {
    let Survey { inputs, readers, .. } = survey;
    let (places, mut lacking) = (inputs.places(tasks), inputs.counts());
    let mut order = Vec::with_capacity(tasks.len());
    order.extend(0..given);
    let given_readers = (0..given).flat_map(|task| readers.of(task));
    given_readers.for_each(|reader| lacking[*reader as usize] -= 1);
    let rest = tasks[given as usize..].iter().rev().copied();
    let mut ready: Vec<_> = rest.filter(|task| lacking[*task as usize] == 0).collect();
    while let Some(task) = ready.pop() {
        order.push(task);
        let start = ready.len();
        for &reader in readers.of(task) {
            lacking[reader as usize] -= 1;
            if lacking[reader as usize] == 0 {
                ready.push(reader);
            }
        }
        ready[start..].sort_unstable_by_key(|task| !places[*task as usize]);
    }
    order
}
