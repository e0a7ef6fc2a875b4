//! Puts off the tasks that an order runs earlier than is good.
//!
//! Read backwards, an order ends a result at its task, and brings one to life at its last reader. A
//! task that would bring no more to life than it ends can be taken at once, and no moment gets fuller
//! for it.

use super::{Sizes, Survey};
use crate::Id;

pub(super) fn polish(survey: &Survey<'_>, sizes: &Sizes, order: &[Id]) -> Vec<Id> {
    let Survey { inputs, readers, .. } = survey;
    // For each task, the readers that have not been taken, and the size of the inputs that are not alive.
    let mut untaken = readers.counts();
    let freed = |task: &Id| f64::from(sizes.freed(*task));
    let mut unlit: Vec<f64> =
        inputs.ids().map(|task| inputs.of(task).iter().map(freed).sum()).collect();
    let (mut is_lit, mut is_taken) = (vec![false; inputs.len()], vec![false; inputs.len()]);
    is_taken[..sizes.given as usize].fill(true);
    let (mut rest, mut free) = (order.iter().rev().copied(), Vec::<Id>::new());
    let mut tasks = Vec::with_capacity(inputs.len());
    while let Some(task) = free.pop().or_else(|| rest.next()) {
        if std::mem::replace(&mut is_taken[task as usize], true) {
            continue;
        }
        tasks.push(task);
        for &input in inputs.of(task) {
            untaken[input as usize] -= 1;
            let lights = !std::mem::replace(&mut is_lit[input as usize], true);
            let sharers = if lights { readers.of(input) } else { &[] };
            sharers.iter().for_each(|sharer| unlit[*sharer as usize] -= freed(&input));
            free.extend(sharers.iter().chain([&input]).filter(|other| {
                let other = **other as usize;
                is_lit[other] && untaken[other] == 0 && unlit[other] <= f64::from(sizes.of[other])
            }));
        }
    }
    tasks.extend((0..sizes.given).rev());
    tasks.reverse();
    tasks
}
