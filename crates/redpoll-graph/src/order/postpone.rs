//! Revises an order by postponing the tasks that it runs too early.
//!
//! The order is rebuilt from its end. Read backwards, a result becomes alive at its last reader,
//! and dies at the task that makes it. A task whose result is at least as large as its inputs that
//! are not yet alive can be taken at once, since that raises the live bytes at no point.

use super::shape::GraphShape;
use super::sizes::SizeModel;
use crate::TaskId;

pub(super) fn postpone(shape: &GraphShape<'_>, sizes: &SizeModel, order: &[TaskId]) -> Vec<TaskId> {
    let GraphShape { inputs, readers, .. } = shape;
    // For each task, the readers that have not been taken, and the size of the inputs that are not
    // alive.
    let mut untaken = readers.counts();
    let freed = |task: &TaskId| f64::from(sizes.freed(*task));
    let mut dead_input_size: Vec<f64> =
        inputs.ids().map(|task| inputs.of(task).iter().map(freed).sum()).collect();
    let (mut is_alive, mut is_taken) = (vec![false; inputs.len()], vec![false; inputs.len()]);
    is_taken[..sizes.given as usize].fill(true);
    let (mut rest, mut free) = (order.iter().rev().copied(), Vec::<TaskId>::new());
    let mut tasks = Vec::with_capacity(inputs.len());
    while let Some(task) = free.pop().or_else(|| rest.next()) {
        if std::mem::replace(&mut is_taken[task as usize], true) {
            continue;
        }
        tasks.push(task);
        for &input in inputs.of(task) {
            untaken[input as usize] -= 1;
            let becomes_alive = !std::mem::replace(&mut is_alive[input as usize], true);
            let sharers = if becomes_alive { readers.of(input) } else { &[] };
            sharers.iter().for_each(|sharer| dead_input_size[*sharer as usize] -= freed(&input));
            free.extend(sharers.iter().chain([&input]).filter(|other| {
                let other = **other as usize;
                is_alive[other]
                    && untaken[other] == 0
                    && dead_input_size[other] <= f64::from(sizes.of[other])
            }));
        }
    }
    tasks.extend((0..sizes.given).rev());
    tasks.reverse();
    tasks
}
