//! What follows from walking along inputs: the tasks that outputs need, a valid order, a cycle.

use std::collections::VecDeque;

use crate::{Graph, Id};

/// Tasks of which each reads the next. The last is the first again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cycle(pub Vec<Id>);

impl Graph {
    /// The `outputs` and all that they need, in ascending order.
    pub fn cull(&self, outputs: &[Id]) -> Vec<Id> {
        let (mut needed, mut stack) = (vec![false; self.len()], outputs.to_vec());
        while let Some(task) = stack.pop() {
            if !std::mem::replace(&mut needed[task as usize], true) {
                stack.extend(self.of(task));
            }
        }
        self.ids().filter(|task| needed[*task as usize]).collect()
    }

    /// All tasks, each after its inputs.
    pub fn toposort(&self) -> Result<Vec<Id>, Cycle> {
        #[derive(Clone, Copy)]
        enum Mark {
            New,
            Open,
            Sorted,
        }
        let mut marks = vec![Mark::New; self.len()];
        let mut sorted = Vec::with_capacity(self.len());
        let mut path: Vec<(Id, std::slice::Iter<'_, Id>)> = Vec::new();
        let mut starts = self.ids();
        loop {
            let next = match path.last_mut() {
                Some((_, inputs)) => inputs.next().copied(),
                None => starts.next(),
            };
            match next.map(|task| (task, marks[task as usize])) {
                Some((task, Mark::New)) => {
                    marks[task as usize] = Mark::Open;
                    path.push((task, self.of(task).iter()));
                }
                Some((task, Mark::Open)) => return Err(self.cycle_through(task)),
                Some((_, Mark::Sorted)) => {}
                None => {
                    let Some((task, _)) = path.pop() else { return Ok(sorted) };
                    marks[task as usize] = Mark::Sorted;
                    sorted.push(task);
                }
            }
        }
    }

    /// The shortest of the cycles on which `start` lies.
    fn cycle_through(&self, start: Id) -> Cycle {
        let (mut reached_from, mut queue) = (vec![None; self.len()], VecDeque::from([start]));
        while let Some(task) = queue.pop_front() {
            for &input in self.of(task) {
                if reached_from[input as usize].is_none() {
                    reached_from[input as usize] = Some(task);
                    queue.push_back(input);
                }
            }
        }
        let back = |task: &Id| reached_from[*task as usize].filter(|reader| *reader != start);
        let mut cycle: Vec<_> = std::iter::successors(Some(start), back).chain([start]).collect();
        cycle.reverse();
        Cycle(cycle)
    }
}
