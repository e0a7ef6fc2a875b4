//! Which task runs next, and which results can go. It holds no result and knows of no thread.

mod replan;

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::memory::Memory;
use crate::{Cycle, Graph, Id, Kind};

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Waiting,
    Running,
    Finished,
}

/// A graph on its way to some outputs. Its tasks are *steps*, numbered in the order of the first plan.
///
/// Once it has been told the sizes of some results, it may plan the rest anew. A step's *rank* is its
/// index in the current plan.
pub struct Schedule {
    /// The task of each step.
    tasks: Vec<Id>,
    inputs: Graph,
    readers: Graph,
    stages: Vec<Stage>,
    /// The inputs that each step still waits for.
    lacking: Vec<u32>,
    /// The steps that have yet to read each result. The caller is one more reader of an output.
    uses: Vec<u32>,
    /// The step of each rank, and the rank of each step.
    plan: Vec<Id>,
    ranks: Vec<Id>,
    plans: usize,
    /// The ranks that were ready when the plan was made and have not started, last first. They would
    /// slow the heap down.
    sources: Vec<Id>,
    ready: BinaryHeap<Reverse<Id>>,
    outputs: Vec<Id>,
    unfinished: usize,
    memory: Memory,
    serial: Serial,
}

/// What one thread would have held, had it followed the plan up to the first unfinished step.
#[derive(Default)]
struct Serial {
    rank: usize,
    uses: Vec<u32>,
    alive: f64,
    peak: f64,
}

impl Schedule {
    /// Plans the tasks that `outputs` need. `kinds` is as for [`Graph::order`].
    pub fn new(graph: &Graph, outputs: &[Id], kinds: &[Kind]) -> Result<Self, Cycle> {
        fn pick<T: Copy>(values: &[T], indices: &[Id]) -> Vec<T> {
            indices.iter().filter_map(|index| values.get(*index as usize).copied()).collect()
        }
        let needed = graph.cull(outputs);
        let planned = if needed.len() == graph.len() {
            graph.order_and_guesses(kinds)
        } else {
            graph.select(&needed).order_and_guesses(&pick(kinds, &needed))
        };
        let (order, guesses) = planned.map_err(|cycle| Cycle(pick(&needed, &cycle.0)))?;
        let guesses = pick(&guesses, &order.tasks);
        let tasks = pick(&needed, &order.tasks);

        let inputs = graph.select(&tasks);
        let readers = inputs.reversed();
        let outputs = pick(&graph.places(&tasks), outputs);
        let mut uses = readers.counts();
        outputs.iter().for_each(|output| uses[*output as usize] += 1);
        Ok(Self {
            stages: vec![Stage::Waiting; tasks.len()],
            lacking: inputs.counts(),
            plan: inputs.ids().collect(),
            ranks: inputs.ids().collect(),
            plans: 1,
            sources: inputs.ids().rev().filter(|step| inputs.of(*step).is_empty()).collect(),
            ready: BinaryHeap::new(),
            unfinished: tasks.len(),
            memory: Memory::new(&pick(kinds, &tasks), &readers, guesses),
            serial: Serial { uses: uses.clone(), ..Serial::default() },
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

    /// The rank of each step that has not finished. Of the ready steps, the lowest starts first.
    pub fn ranks(&self) -> &[Id] {
        &self.ranks
    }

    /// How many plans have been made. The ranks change only with it.
    pub fn plans(&self) -> usize {
        self.plans
    }

    /// Whether every step has finished.
    pub fn is_finished(&self) -> bool {
        self.unfinished == 0
    }

    /// Finishes each step without inputs whose task `is_given`. Call it before any step starts.
    pub fn provide(&mut self, is_given: impl Fn(Id) -> bool) {
        let given = self.sources.extract_if(.., |step| is_given(self.tasks[*step as usize]));
        for step in given.collect::<Vec<_>>() {
            self.finish(step, None, drop);
        }
    }

    /// The lowest rank that could start.
    pub(crate) fn peek(&self) -> Option<Id> {
        self.ready.peek().map(|rank| rank.0).into_iter().chain(self.sources.last().copied()).min()
    }

    /// Starts the ready step of the lowest rank.
    pub fn start(&mut self) -> Option<Id> {
        let rank = self.peek()?;
        if self.sources.pop_if(|source| *source == rank).is_none() {
            self.ready.pop();
        }
        let step = self.plan[rank as usize];
        self.stages[step as usize] = Stage::Running;
        self.memory.on_start(step);
        Some(step)
    }

    /// Ends a step that has started, and tells `release` of each result that is needed no more.
    ///
    /// `bytes` is the size of the step's result, if that is known.
    pub fn finish(&mut self, step: Id, bytes: Option<usize>, mut release: impl FnMut(Id)) {
        self.unfinished -= 1;
        self.stages[step as usize] = Stage::Finished;
        if let Some(bytes) = bytes {
            self.memory.on_measure(step, bytes);
        }
        for &reader in self.readers.of(step) {
            self.lacking[reader as usize] -= 1;
            if self.lacking[reader as usize] == 0 {
                self.ready.push(Reverse(self.ranks[reader as usize]));
            }
        }
        for &input in self.inputs.of(step) {
            self.uses[input as usize] -= 1;
            if self.uses[input as usize] == 0 {
                self.memory.on_release(input);
                release(input);
            }
        }
        self.advance_serial();
        if self.unfinished > 1 && self.memory.wants_a_plan(self.unfinished) {
            self.replan();
        }
    }

    fn advance_serial(&mut self) {
        let Self { serial, memory, .. } = self;
        while let Some(&step) = self.plan.get(serial.rank)
            && self.stages[step as usize] == Stage::Finished
        {
            serial.rank += 1;
            serial.alive += f64::from(memory.bytes(step));
            serial.peak = serial.peak.max(serial.alive);
            for &input in self.inputs.of(step) {
                serial.uses[input as usize] -= 1;
                if serial.uses[input as usize] == 0 {
                    serial.alive -= f64::from(memory.bytes(input));
                }
            }
        }
    }

    /// By how many large results the live bytes would exceed the peak that one thread has had so
    /// far, if the step of `rank` started.
    pub(crate) fn excess(&self, rank: Id) -> f64 {
        let [bytes, _] = self.memory.expected(self.plan[rank as usize]);
        (self.memory.alive() + f64::from(bytes) - self.serial.peak) / f64::from(self.memory.unit())
    }
}
