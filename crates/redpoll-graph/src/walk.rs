//! Walks along a graph's edges, to cull it, to sort it or to find a cycle.

use std::collections::VecDeque;

use crate::{Graph, TaskId};

/// Tasks of which each reads the next. The last is the first again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cycle(pub Vec<TaskId>);

impl Cycle {
    /// The names of the tasks, with arrows between them. A long cycle is cut short.
    pub fn describe(&self, name: impl Fn(TaskId) -> String) -> String {
        const SHOWN: usize = 100;
        let mut names: Vec<_> = self.0.iter().copied().take(SHOWN).map(name).collect();
        if self.0.len() > SHOWN {
            names.push(format!("... ({} tasks in all)", self.0.len() - 1));
        }
        names.join("->")
    }
}

impl Graph {
    /// The `outputs` and all that they need, in ascending order.
    pub fn cull(&self, outputs: &[TaskId]) -> Vec<TaskId> {
        let (mut needed, mut stack) = (vec![false; self.len()], outputs.to_vec());
        while let Some(task) = stack.pop() {
            if !std::mem::replace(&mut needed[task as usize], true) {
                stack.extend(self.of(task));
            }
        }
        self.ids().filter(|task| needed[*task as usize]).collect()
    }

    /// All tasks, each after its inputs.
    pub fn toposort(&self) -> Result<Vec<TaskId>, Cycle> {
        #[derive(Clone, Copy)]
        enum VisitMark {
            New,
            Open,
            Sorted,
        }
        let mut marks = vec![VisitMark::New; self.len()];
        let mut sorted = Vec::with_capacity(self.len());
        let mut path: Vec<(TaskId, std::slice::Iter<'_, TaskId>)> = Vec::new();
        let mut starts = self.ids();
        loop {
            let next = match path.last_mut() {
                Some((_, inputs)) => inputs.next().copied(),
                None => starts.next(),
            };
            match next.map(|task| (task, marks[task as usize])) {
                Some((task, VisitMark::New)) => {
                    marks[task as usize] = VisitMark::Open;
                    path.push((task, self.of(task).iter()));
                }
                Some((task, VisitMark::Open)) => return Err(self.cycle_through(task)),
                Some((_, VisitMark::Sorted)) => {}
                None => {
                    let Some((task, _)) = path.pop() else { return Ok(sorted) };
                    marks[task as usize] = VisitMark::Sorted;
                    sorted.push(task);
                }
            }
        }
    }

    /// The shortest of the cycles on which `start` lies.
    fn cycle_through(&self, start: TaskId) -> Cycle {
        let (mut reached_from, mut queue) = (vec![None; self.len()], VecDeque::from([start]));
        while let Some(task) = queue.pop_front() {
            for &input in self.of(task) {
                if reached_from[input as usize].is_none() {
                    reached_from[input as usize] = Some(task);
                    queue.push_back(input);
                }
            }
        }
        let back = |task: &TaskId| reached_from[*task as usize].filter(|reader| *reader != start);
        let mut cycle: Vec<_> = std::iter::successors(Some(start), back).chain([start]).collect();
        cycle.reverse();
        Cycle(cycle)
    }
}
