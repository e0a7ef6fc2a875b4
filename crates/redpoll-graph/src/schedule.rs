//! The state machine that says which task runs next, and which results can be freed.
//!
//! A schedule holds no results and starts no threads.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::memory::MemoryEstimate;
use crate::order::SizeModel;
use crate::{Cycle, Graph, TaskId, TaskKind};

/// The least size in a new plan, where a large result's is 1. Sizes are compared by their ratio.
const TINY: f32 = 1e-6;

#[derive(Clone, Copy, PartialEq)]
enum StepStatus {
    Waiting,
    Running,
    Finished,
}

/// The progress of a graph towards some outputs. Its tasks are *steps*, numbered in the order of
/// the first plan.
///
/// Once it has been told the sizes of some results, it may plan the rest anew. A step's *rank* is
/// its index in the current plan.
pub struct Schedule {
    /// The task of each step.
    tasks: Vec<TaskId>,
    inputs: Graph,
    readers: Graph,
    statuses: Vec<StepStatus>,
    /// The inputs that each step still waits for.
    pending: Vec<u32>,
    /// The steps that have yet to read each result. The caller is one more reader of an output.
    uses: Vec<u32>,
    /// The step of each rank, and the rank of each step.
    plan: Vec<TaskId>,
    ranks: Vec<TaskId>,
    plans: usize,
    /// The ranks that were ready when the plan was made and have not started, last first. They are
    /// kept out of `ready`, which they would slow down.
    sources: Vec<TaskId>,
    ready: BinaryHeap<Reverse<TaskId>>,
    outputs: Vec<TaskId>,
    unfinished: usize,
    memory: MemoryEstimate,
    serial: SerialUsage,
}

/// What one thread would have held, had it followed the plan up to the first unfinished step.
#[derive(Default)]
struct SerialUsage {
    rank: usize,
    uses: Vec<u32>,
    alive: f64,
    peak: f64,
}

impl Schedule {
    /// Plans the tasks that `outputs` need. `kinds` is as for [`Graph::order`].
    pub fn new(graph: &Graph, outputs: &[TaskId], kinds: &[TaskKind]) -> Result<Self, Cycle> {
        fn pick<T: Copy>(values: &[T], indices: &[TaskId]) -> Vec<T> {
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
        let outputs = pick(&graph.indices(&tasks), outputs);
        let mut uses = readers.counts();
        outputs.iter().for_each(|output| uses[*output as usize] += 1);
        Ok(Self {
            statuses: vec![StepStatus::Waiting; tasks.len()],
            pending: inputs.counts(),
            plan: inputs.ids().collect(),
            ranks: inputs.ids().collect(),
            plans: 1,
            sources: inputs.ids().rev().filter(|step| inputs.of(*step).is_empty()).collect(),
            ready: BinaryHeap::new(),
            unfinished: tasks.len(),
            memory: MemoryEstimate::new(&pick(kinds, &tasks), &readers, guesses),
            serial: SerialUsage { uses: uses.clone(), ..SerialUsage::default() },
            tasks,
            inputs,
            readers,
            uses,
            outputs,
        })
    }

    /// The task of each step.
    pub fn tasks(&self) -> &[TaskId] {
        &self.tasks
    }

    /// The steps that `step` reads.
    pub fn inputs(&self, step: TaskId) -> &[TaskId] {
        self.inputs.of(step)
    }

    /// The step of each output.
    pub(crate) fn outputs(&self) -> &[TaskId] {
        &self.outputs
    }

    /// The rank of each step that has not finished. Of the ready steps, the lowest starts first.
    pub fn ranks(&self) -> &[TaskId] {
        &self.ranks
    }

    /// How many plans have been made. The ranks change only when this count does.
    pub fn plans(&self) -> usize {
        self.plans
    }

    /// Whether every step has finished.
    pub fn is_finished(&self) -> bool {
        self.unfinished == 0
    }

    /// Finishes each step without inputs whose task `is_given`. Call it before any step starts.
    pub fn provide(&mut self, is_given: impl Fn(TaskId) -> bool) {
        let given = self.sources.extract_if(.., |step| is_given(self.tasks[*step as usize]));
        for step in given.collect::<Vec<_>>() {
            self.finish(step, None, drop);
        }
    }

    /// The lowest rank that could start.
    pub(crate) fn peek(&self) -> Option<TaskId> {
        self.ready.peek().map(|rank| rank.0).into_iter().chain(self.sources.last().copied()).min()
    }

    /// Starts the ready step of the lowest rank.
    pub fn start(&mut self) -> Option<TaskId> {
        let rank = self.peek()?;
        if self.sources.pop_if(|source| *source == rank).is_none() {
            self.ready.pop();
        }
        let step = self.plan[rank as usize];
        self.statuses[step as usize] = StepStatus::Running;
        self.memory.on_start(step);
        Some(step)
    }

    /// Ends a step that has started, and tells `release` of each result that is no longer needed.
    ///
    /// `bytes` is the size of the step's result, if that is known.
    pub fn finish(&mut self, step: TaskId, bytes: Option<usize>, mut release: impl FnMut(TaskId)) {
        self.unfinished -= 1;
        self.statuses[step as usize] = StepStatus::Finished;
        if let Some(bytes) = bytes {
            self.memory.on_measure(step, bytes);
        }
        for &reader in self.readers.of(step) {
            self.pending[reader as usize] -= 1;
            if self.pending[reader as usize] == 0 {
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
        if self.unfinished > 1 && self.memory.should_replan(self.unfinished) {
            self.replan();
        }
    }

    /// Orders the steps that have not started anew, for the sizes that have been measured.
    fn replan(&mut self) {
        let is_in = |status: StepStatus, step: TaskId| self.statuses[step as usize] == status;
        let is_waiting = |step: &TaskId| is_in(StepStatus::Waiting, *step);
        let mut is_output = vec![false; self.tasks.len()];
        self.outputs.iter().for_each(|step| is_output[*step as usize] = true);

        // What is left of the graph: the live results, and then the waiting steps. The waiting
        // steps are in the order of their tasks, since ties are broken by number.
        let is_alive = |step: &TaskId| !is_waiting(step) && self.uses[*step as usize] > 0;
        let mut steps: Vec<_> = self.inputs.ids().filter(is_alive).collect();
        let given = steps.len();
        steps.extend(self.inputs.ids().filter(is_waiting));
        steps[given..].sort_unstable_by_key(|step| self.tasks[*step as usize]);
        let numbers = self.inputs.indices(&steps);
        let number = |step: &TaskId| numbers[*step as usize];
        let inputs = |step: &TaskId| if is_waiting(step) { self.inputs.of(*step) } else { &[] };
        let rest: Graph = steps.iter().map(|step| inputs(step).iter().map(number)).collect();

        let memory = &self.memory;
        let models = [0, 1].map(|model| {
            let size = |step: &TaskId| {
                let bytes = if is_waiting(step) {
                    memory.expected(*step)[model]
                } else {
                    memory.bytes(*step)
                };
                (bytes / memory.unit()).max(TINY)
            };
            let kept = steps.iter().map(|step| is_output[*step as usize]).collect();
            SizeModel { of: steps.iter().map(size).collect(), kept, given: given as TaskId }
        });
        let current =
            (0..given as TaskId).chain(self.plan.iter().filter(|s| is_waiting(s)).map(number));
        let order = rest.reorder(current.collect(), &models);

        let running = self.plan.iter().copied().filter(|step| is_in(StepStatus::Running, *step));
        let waiting = order[given..].iter().map(|number| steps[*number as usize]);
        let plan: Vec<_> = running.chain(waiting).collect();
        let is_ready = |step: &TaskId| is_waiting(step) && self.pending[*step as usize] == 0;
        let sources =
            (0..plan.len() as TaskId).rev().filter(|rank| is_ready(&plan[*rank as usize]));
        let held = steps[..given].iter().filter(|step| is_in(StepStatus::Finished, **step));
        let alive = held.map(|step| f64::from(memory.bytes(*step))).sum();

        self.serial =
            SerialUsage { rank: 0, uses: self.uses.clone(), alive, peak: self.serial.peak };
        self.sources = sources.collect();
        self.ready.clear();
        self.ranks = self.inputs.indices(&plan);
        self.plan = plan;
        self.plans += 1;
        self.memory.on_plan();
    }

    fn advance_serial(&mut self) {
        let Self { serial, memory, .. } = self;
        while let Some(&step) = self.plan.get(serial.rank)
            && self.statuses[step as usize] == StepStatus::Finished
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
    pub(crate) fn excess(&self, rank: TaskId) -> f64 {
        let [bytes, _] = self.memory.expected(self.plan[rank as usize]);
        (self.memory.alive() + f64::from(bytes) - self.serial.peak) / f64::from(self.memory.unit())
    }
}
