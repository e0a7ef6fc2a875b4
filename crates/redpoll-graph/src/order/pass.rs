//! One try at an order: a depth-first walk from the final tasks, steered by what is alive.
//!
//! Each live result *pulls* on its remaining readers with its size, shared equally, and a task that
//! has not run passes the pull on to its own readers. So a task's pull is about how much is kept for
//! its sake. The walk goes where the pull is. And before it adds a result, it makes a detour to each
//! task that needs no new source and whose pull outweighs its size, since that frees more than it adds.

use std::collections::BinaryHeap;

use hashbrown::HashMap;

use super::rules::Steering;
use super::{Sizes, Survey};
use crate::Id;

/// A pull is passed on only if it is this strong, and has grown by [`GROWTH`] since it last was. So
/// each edge is crossed a bounded number of times.
const FAINT: f32 = 1.0 / 64.0;
const GROWTH: f32 = 1.3;
/// 1, but for rounding.
const WHOLE: f32 = 0.999;
/// Among more inputs than this, the next is found with a heap.
const FEW: usize = 16;

#[derive(Clone, Copy, Default)]
struct Task {
    size: f32,
    pull: f32,
    /// The pull that each reader has been told of.
    passed_on: f32,
    /// Readers that have not run.
    readers: u32,
    /// Inputs that have not run.
    lacking: u32,
    /// Inputs that need a source that has not run.
    out_of_reach: u32,
    is_detour: bool,
    done: bool,
}

/// The inputs of a task that has many, by rank.
type Choices = BinaryHeap<Rank>;
type Rank = (u32, u64, Id, Id);

pub(super) struct Pass<'a> {
    survey: &'a Survey<'a>,
    sizes: &'a Sizes,
    rule: Steering,
    tasks: Vec<Task>,
    /// By task; the final tasks are under [`END`].
    choices: HashMap<Id, Choices>,
    detours: Vec<Id>,
    /// Tasks whose readers have yet to hear of a change.
    changed: Vec<Id>,
    order: Vec<Id>,
}

/// Stands for a task that reads all final ones.
const END: Id = Id::MAX;

impl<'a> Pass<'a> {
    pub(super) fn new(survey: &'a Survey<'a>, sizes: &'a Sizes, rule: Steering) -> Self {
        let tasks = survey.inputs.ids().map(|task| {
            let (lacking, readers) = (survey.inputs.of(task).len(), survey.readers.of(task).len());
            let (lacking, readers) = (lacking as u32, readers as u32);
            let size = sizes.of[task as usize];
            Task { size, readers, lacking, out_of_reach: lacking, ..Task::default() }
        });
        let (tasks, order) = (tasks.collect(), Vec::with_capacity(survey.inputs.len()));
        let (choices, detours, changed) = Default::default();
        Self { survey, sizes, rule, tasks, choices, detours, changed, order }
    }

    pub(super) fn run(mut self) -> Vec<Id> {
        (0..self.sizes.given).for_each(|task| self.place(task));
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
            let Task { done, lacking, .. } = self.tasks[task as usize];
            if done {
                path.pop();
            } else if !self.detours.is_empty() && (lacking > 0 || self.adds_a_result(task)) {
                path.extend(self.detours.pop());
            } else if lacking > 0 {
                path.extend(self.next_input(task));
            } else {
                self.place(task);
            }
        }
    }

    fn adds_a_result(&self, task: Id) -> bool {
        let inputs = self.survey.inputs.of(task);
        let frees = || inputs.iter().any(|input| self.tasks[*input as usize].readers == 1);
        // This is asked after each detour, so many inputs are not looked at.
        inputs.len() > FEW || !self.survey.drains[task as usize] && !frees()
    }

    /// How soon `reader` should turn to `task`: the highest goes first. Floats that are not negative
    /// compare as their bits do.
    fn rank(&self, task: Id, reader: Id) -> Rank {
        let pull = if self.rule.by_pull { self.tasks[task as usize].pull.to_bits() } else { 0 };
        let weight = self.survey.weights[task as usize].to_bits();
        let tie = if self.rule.ascending { !task } else { task };
        let weight = if reader == END && self.rule.light_first { !weight } else { weight };
        (pull, weight, tie, task)
    }

    fn next_input(&mut self, reader: Id) -> Option<Id> {
        let inputs =
            if reader == END { &self.survey.finals } else { self.survey.inputs.of(reader) };
        let open = inputs.iter().filter(|input| !self.tasks[**input as usize].done);
        let ranks = open.map(|input| self.rank(*input, reader));
        if inputs.len() <= FEW {
            return ranks.max().map(|rank| rank.3);
        }
        if !self.choices.contains_key(&reader) {
            self.choices.insert(reader, ranks.collect());
        }
        let choices = self.choices.get_mut(&reader)?;
        while choices.peek().is_some_and(|rank| self.tasks[rank.3 as usize].done) {
            choices.pop();
        }
        choices.peek().map(|rank| rank.3)
    }

    /// Makes `task` the next of the order.
    fn place(&mut self, task: Id) {
        let survey = self.survey;
        self.order.push(task);
        self.tasks[task as usize].done = true;
        let (inputs, readers) = (survey.inputs.of(task), survey.readers.of(task));
        if inputs.len() > FEW {
            self.choices.remove(&task);
        }
        for &reader in readers {
            self.tasks[reader as usize].lacking -= 1;
            self.consider(reader);
        }
        if inputs.is_empty() {
            self.bring_in_reach(task);
        }
        for &input in inputs {
            self.tasks[input as usize].readers -= 1;
            if self.tasks[input as usize].readers > 0 {
                self.changed.push(input);
            }
        }
        self.changed.push(task);
        while let Some(task) = self.changed.pop() {
            self.pass_on(task);
        }
    }

    fn bring_in_reach(&mut self, source: Id) {
        self.changed.push(source);
        while let Some(task) = self.changed.pop() {
            for &reader in self.survey.readers.of(task) {
                self.tasks[reader as usize].out_of_reach -= 1;
                if self.tasks[reader as usize].out_of_reach == 0 {
                    self.changed.push(reader);
                    self.consider(reader);
                }
            }
        }
    }

    fn pass_on(&mut self, task: Id) {
        let Task { size, pull, passed_on, readers, done, .. } = self.tasks[task as usize];
        let most = size.max(1.0);
        let share = if done { self.sizes.freed(task) } else { pull.min(most) } / readers as f32;
        let is_final = share == most || done && readers == 1;
        let is_news = share >= FAINT.max(passed_on * GROWTH) || (is_final && passed_on < share);
        if readers == 0 || !is_news {
            return;
        }
        self.tasks[task as usize].passed_on = share;
        for &reader in self.survey.readers.of(task) {
            if !self.tasks[reader as usize].done {
                self.tasks[reader as usize].pull += share - passed_on;
                self.changed.push(reader);
                self.consider(reader);
                self.rank_anew(reader);
            }
        }
    }

    /// Tells the heaps that hold `task` of its new pull, unless that would take long.
    fn rank_anew(&mut self, task: Id) {
        let readers = match self.survey.readers.of(task) {
            [] => &[END],
            readers if readers.len() <= 4 => readers,
            _ => return,
        };
        for &reader in readers {
            if reader == END || self.survey.inputs.of(reader).len() > FEW {
                let rank = self.rank(task, reader);
                self.choices.entry(reader).and_modify(|choices| choices.push(rank));
            }
        }
    }

    /// Plans a detour to `task`, if it is worth one.
    fn consider(&mut self, task: Id) {
        let Task { size, pull, lacking, out_of_reach, is_detour, .. } = self.tasks[task as usize];
        if is_detour || out_of_reach > 0 {
            return;
        }
        let is_worth_it = match self.survey.inputs.of(task) {
            _ if self.survey.drains[task as usize] && (lacking == 0 || pull >= WHOLE / 2.0) => true,
            // The last reader of a shared result only takes its place.
            [input] if lacking == 0 => {
                let is_only_reader = self.survey.readers.of(*input).len() == 1;
                size < WHOLE * pull || is_only_reader && WHOLE * size <= self.sizes.freed(*input)
            }
            [_] => size * self.rule.detour.max(1.0) < WHOLE * pull,
            _ => pull >= size * if lacking == 0 { WHOLE } else { self.rule.detour },
        };
        if is_worth_it {
            self.tasks[task as usize].is_detour = true;
            self.detours.push(task);
        }
    }
}
