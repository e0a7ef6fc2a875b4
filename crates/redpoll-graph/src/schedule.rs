//! Which task runs next, and which results can go. It holds no result and knows of no thread.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::{Cycle, Graph, Id};

/// A graph on its way to some outputs. Its tasks are *steps*, numbered in the best order.
pub struct Schedule {
    /// The task of each step.
    tasks: Vec<Id>,
    inputs: Graph,
    readers: Graph,
    /// The inputs that each step still waits for.
    lacking: Vec<u32>,
    /// The steps that have yet to read each result. The caller is one more reader of an output.
    uses: Vec<u32>,
    /// The steps without inputs that have not started, last first. They would slow the heap down.
    sources: Vec<Id>,
    ready: BinaryHeap<Reverse<Id>>,
    outputs: Vec<Id>,
    unfinished: usize,
    /// The results that are alive or being made.
    alive: usize,
}

impl Schedule {
    /// Plans the tasks that `outputs` need.
    pub fn new(graph: &Graph, outputs: &[Id]) -> Result<Self, Cycle> {
        let needed = graph.cull(outputs);
        let original = |tasks: Vec<Id>| tasks.iter().map(|task| needed[*task as usize]).collect();
        let order =
            if needed.len() == graph.len() { graph.order() } else { graph.select(&needed).order() };
        let tasks: Vec<_> = original(order.map_err(|cycle| Cycle(original(cycle.0)))?.tasks);

        let (inputs, steps) = (graph.select(&tasks), graph.places(&tasks));
        let readers = inputs.reversed();
        let outputs: Vec<_> = outputs.iter().map(|output| steps[*output as usize]).collect();
        let mut uses = readers.counts();
        outputs.iter().for_each(|output| uses[*output as usize] += 1);
        Ok(Self {
            sources: inputs.ids().rev().filter(|step| inputs.of(*step).is_empty()).collect(),
            ready: BinaryHeap::new(),
            lacking: inputs.counts(),
            unfinished: tasks.len(),
            alive: 0,
            tasks,
            inputs,
            readers,
            uses,
            outputs,
        })
    }

    /// The task of each step.
    pub fn tasks(&self) -> &[Id] {
        &self.tasks
    }

    /// The steps that `step` reads.
    pub fn inputs(&self, step: Id) -> &[Id] {
        self.inputs.of(step)
    }

    /// The step of each output.
    pub fn outputs(&self) -> &[Id] {
        &self.outputs
    }

    /// Whether every step has finished.
    pub fn is_finished(&self) -> bool {
        self.unfinished == 0
    }

    /// Finishes each step without inputs whose task `is_given`.
    pub fn provide(&mut self, is_given: impl Fn(Id) -> bool) {
        let given = self.sources.extract_if(.., |step| is_given(self.tasks[*step as usize]));
        for step in given.collect::<Vec<_>>() {
            self.alive += 1;
            self.finish(step, drop);
        }
    }

    /// The earliest step that could start.
    pub fn peek(&self) -> Option<Id> {
        self.ready.peek().map(|step| step.0).into_iter().chain(self.sources.last().copied()).min()
    }

    /// Starts the step that [`Schedule::peek`] gives.
    pub fn start(&mut self) -> Option<Id> {
        let step = self.peek()?;
        if self.sources.pop_if(|source| *source == step).is_none() {
            self.ready.pop();
        }
        self.alive += 1;
        Some(step)
    }

    /// Ends a step that has started, and tells `release` of each result that is needed no more.
    pub fn finish(&mut self, step: Id, mut release: impl FnMut(Id)) {
        self.unfinished -= 1;
        for &reader in self.readers.of(step) {
            self.lacking[reader as usize] -= 1;
            if self.lacking[reader as usize] == 0 {
                self.ready.push(Reverse(reader));
            }
        }
        for &input in self.inputs.of(step) {
            self.uses[input as usize] -= 1;
            if self.uses[input as usize] == 0 {
                self.alive -= 1;
                release(input);
            }
        }
    }

    /// How many results are alive or being made.
    pub(crate) fn alive(&self) -> usize {
        self.alive
    }

    /// The most that [`Schedule::alive`] would be on one thread. Ask before the first step starts.
    pub(crate) fn serial_peak(&self) -> usize {
        let (mut uses, mut alive, mut peak) = (self.uses.clone(), 0, 0);
        for step in self.inputs.ids() {
            alive += 1;
            peak = peak.max(alive);
            for &input in self.inputs.of(step) {
                uses[input as usize] -= 1;
                alive -= usize::from(uses[input as usize] == 0);
            }
        }
        peak
    }
}
