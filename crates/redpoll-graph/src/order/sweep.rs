//! Orders tasks by working forwards, from the large results that are alive to their readers.
//!
//! A walk from the final tasks loads chunks in the order that suits the first final task, which may
//! be the worst for another: a cumulative sum frees nothing until its first chunk is there. A sweep
//! favours no final task. It runs all that is ready, and then loads the missing inputs of a task
//! that reads a large live result.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::rules::SweepPriority;
use super::shape::GraphShape;
use super::sizes::SizeModel;
use crate::TaskId;

/// Smaller results are not worth loading a chunk for.
const LARGE: f32 = 1.0 / 8.0;

/// If `ascending`, sources and inputs are taken from low numbers to high ones.
pub(super) fn sweep(
    shape: &GraphShape<'_>,
    sizes: &SizeModel,
    priority: SweepPriority,
    ascending: bool,
) -> Vec<TaskId> {
    let GraphShape { inputs, readers, weights, .. } = shape;
    let count = inputs.len();
    let nth = |index: usize, count: usize| if ascending { index } else { count - 1 - index };
    let (mut pending, mut is_done) = (inputs.counts(), vec![false; count]);
    let (mut is_wanted, mut wanted) = (vec![false; count], BinaryHeap::new());
    // For each task, how many of its inputs have been seen to be done.
    let mut passed = vec![0; count];
    let numbers = (0..count).map(|index| nth(index, count) as TaskId);
    let mut sources = numbers.filter(|task| inputs.of(*task).is_empty());
    let (mut order, mut path) = (Vec::with_capacity(count), Vec::new());
    let (mut given, mut ready) = (0..sizes.given, Vec::new());
    let mut goal = None;
    loop {
        while let Some(task) = given.next().or_else(|| ready.pop()) {
            is_done[task as usize] = true;
            order.push(task);
            let is_large = sizes.freed(task) >= LARGE;
            for &reader in readers.of(task) {
                pending[reader as usize] -= 1;
                if pending[reader as usize] == 0 {
                    ready.push(reader);
                } else if is_large && !std::mem::replace(&mut is_wanted[reader as usize], true) {
                    let (age, weight) = (order.len() as u32, weights[reader as usize].to_bits());
                    let rank = match priority {
                        SweepPriority::Oldest => (0, age),
                        SweepPriority::Newest => (0, !age),
                        SweepPriority::Lightest => (weight, age),
                    };
                    wanted.push(Reverse((rank, reader)));
                }
            }
        }
        while wanted.peek().is_some_and(|first| is_done[first.0.1 as usize]) {
            wanted.pop();
        }
        let Some(first) = wanted.peek().map(|first| first.0.1) else {
            let Some(source) = sources.find(|task| !is_done[*task as usize]) else { return order };
            ready.push(source);
            continue;
        };
        if goal.replace(first) != Some(first) {
            path.push(first);
        }
        while let Some(&task) = path.last() {
            let (needs, passed) = (inputs.of(task), &mut passed[task as usize]);
            if is_done[task as usize] {
                path.pop();
            } else if needs.is_empty() {
                ready.push(task);
                break;
            } else if is_done[needs[nth(*passed, needs.len())] as usize] {
                *passed += 1;
            } else {
                path.push(needs[nth(*passed, needs.len())]);
            }
        }
    }
}
