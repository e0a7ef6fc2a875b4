//! Puts off the tasks that an order runs earlier than is good.
//!
//! Read backwards, an order ends a result at its task, and brings one to life at its last reader. A
//! task that would bring at most one to life can be taken at once, and no moment gets fuller for it.

use super::{Order, Survey};
use crate::Id;

pub(super) fn polish(survey: &Survey<'_>, order: &Order) -> Order {
    let Survey { inputs, readers, .. } = survey;
    // For each task, the readers that have not been taken, and the inputs that are not alive.
    let (mut untaken, mut unlit) = (readers.counts(), inputs.counts());
    let (mut is_lit, mut is_taken) = (vec![false; inputs.len()], vec![false; inputs.len()]);
    let (mut rest, mut free) = (order.tasks.iter().rev().copied(), Vec::<Id>::new());
    let (mut tasks, mut alive, mut peak) = (Vec::with_capacity(inputs.len()), 0, 0);
    while let Some(task) = free.pop().or_else(|| rest.next()) {
        if std::mem::replace(&mut is_taken[task as usize], true) {
            continue;
        }
        tasks.push(task);
        alive -= usize::from(is_lit[task as usize]);
        for &input in inputs.of(task) {
            untaken[input as usize] -= 1;
            let lights = !std::mem::replace(&mut is_lit[input as usize], true);
            alive += usize::from(lights);
            let sharers = if lights { readers.of(input) } else { &[] };
            sharers.iter().for_each(|sharer| unlit[*sharer as usize] -= 1);
            free.extend(sharers.iter().chain([&input]).filter(|other| {
                let other = **other as usize;
                is_lit[other] && untaken[other] == 0 && unlit[other] <= 1
            }));
        }
        peak = peak.max(alive);
    }
    tasks.reverse();
    Order { tasks, peak }
}
