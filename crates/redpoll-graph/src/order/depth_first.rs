//! Orders tasks by a depth-first walk from the final ones, guided by the results that are alive.
//!
//! The size of each live result is split equally among its remaining readers, and a task that has
//! not run propagates its share to its own readers. The sum of a task's shares is its *retained
//! size*: about how much memory is held until the task runs. The walk visits the input with the
//! largest retained size first. Before it adds a result, it makes a *detour* to each task that
//! needs no new source and retains more than its own size, since running that task frees more than
//! it adds.

use std::collections::BinaryHeap;

use hashbrown::HashMap;

use super::rules::DepthFirstOptions;
use super::shape::GraphShape;
use super::sizes::SizeModel;
use crate::TaskId;

/// A share is propagated only if it is this large, and has grown by [`GROWTH`] since the last time.
/// So each edge is crossed a bounded number of times.
const MIN_SHARE: f32 = 1.0 / 64.0;
const GROWTH: f32 = 1.3;
/// Stands for 1 in comparisons, to allow for rounding.
const ALMOST_ONE: f32 = 0.999;
/// Among more inputs than this, the next is found with a heap.
const FEW: usize = 16;

#[derive(Clone, Copy, Default)]
struct WalkedTask {
    size: f32,
    retained: f32,
    /// The share that has been added to the retained size of each reader.
    propagated: f32,
    /// Readers that have not run.
    readers: u32,
    /// Inputs that have not run.
    pending: u32,
    /// Inputs that need a source that has not run.
    unreachable_inputs: u32,
    is_detour: bool,
    done: bool,
}

/// The inputs of a task that has many, by rank.
type InputHeap = BinaryHeap<InputRank>;
type InputRank = (u32, u64, TaskId, TaskId);

pub(super) struct DepthFirst<'a> {
    shape: &'a GraphShape<'a>,
    sizes: &'a SizeModel,
    options: DepthFirstOptions,
    tasks: Vec<WalkedTask>,
    /// By task; the final tasks are under [`END`].
    heaps: HashMap<TaskId, InputHeap>,
    detours: Vec<TaskId>,
    /// Tasks whose change has yet to be propagated to their readers.
    changed: Vec<TaskId>,
    order: Vec<TaskId>,
}

/// Stands for a task that reads all final ones.
const END: TaskId = TaskId::MAX;

impl<'a> DepthFirst<'a> {
    pub(super) fn new(
        shape: &'a GraphShape<'a>,
        sizes: &'a SizeModel,
        options: DepthFirstOptions,
    ) -> Self {
        let tasks = shape.inputs.ids().map(|task| {
            let (pending, readers) = (shape.inputs.of(task).len(), shape.readers.of(task).len());
            let (pending, readers) = (pending as u32, readers as u32);
            let size = sizes.of[task as usize];
            WalkedTask {
                size,
                readers,
                pending,
                unreachable_inputs: pending,
                ..WalkedTask::default()
            }
        });
        let (tasks, order) = (tasks.collect(), Vec::with_capacity(shape.inputs.len()));
        let (heaps, detours, changed) = Default::default();
        Self { shape, sizes, options, tasks, heaps, detours, changed, order }
    }

    pub(super) fn run(mut self) -> Vec<TaskId> {
        (0..self.sizes.given).for_each(|task| self.append(task));
        let mut path = Vec::new();
        loop {
            let Some(&task) = path.last() else {
                if let Some(detour) = self.detours.pop() {
                    path.push(detour);
                    continue;
                }
                let Some(goal) = self.next_input(END) else { return self.order };
                path.push(goal);
                continue;
            };
            let WalkedTask { done, pending, .. } = self.tasks[task as usize];
            if done {
                path.pop();
            } else if !self.detours.is_empty() && (pending > 0 || self.adds_a_result(task)) {
                path.extend(self.detours.pop());
            } else if pending > 0 {
                path.extend(self.next_input(task));
            } else {
                self.append(task);
            }
        }
    }

    fn adds_a_result(&self, task: TaskId) -> bool {
        let inputs = self.shape.inputs.of(task);
        let frees = || inputs.iter().any(|input| self.tasks[*input as usize].readers == 1);
        // This is asked after each detour, so a task with many inputs is assumed to add one.
        inputs.len() > FEW || !self.shape.is_unary_tail[task as usize] && !frees()
    }

    /// How soon `reader` should turn to `task`: the highest goes first. Floats that are not
    /// negative compare as their bits do.
    fn rank(&self, task: TaskId, reader: TaskId) -> InputRank {
        let retained =
            if self.options.by_retained { self.tasks[task as usize].retained.to_bits() } else { 0 };
        let weight = self.shape.weights[task as usize].to_bits();
        let tie = if self.options.ascending { !task } else { task };
        let weight = if reader == END && self.options.light_first { !weight } else { weight };
        (retained, weight, tie, task)
    }

    fn next_input(&mut self, reader: TaskId) -> Option<TaskId> {
        let inputs = if reader == END { &self.shape.finals } else { self.shape.inputs.of(reader) };
        let open = inputs.iter().filter(|input| !self.tasks[**input as usize].done);
        let ranks = open.map(|input| self.rank(*input, reader));
        if inputs.len() <= FEW {
            return ranks.max().map(|rank| rank.3);
        }
        if !self.heaps.contains_key(&reader) {
            self.heaps.insert(reader, ranks.collect());
        }
        let heap = self.heaps.get_mut(&reader)?;
        while heap.peek().is_some_and(|rank| self.tasks[rank.3 as usize].done) {
            heap.pop();
        }
        heap.peek().map(|rank| rank.3)
    }

    /// Makes `task` the next of the order.
    fn append(&mut self, task: TaskId) {
        let shape = self.shape;
        self.order.push(task);
        self.tasks[task as usize].done = true;
        let (inputs, readers) = (shape.inputs.of(task), shape.readers.of(task));
        if inputs.len() > FEW {
            self.heaps.remove(&task);
        }
        for &reader in readers {
            self.tasks[reader as usize].pending -= 1;
            self.consider_detour(reader);
        }
        if inputs.is_empty() {
            self.mark_reachable(task);
        }
        for &input in inputs {
            self.tasks[input as usize].readers -= 1;
            if self.tasks[input as usize].readers > 0 {
                self.changed.push(input);
            }
        }
        self.changed.push(task);
        while let Some(task) = self.changed.pop() {
            self.propagate(task);
        }
    }

    fn mark_reachable(&mut self, source: TaskId) {
        self.changed.push(source);
        while let Some(task) = self.changed.pop() {
            for &reader in self.shape.readers.of(task) {
                self.tasks[reader as usize].unreachable_inputs -= 1;
                if self.tasks[reader as usize].unreachable_inputs == 0 {
                    self.changed.push(reader);
                    self.consider_detour(reader);
                }
            }
        }
    }

    fn propagate(&mut self, task: TaskId) {
        let WalkedTask { size, retained, propagated, readers, done, .. } =
            self.tasks[task as usize];
        let most = size.max(1.0);
        let share = if done { self.sizes.freed(task) } else { retained.min(most) } / readers as f32;
        let is_final = share == most || done && readers == 1;
        let has_grown =
            share >= MIN_SHARE.max(propagated * GROWTH) || (is_final && propagated < share);
        if readers == 0 || !has_grown {
            return;
        }
        self.tasks[task as usize].propagated = share;
        for &reader in self.shape.readers.of(task) {
            if !self.tasks[reader as usize].done {
                self.tasks[reader as usize].retained += share - propagated;
                self.changed.push(reader);
                self.consider_detour(reader);
                self.update_rank(reader);
            }
        }
    }

    /// Adds the new rank of `task` to the heaps of its readers, unless it has many readers.
    fn update_rank(&mut self, task: TaskId) {
        let readers = match self.shape.readers.of(task) {
            [] => &[END],
            readers if readers.len() <= 4 => readers,
            _ => return,
        };
        for &reader in readers {
            if reader == END || self.shape.inputs.of(reader).len() > FEW {
                let rank = self.rank(task, reader);
                self.heaps.entry(reader).and_modify(|heap| heap.push(rank));
            }
        }
    }

    /// Plans a detour to `task`, if it is worth one.
    fn consider_detour(&mut self, task: TaskId) {
        let WalkedTask { size, retained, pending, unreachable_inputs, is_detour, .. } =
            self.tasks[task as usize];
        if is_detour || unreachable_inputs > 0 {
            return;
        }
        let is_worth_it = match self.shape.inputs.of(task) {
            _ if self.shape.is_unary_tail[task as usize]
                && (pending == 0 || retained >= ALMOST_ONE / 2.0) =>
            {
                true
            }
            // The last reader of a shared result only replaces that result with its own.
            [input] if pending == 0 => {
                let is_only_reader = self.shape.readers.of(*input).len() == 1;
                size < ALMOST_ONE * retained
                    || is_only_reader && ALMOST_ONE * size <= self.sizes.freed(*input)
            }
            [_] => size * self.options.detour.max(1.0) < ALMOST_ONE * retained,
            _ => retained >= size * if pending == 0 { ALMOST_ONE } else { self.options.detour },
        };
        if is_worth_it {
            self.tasks[task as usize].is_detour = true;
            self.detours.push(task);
        }
    }
}
